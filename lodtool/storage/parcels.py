"""Brings a forked worker's large arrays to its parent through shared memory, and not the pipe.

A pipe moves 64 kB for each turn at the GIL, at several times the cost of a plain copy. Nothing
happens here until a `Parcel` is pickled, so on threads or with one worker it costs nothing.
"""

from __future__ import annotations

import mmap
import multiprocessing
import pickle
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

T = TypeVar("T")
_PAGE = 1 << 18
_ALIGNMENT = 64
# Only the pages that get used take memory, and a parcel's are free again as soon as it arrives.
_PAGES_A_WORKER = 256

# Workers inherit this when they are forked.
_docks: WeakValueDictionary[int, Dock] = WeakValueDictionary()


class Dock:
    """The shared memory. Make it before the workers start."""

    def __init__(self, workers: int) -> None:
        self._taken = mmap.mmap(-1, workers * _PAGES_A_WORKER)
        self._lock = multiprocessing.get_context("fork").Lock()
        self.memory = np.frombuffer(mmap.mmap(-1, len(self._taken) * _PAGE), np.uint8)
        _docks[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_dock, (id(self),)

    def claim(self, size: int) -> int | None:
        """Where `size` bytes may go, if there is room."""
        pages = size // _PAGE + 1
        with self._lock:
            if (first := self._taken.find(bytes(pages), 0)) < 0:
                return None
            self._taken[first : first + pages] = b"\1" * pages
        return first * _PAGE

    def collect(self, start: int, size: int) -> memoryview:
        data = self.memory[start : start + size].copy()
        first, pages = start // _PAGE, size // _PAGE + 1
        self._taken[first : first + pages] = bytes(pages)
        return data.data


def _find_dock(number: int) -> Dock | None:
    return _docks.get(number)


@dataclass
class Parcel(Generic[T]):
    value: T
    dock: Dock | None

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(self.value, 5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        *places, size = accumulate((len(a) + -len(a) % _ALIGNMENT for a in arrays), initial=0)
        if (dock := self.dock) is None or (start := dock.claim(size)) is None:
            return Parcel, (self.value, None)
        for place, array in zip(places, arrays, strict=True):
            dock.memory[start + place : start + place + len(array)] = array
        ranges = [(place, place + len(a)) for place, a in zip(places, arrays, strict=True)]
        return _arrive, (dock, start, size, ranges, rest)


def _arrive(
    dock: Dock, start: int, size: int, ranges: list[tuple[int, int]], rest: bytes
) -> Parcel[Any]:
    data = dock.collect(start, size)
    return Parcel(pickle.loads(rest, buffers=[data[a:b] for a, b in ranges]), dock)

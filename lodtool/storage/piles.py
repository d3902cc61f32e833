"""Sorts byte strings by random 64-bit keys, in bounded memory.

The keys' top byte deals the strings onto 256 piles, which move to files when memory is full. Random
keys make the piles even, so each is then sorted in memory; one that is still too large is dealt
again by the next bits. Each byte is thus written and read once for every factor of 256.
"""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from lodtool.model.arrays import Array, Ints
from lodtool.model.ranges import gather, to_offsets
from lodtool.storage.paths import blaming

# A packet is this header, each string's key and size, and then the strings.
_HEADER = struct.Struct("<2q")  # The number of strings, and their bytes.
_ENTRY = np.dtype([("key", "<u8"), ("size", "<i8")])
# What sorting a string takes besides the packet that holds it.
_SORTING_BYTES = 64
# Once piles are on disk, holding more than this only makes the writes larger than they need be.
_BUFFER_BYTES = 32 << 20
_MOST_BITS = 8
_SPILL = "hold the shuffle's data (see --temp-dir and --memory)"


class Strings(NamedTuple):
    """String `i` is `data[starts[i] : starts[i] + sizes[i]]`."""

    data: Array
    starts: Ints
    sizes: Ints

    def pick(self, which: slice | Ints) -> Strings:
        return Strings(self.data, self.starts[which], self.sizes[which])


class Packet(NamedTuple):
    pile: int
    strings: int
    data: bytes


def deal(strings: Strings, keys: Array, used: int = 0, bits: int = _MOST_BITS) -> list[Packet]:
    """Divide strings by the `bits` of their keys after the `used` ones, keeping their order."""
    piles = (keys << np.uint64(used) >> np.uint64(64 - bits)).astype(np.uint8)
    order = np.argsort(piles, kind="stable")
    strings = strings.pick(order)
    entries = np.empty(len(keys), _ENTRY)
    entries["key"], entries["size"] = keys[order], strings.sizes
    edges = to_offsets(np.bincount(piles))
    stretches = pairwise(to_offsets(strings.sizes)[edges].tolist())
    table, data, packets = entries.view("V16").data, gather(*strings).data, []
    for pile, ((a, b), (start, stop)) in enumerate(
        zip(pairwise(edges.tolist()), stretches, strict=True)
    ):
        if a < b:
            pieces = _HEADER.pack(b - a, stop - start), table[a:b], data[start:stop]
            packets.append(Packet(pile, b - a, b"".join(pieces)))
    return packets


def _unpack(packets: bytes) -> tuple[Strings, Array]:
    tables, counts, gaps, at = [], [], [], 0
    while at < len(packets):
        count, size = _HEADER.unpack_from(packets, at)
        gap = _HEADER.size + count * _ENTRY.itemsize
        tables.append(packets[at + _HEADER.size : at + gap])
        counts.append(count)
        gaps.append(gap)
        at += gap + size
    entries = np.frombuffer(b"".join(tables), _ENTRY)
    starts = to_offsets(entries["size"])[:-1] + np.repeat(np.cumsum(gaps), counts)
    return Strings(np.frombuffer(packets, np.uint8), starts, entries["size"]), entries["key"]


def _key_order(keys: Array) -> Ints:
    """Sort, and shuffle each group of equal keys, so that no order is likelier than another."""
    order = np.argsort(keys)
    ranked = keys[order]
    for key in np.unique(ranked[1:][ranked[1:] == ranked[:-1]]):
        tied = order[np.searchsorted(ranked, key) : np.searchsorted(ranked, key, "right")]
        draws = np.random.PCG64(int(key)).random_raw(len(tied))
        tied[:] = np.sort(tied)[np.argsort(draws, kind="stable")]
    return order


@dataclass
class _Pile:
    held: list[bytes] = field(default_factory=list)
    path: str | None = None
    strings: int = 0
    bytes: int = 0


class Piles:
    """Stays within `memory` bytes, if the caller keeps no more than the last two sorted piles."""

    def __init__(self, memory: int, temp_dir: str | None, used: int = _MOST_BITS) -> None:
        self.bytes = 0
        self.spilled = 0
        """The bytes written to files."""
        self._memory = memory
        self._temp_dir = temp_dir
        self._used = used
        self._piles: dict[int, _Pile] = defaultdict(_Pile)
        self._room = memory // 2 if used == _MOST_BITS else min(memory // 16, _BUFFER_BYTES)
        self._held = 0
        self._folder: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, packets: list[Packet]) -> None:
        for number, strings, data in packets:
            pile = self._piles[number]
            pile.held.append(data)
            pile.strings += strings
            pile.bytes += len(data)
            self.bytes += len(data)
            # A small packet is mostly Python's own overhead.
            self._held += len(data) + 64
        if self._held > self._room:
            self._spill()

    def _spill(self) -> None:
        with blaming(self._temp_dir or tempfile.gettempdir(), _SPILL):
            self._folder = self._folder or tempfile.mkdtemp(prefix=".lodtool-", dir=self._temp_dir)
            for number, pile in self._piles.items():
                if pile.held:
                    pile.path = os.path.join(self._folder, str(number))
                    with open(pile.path, "ab", buffering=1 << 18) as file:
                        self.spilled += sum(map(file.write, pile.held))
                    pile.held = []
        self._held, self._room = 0, min(self._room, _BUFFER_BYTES)

    def in_order(self, progress: Callable[[int], None] = lambda done: None) -> Iterator[Strings]:
        """Yield every string by key, a pile at a time, freeing each pile as it goes."""
        if self._folder:
            self._spill()
        done = 0
        for number in sorted(self._piles):
            pile = self._piles.pop(number)
            times_over = (pile.bytes + pile.strings * _SORTING_BYTES) * 10 // self._memory
            if times_over and pile.strings > 1 and self._used < 64:
                bits = min(times_over.bit_length() + 1, _MOST_BITS, 64 - self._used)
                with Piles(self._memory, self._temp_dir, self._used + bits) as finer:
                    for packets in self._read(pile, min(self._memory // 32, _BUFFER_BYTES // 4)):
                        finer.add(deal(*_unpack(packets), self._used, bits))
                    yield from finer.in_order()
                    self.spilled += finer.spilled
            else:
                for strings, keys in map(_unpack, self._read(pile, pile.bytes)):
                    yield strings.pick(_key_order(keys))
            done += pile.bytes
            progress(done)

    def _read(self, pile: _Pile, size: int) -> Iterator[bytes]:
        """Use up a pile, in whole packets of about `size` bytes together."""
        if pile.path is None:
            groups = [pile.held] if size >= pile.bytes else [[packet] for packet in pile.held]
            pile.held = []
            yield from map(b"".join, groups)
            return
        with blaming(pile.path, "read it"), open(pile.path, "rb") as file:
            os.unlink(pile.path)
            if size >= pile.bytes:
                yield file.read()
            while file.peek(1):
                pieces: list[bytes] = []
                stop = file.tell() + max(size, 1)
                while file.tell() < stop and (header := file.read(_HEADER.size)):
                    count, data = _HEADER.unpack(header)
                    pieces += header, file.read(count * _ENTRY.itemsize + data)
                yield b"".join(pieces)

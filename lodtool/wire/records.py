"""Framing: each record is a `u32` length and then that many bytes."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat

from lodtool.errors import DataError, plural
from lodtool.limits import MAX_RECORD_BYTES

U32 = struct.Struct("<I")


@dataclass
class Records:
    """Framed records, back to back: record `i`, with its length, is `data[bounds[i]:bounds[i+1]]`.

    `data` is often a window that is about to be reused; `copy` what must outlive it.
    """

    data: bytes | memoryview
    bounds: list[int]

    @classmethod
    def join(cls, records: Iterable[bytes | memoryview]) -> "Records":
        pieces: list[bytes | memoryview] = []
        for record in records:
            pieces += pack_length(len(record)), record
        return cls(b"".join(pieces), list(accumulate(map(len, pieces), initial=0))[::2])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> memoryview:
        return memoryview(self.data)[self.bounds[index] + 4 : self.bounds[index + 1]]

    def __iter__(self) -> Iterator[memoryview]:
        view = memoryview(self.data)
        return (view[start + 4 : stop] for start, stop in pairwise(self.bounds))

    @property
    def payload(self) -> memoryview:
        return memoryview(self.data)[self.bounds[0] : self.bounds[-1]]

    def slice(self, start: int, stop: int) -> "Records":
        return Records(self.data, self.bounds[start : stop + 1])

    def copy(self) -> "Records":
        base = self.bounds[0]
        bounds = [bound - base for bound in self.bounds] if base else self.bounds
        return Records(bytes(self.payload), bounds)

    def count_within(self, start: int, size: int) -> int:
        """How many records, from `start` on, fit in `size` bytes."""
        return max(bisect_right(self.bounds, self.bounds[start] + size) - 1 - start, 0)

    def __reduce__(self) -> tuple[type["Records"], tuple[bytes | memoryview, list[int]]]:
        own = self if isinstance(self.data, bytes) else self.copy()
        return Records, (own.data, own.bounds)


def pack_length(size: int) -> bytes:
    if size > MAX_RECORD_BYTES:
        raise DataError(f"a record of {size:,} bytes is over the limit of {MAX_RECORD_BYTES:,}")
    return U32.pack(size)


def frame(data: bytes | memoryview, at: int, stop: int) -> list[int]:
    """Follow the lengths from `at`, and return the end of each record that ends by `stop`."""
    ends: list[int] = []
    unpack, last = U32.unpack_from, stop - 4
    while at <= last:
        at += unpack(data, at)[0] + 4
        ends.append(at)
    if at > stop and ends:
        ends.pop()
    return ends


def frame_exactly(data: bytes | memoryview, at: int, stop: int, count: int) -> list[int]:
    """`frame`, for bytes that must be just `count` records. Knowing the count saves a third."""
    start, unpack = at, U32.unpack_from
    with suppress(struct.error):
        if count * U32.size <= stop - at:
            ends = [at := at + unpack(data, at)[0] + 4 for _ in repeat(None, count)]
            if at == stop:
                return ends
    ends = frame(data, start, stop)
    raise framing_fault(count, len(ends), overrun=(ends[-1] if ends else start) != stop)


def framing_fault(stated: int, found: int, overrun: bool) -> DataError:
    """The error for a chunk that holds `found` whole records, and after them perhaps a part."""
    if overrun:
        message = f"after {plural(found, 'record')}, the next runs past the end of the chunk"
    else:
        message = f"the header states {plural(stated, 'record')} but the chunk holds {found:,}"
    return DataError(message, "framing")

"""Spans: picklable stretches of a RecordIO file that any worker can turn into records.

A `Run` is a row of whole chunks. `storage.parts` shares one large chunk among workers.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lodtool.errors import DataError, Finding, Location
from lodtool.storage import index
from lodtool.storage.sources import Source
from lodtool.wire import chunks
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER_BYTES, Chunk, Layout
from lodtool.wire.records import U32, Records
from lodtool.wire.window import Window, thread_window

# Records are handed on about this many inflated bytes at a time.
WINDOW_BYTES = 4 << 20
# Among this many records, the fixed cost of a NumPy call is small.
_ENOUGH_RECORDS = 800


@dataclass
class Place:
    """Where a batch of consecutive records comes from."""

    path: str
    record: int
    """The number of the first one in its file."""
    count: int = 0
    dialect: str | None = None
    chunk: int = 0
    chunk_firsts: "array[int]" = field(default_factory=lambda: array("q"))
    """For each chunk from number `chunk` on, the position in the batch of its first record."""
    chunk_offsets: "array[int]" = field(default_factory=lambda: array("q"))
    lines: Sequence[int] = ()
    """For a text file, the line on which each record starts."""

    @classmethod
    def of(cls, source: Source, chunk: Chunk, record: int, count: int = 0) -> "Place":
        firsts, offsets = array("q", [0]), array("q", [chunk.offset])
        return cls(source.name, record, count, chunk.layout.dialect, chunk.number, firsts, offsets)

    def resolve(self, inner: Location) -> Location:
        """Turn a location whose record counts from the start of the batch into one in the file."""
        if inner.path is not None or inner.record is None:
            return inner.within(Location(self.path))
        found = inner._replace(path=self.path, record=self.record + inner.record)
        if self.chunk_firsts:
            at = bisect_right(self.chunk_firsts, inner.record) - 1
            found = found._replace(chunk=self.chunk + at, offset=self.chunk_offsets[at])
        return found._replace(line=self.lines[inner.record]) if self.lines else found

    def slice(self, start: int, stop: int) -> "Place":
        firsts = array("q", [first - start for first in self.chunk_firsts])
        moved = replace(self, record=self.record + start, count=stop - start)
        return replace(moved, chunk_firsts=firsts, lines=self.lines[start:stop])


def misread(quirk: str, where: Location) -> Finding:
    message = f"Fluid's own reader would fail here: {quirk}"
    return Finding("fluid-misreads", message, where, "warning")


def quirk_findings(quirks: set[str], where: Location) -> list[Finding]:
    findings = [misread(quirk, where) for quirk in sorted(quirks)]
    quirks.clear()
    return findings


def fixed_batches(window: Window) -> int:
    return WINDOW_BYTES


def wide_batches(window: Window) -> int:
    """Each field costs a fixed time a batch, so these grow with the first record's fields."""
    fields = U32.unpack_from(window.data, U32.size)[0] if window.fill >= 2 * U32.size else 0
    return min(max(WINDOW_BYTES, fields * WINDOW_BYTES // 64), 5 * WINDOW_BYTES)


def cached_batches(window: Window) -> int:
    """For a job with little to do for a field, which gains more from finding it in the cache."""
    record = U32.unpack_from(window.data)[0] if window.fill >= U32.size else 0
    return min(max(record * _ENOUGH_RECORDS, WINDOW_BYTES // 4), wide_batches(window))


class Grain(NamedTuple):
    """How to divide the work."""

    run: int
    """Stored bytes in a run of chunks."""
    part: int
    """Stored bytes in a part of a larger chunk."""
    batch: Callable[[Window], int]
    """How full a window is to be, going by what it holds, before its records are handed on."""

    @classmethod
    def of(cls, size: int) -> "Grain":
        return cls(size, size, wide_batches if size >= WINDOW_BYTES else fixed_batches)


def read_stored(source: Source, start: int, stop: int) -> memoryview:
    """Read into this thread's buffer, which the next call overwrites."""
    window = thread_window("stored")
    window.reserve(stop - start)
    with source.open() as handle:
        handle.read_into(start, window.data[: stop - start])
    return window.data[: stop - start]


@dataclass
class Run:
    """Whole chunks, back to back."""

    source: Source
    first: Chunk
    stop: int
    records: int
    batch_bytes: Callable[[Window], int] = field(default=fixed_batches, kw_only=True)

    @property
    def size(self) -> int:
        return self.stop - self.first.offset

    def read(self) -> Iterator[tuple[Place, Records] | Finding]:
        window, quirks = thread_window("inflated"), set[str]()
        place, bounds = None, [0]
        stored = read_stored(self.source, self.first.offset, self.stop)
        for chunk, payload in chunks.each_chunk(stored, self.first):
            if place is None:
                place = Place(self.source.name, chunk.first_record, 0, chunk.layout.dialect)
                place.chunk, bounds, window.fill = chunk.number, [0], 0
            place.chunk_firsts.append(len(bounds) - 1)
            place.chunk_offsets.append(chunk.offset)
            fault = None
            try:
                bounds += chunks.read_records(chunk, payload, window, quirks)
            except DataError as error:
                fault = error.to_finding().within(index.locate(self.source, chunk))
            if quirks:
                yield from quirk_findings(quirks, index.locate(self.source, chunk))
            if fault or chunk.stop >= self.stop or window.fill >= self.batch_bytes(window):
                if len(bounds) > 1:
                    place.count = len(bounds) - 1
                    yield place, Records(window.data, bounds)
                if fault:
                    yield fault
                place = None


def is_divisible(chunk: Chunk) -> bool:
    """Whether any stretch of the chunk can be read without the rest."""
    return chunk.layout == FLUID_SNAPPY or chunk.layout.codec == "none"


def stored_limit(layout: Layout, size: int) -> int:
    """Scale a span's size by how far the codec can inflate, to bound the memory of its results."""
    return {"none": 2 * size, "snappy": size, "gzip": size // 16}[layout.codec]


Grouped = Run | Chunk | Finding


def group(source: Source, items: Iterable[Chunk | Finding], grain: Grain) -> Iterator[Grouped]:
    """Gather chunks into runs of about `grain.run` stored bytes. A larger chunk comes out alone."""
    run, limit = None, 0
    for item in items:
        if run and isinstance(item, Chunk) and item.layout is run.first.layout:
            stop = item.offset + HEADER_BYTES + item.size
            if item.offset == run.stop and stop <= limit:
                run.stop, run.records = stop, run.records + item.records
                continue
        if run:
            yield run
            run = None
        if isinstance(item, Chunk):
            limit = item.offset + stored_limit(item.layout, grain.run)
            if item.stop <= limit or not item.records or not is_divisible(item):
                run = Run(source, item, item.stop, item.records, batch_bytes=grain.batch)
                continue
        yield item
    if run:
        yield run

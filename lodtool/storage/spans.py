"""Spans: picklable stretches of a RecordIO file that any worker can turn into records.

A `Run` is a row of whole chunks. A large chunk is shared among workers as `Part`s. Only the chain
of lengths says where a chunk's records start, so each part but the first *guesses* its first
record. `Seams` then holds each guess against the place where the part before it ended, and has the
part read again if they differ. A guess is therefore never trusted; it only buys the parallelism.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine

from lodtool.errors import DataError, Finding, Location
from lodtool.storage import index
from lodtool.storage.sources import Source
from lodtool.wire import blocks, chunks
from lodtool.wire.blocks import BLOCK_BYTES, MAX_RATIO, MAX_STORED, STREAM_MAGIC
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER_BYTES, Chunk, Layout
from lodtool.wire.records import U32, Records, frame, framing_fault
from lodtool.wire.tensors import guess_record
from lodtool.wire.window import Window, thread_window

# Records are handed on about this many inflated bytes at a time.
WINDOW_BYTES = 4 << 20
_SIGNATURE_BYTES = 16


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


def _quirks(quirks: set[str], where: Location) -> list[Finding]:
    findings = [misread(quirk, where) for quirk in sorted(quirks)]
    quirks.clear()
    return findings


def _batch_bytes(window: Window, elastic: bool) -> int:
    """Each field costs a fixed time a batch, so an `elastic` batch grows with their number."""
    fields = U32.unpack_from(window.data, U32.size)[0] if elastic and window.fill >= 8 else 0
    return min(max(WINDOW_BYTES, fields * WINDOW_BYTES // 64), 5 * WINDOW_BYTES)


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
    elastic: bool = field(default=False, kw_only=True)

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
                yield from _quirks(quirks, index.locate(self.source, chunk))
            full = window.fill >= WINDOW_BYTES and window.fill >= _batch_bytes(window, self.elastic)
            if fault or full or chunk.stop >= self.stop:
                if len(bounds) > 1:
                    yield replace(place, count=len(bounds) - 1), Records(window.data, bounds)
                if fault:
                    yield fault
                place = None


class Position(NamedTuple):
    """A byte of a chunk's inflated payload: the file offset of its block, and its place there.

    An uncompressed chunk counts as blocks of the usual size with no headers.
    """

    block: int
    skip: int = 0


def first_position(chunk: Chunk) -> Position:
    return Position(chunk.start + (len(STREAM_MAGIC) if chunk.layout == FLUID_SNAPPY else 0))


def is_divisible(chunk: Chunk) -> bool:
    """Whether any stretch of the chunk can be read without the rest."""
    return chunk.layout == FLUID_SNAPPY or chunk.layout.codec == "none"


@dataclass
class Seam:
    """What a part reports after its records."""

    checksum: int
    """Of its stored bytes."""
    entry: Position | None = None
    """Its first record; None if it found none."""
    exit: Position | None = None
    """The first record that it left to later parts; None after a fault."""
    fault: DataError | None = None


class BlockFeed:
    """Inflates a divisible chunk's blocks in order, from stored bytes that it reads as needed."""

    def __init__(self, source: Source, chunk: Chunk, base: int, stored: memoryview) -> None:
        self.source = source
        self.chunk = chunk
        self.base = base
        self.stored = stored
        self.quirks: set[str] = set()

    def inflate(self, at: int, stop: int, window: Window, enough: int) -> int:
        """`blocks.inflate_blocks`, in file offsets."""
        while at < stop and window.fill < enough:
            end = self.base + len(self.stored)
            # A block that starts before `safe` is all in hand.
            safe = end if end == self.chunk.stop else end - MAX_STORED
            if not self.base <= at < safe:
                size = min(enough - window.fill, index.READ_BYTES) + 3 * MAX_STORED
                with self.source.open() as handle:
                    self.base, self.stored = at, handle.read(at, min(size, self.chunk.stop - at))
            elif self.chunk.layout.codec == "none":
                wanted = min(stop - at, safe - at, enough - window.fill)
                size = min(wanted + -wanted % BLOCK_BYTES, end - at)
                window.append(self.stored[at - self.base : at - self.base + size])
                at += size
            else:
                inside = at - self.base, min(stop, safe) - self.base
                try:
                    at = blocks.inflate_blocks(self.stored, *inside, window, enough, self.quirks)
                except blocks.BlockError as error:
                    raise blocks.block_fault(error, self.base) from None
                at += self.base
        return at


@dataclass
class Part:
    """The records of a large chunk that start in the blocks that start in `start:stop`."""

    source: Source
    chunk: Chunk
    start: int
    stop: int
    signature: bytes
    """How the chunk's first record opens. Its other records most likely open the same way."""
    entry: Position | None = None
    elastic: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start + (HEADER_BYTES if self.start == self.chunk.start else 0)

    def read(self) -> Iterator[tuple[Place, Records] | Finding | Seam]:
        """Yield records, numbered from 0, and last of all a `Seam`."""
        stored = read_stored(self.source, self.start, min(self.stop + MAX_STORED, self.chunk.stop))
        feed = BlockFeed(self.source, self.chunk, self.start, stored)
        plain = self.chunk.layout.codec == "none"
        seam = Seam(0 if plain else crc32(stored[: self.stop - self.start]), self.entry)
        try:
            seam.entry = seam.entry or self._guess(feed)
            if seam.entry:
                for item in self._records(feed, seam.entry):
                    if isinstance(item, Position):
                        seam.exit = item
                    else:
                        yield item
        except DataError as error:
            seam.fault = error
        yield from _quirks(feed.quirks, index.locate(self.source, self.chunk))
        yield seam

    def _guess(self, feed: BlockFeed) -> Position | None:
        if len(self.signature) < _SIGNATURE_BYTES:
            return None
        at = self.start
        if self.chunk.layout == FLUID_SNAPPY:
            found = blocks.guess_block(feed.stored, self.stop - self.start)
            if found is None:
                return None
            at += found
        # Search two blocks at a time, so that a header across their boundary is seen.
        window, before, size = thread_window("inflated"), at, 0
        while at < self.stop:
            after = feed.inflate(at, self.stop, window, window.fill + 1)
            found = guess_record(bytes(window.data[: window.fill]), self.signature)
            if found is not None:
                return Position(before, found) if found < size else Position(at, found - size)
            window.discard(size)
            before, at, size = at, after, window.fill
        return None

    def _records(
        self, feed: BlockFeed, entry: Position
    ) -> Iterator[tuple[Place, Records] | Position]:
        window, count = thread_window("inflated"), 0
        at = feed.inflate(entry.block, self.stop, window, 1)
        window.discard(entry.skip)
        while True:
            bounds, leave, fault = [0], None, None
            try:
                enough = max(_batch_bytes(window, self.elastic), self._needed(window, 0, at))
                at = feed.inflate(at, self.stop, window, enough)
                bounds += frame(window.data, 0, window.fill)
                if at >= self.stop:
                    leave = self._finish_record(feed, at, window, bounds)
            except DataError as error:
                bounds, fault = [0, *frame(window.data, 0, window.fill)], error
            if len(bounds) > 1:
                place = Place.of(self.source, self.chunk, count, len(bounds) - 1)
                yield place, Records(window.data, bounds)
                count += place.count
            if fault:
                raise fault
            if leave:
                yield leave
                return
            window.discard(bounds[-1])

    def _needed(self, window: Window, start: int, at: int) -> int:
        """How full the window must be to hold the record at `start`, if the chunk has that much."""
        needed = start + U32.size
        if window.fill >= needed:
            opening = window.data[needed : window.fill][:_SIGNATURE_BYTES]
            needed += U32.unpack_from(window.data, start)[0]
            if needed > 8 * WINDOW_BYTES and not self.entry and opening != self.signature:
                raise DataError("the guess has probably gone astray")
        ratio = 1 if self.chunk.layout.codec == "none" else MAX_RATIO
        if window.fill > start and needed - window.fill > (self.chunk.stop - at) * ratio:
            raise framing_fault(0, 0, overrun=True)
        return needed

    def _finish_record(
        self, feed: BlockFeed, at: int, window: Window, bounds: list[int]
    ) -> Position:
        """Read on past this part's blocks until its last record is whole."""
        if bounds[-1] == window.fill:
            return Position(at)
        block, size = at, 0
        while window.fill < (needed := self._needed(window, bounds[-1], at)):
            # Take all but the last blocks in bulk. Those are inflated alone, to learn their sizes.
            at = feed.inflate(at, self.chunk.stop, window, needed - MAX_STORED * MAX_RATIO)
            block, size = at, window.fill
            at = feed.inflate(at, self.chunk.stop, window, size + 1)
        bounds.append(needed)
        return Position(at) if needed == window.fill else Position(block, needed - size)


class Seams:
    """Joins the parts of one chunk, in order, and judges the chunk at its end."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.expected: Position | None = first_position(chunk)
        self.records = 0
        self._checksum = 0
        self._fault: DataError | None = None

    def owns_records(self, part: Part) -> bool:
        """False for a part that lies inside one record, or after a fault."""
        return self.expected is not None and self.expected.block < part.stop

    def accepts(self, part: Part, seam: Seam) -> bool:
        """Whether the part started in the right place. A fault after a guess is checked again."""
        return seam.entry == self.expected and (part.entry is not None or seam.fault is None)

    def close(self, part: Part, seam: Seam) -> Finding | None:
        if self.owns_records(part):
            self.expected, self._fault = seam.exit, seam.fault
        self._checksum = crc32_combine(self._checksum, seam.checksum, part.stop - part.start)
        chunk, fault = self.chunk, self._fault
        if part.stop < chunk.stop:
            return None
        if fault and fault.rule == "framing":
            fault = framing_fault(chunk.records, self.records, overrun=True)
        if chunk.layout.codec != "none" and self._checksum != chunk.checksum:
            fault = chunks.checksum_fault(chunk, self._checksum, fault.message if fault else "")
        elif not fault and self.records != chunk.records:
            fault = framing_fault(chunk.records, self.records, overrun=False)
        return fault.to_finding().within(index.locate(part.source, chunk)) if fault else None


def stored_limit(layout: Layout, size: int) -> int:
    """Scale a span's size by how far the codec can inflate, to bound the memory of its results."""
    return {"none": 2 * size, "snappy": size, "gzip": size // 16}[layout.codec]


def group(
    source: Source, items: Iterable[Chunk | Finding], size: int
) -> Iterator[Run | Chunk | Finding]:
    """Gather chunks into runs of about `size` stored bytes. A larger chunk comes out alone."""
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
            limit = item.offset + stored_limit(item.layout, size)
            if item.stop <= limit or not item.records or not is_divisible(item):
                run = Run(source, item, item.stop, item.records, elastic=size >= WINDOW_BYTES)
                continue
        yield item
    if run:
        yield run


def divide(
    source: Source, chunk: Chunk, size: int, verify: bool = True
) -> Iterator[Part | Finding]:
    """Share a large chunk among parts of about `size` stored bytes."""
    if verify and chunk.layout.codec == "none":
        # With no blocks to vouch for them, its lengths are not followed until the whole is sound.
        try:
            with source.open() as handle:
                index.verify_chunk(handle, chunk)
        except DataError as error:
            yield error.to_finding().within(index.locate(source, chunk))
            return
    window, entry = Window(), first_position(chunk)
    try:
        BlockFeed(source, chunk, 0, memoryview(b"")).inflate(entry.block, chunk.stop, window, 1)
    except DataError:
        window.fill = 0
    signature = bytes(window.data[: window.fill][U32.size : U32.size + _SIGNATURE_BYTES])
    step = -(-chunk.size // -(-chunk.size // stored_limit(chunk.layout, size)))
    step += -step % BLOCK_BYTES
    for start in range(chunk.start, chunk.stop, step):
        known = entry if start == chunk.start else None
        yield Part(
            source,
            chunk,
            start,
            min(start + step, chunk.stop),
            signature,
            known,
            size >= WINDOW_BYTES,
        )

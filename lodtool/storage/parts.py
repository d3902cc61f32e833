"""Shares a large chunk among workers.

Only the chain of lengths says where a chunk's records start, so each `Part` but the first *guesses*
its first record. `Seams` then holds each guess against the place where the part before it ended,
and has the part read again if they differ. A guess is never trusted; it only buys the parallelism.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from isal.isal_zlib import crc32_combine

from lodtool.errors import DataError, Finding
from lodtool.storage import index
from lodtool.storage.feed import BlockFeed
from lodtool.storage.sources import Source
from lodtool.storage.spans import (
    WINDOW_BYTES,
    Grain,
    Place,
    fixed_batches,
    quirk_findings,
    stored_limit,
)
from lodtool.wire import blocks, chunks
from lodtool.wire.blocks import BLOCK_BYTES, MAX_RATIO, MAX_STORED, STREAM_MAGIC
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER_BYTES, Chunk
from lodtool.wire.records import U32, Records, frame, framing_fault
from lodtool.wire.tensors import guess_record
from lodtool.wire.window import Window, thread_window

_SIGNATURE_BYTES = 16


class Position(NamedTuple):
    """A byte of a chunk's inflated payload: the file offset of its block, and its place there.

    An uncompressed chunk counts as blocks of the usual size with no headers.
    """

    block: int
    skip: int = 0


def first_position(chunk: Chunk) -> Position:
    return Position(chunk.start + (len(STREAM_MAGIC) if chunk.layout == FLUID_SNAPPY else 0))


@dataclass
class Seam:
    """What a part reports after its records."""

    entry: Position | None = None
    """Its first record; None if it found none."""
    exit: Position | None = None
    """The first record that it left to later parts; None after a fault."""
    fault: DataError | None = None
    checksum: int = 0
    """Of its stored bytes."""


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
    batch_bytes: Callable[[Window], int] = fixed_batches

    @property
    def size(self) -> int:
        return self.stop - self.start + (HEADER_BYTES if self.start == self.chunk.start else 0)

    def read(self) -> Iterator[tuple[Place, Records] | Finding | Seam]:
        """Yield records, numbered from 0, and last of all a `Seam`."""
        feed = BlockFeed(self.source, self.chunk, range(self.start, self.stop))
        feed.load(self.start)
        seam = Seam(self.entry)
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
        yield from quirk_findings(feed.quirks, index.locate(self.source, self.chunk))
        seam.checksum = feed.checksum()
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
                enough = max(self.batch_bytes(window), self._needed(window, 0, at))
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
        if chunk.adds_up and self._checksum != chunk.checksum:
            fault = chunks.checksum_fault(chunk, self._checksum, fault.message if fault else "")
        elif not fault and self.records != chunk.records:
            fault = framing_fault(chunk.records, self.records, overrun=False)
        return fault.to_finding().within(index.locate(part.source, chunk)) if fault else None


def divide(
    source: Source, chunk: Chunk, grain: Grain, tentative: bool = False
) -> Iterator[Part | Finding]:
    """Share a large chunk among parts.

    An uncompressed one has no blocks to vouch for its records, so it is verified first. That pass
    is saved if all that is made of the records is `tentative`: dropped after a later fault.
    """
    if chunk.layout.codec == "none" and not (tentative and chunk.adds_up):
        try:
            with source.open() as handle:
                index.verify_chunk(handle, chunk)
        except DataError as error:
            yield error.to_finding().within(index.locate(source, chunk))
            return
    window, first = Window(), first_position(chunk)
    try:
        BlockFeed(source, chunk).inflate(first.block, chunk.stop, window, 1)
    except DataError:
        window.fill = 0
    signature = bytes(window.data[: window.fill][U32.size : U32.size + _SIGNATURE_BYTES])
    start = chunk.start
    while start < chunk.stop:
        # Long parts shrink towards the file's end, so that the workers finish together.
        size = max(min(grain.part, ((source.size or 0) - start) // 16), grain.run)
        left = chunk.stop - start
        step = -(-left // -(-left // stored_limit(chunk.layout, size)))
        stop = min(start + step + -step % BLOCK_BYTES, chunk.stop)
        entry = first if start == chunk.start else None
        yield Part(source, chunk, start, stop, signature, entry, grain.batch)
        start = stop

"""Maps a damaged Fluid Snappy stream into stretches of sound blocks and the gaps between them."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress

from lodtool.errors import DataError
from lodtool.storage import index
from lodtool.storage.feed import BlockFeed
from lodtool.storage.payload import BlockPayload
from lodtool.storage.rejoin import Gap, Stretch
from lodtool.storage.sources import Handle, Source
from lodtool.wire import blocks, search
from lodtool.wire.blocks import BLOCK_BYTES, BLOCK_HEADER, MAX_STORED, STREAM_MAGIC
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER_BYTES, MAGIC, Chunk
from lodtool.wire.window import thread_window

FULL_BLOCK = BLOCK_HEADER.size + BLOCK_BYTES
_HINTED_BLOCKS = 8


class StreamScan:
    def __init__(self, source: Source, handle: Handle, start: int) -> None:
        self.source = source
        self.handle = handle
        self.search = index.ChunkSearch(source, handle)
        self.size = source.measure()
        self.stop = start
        self.stretches: list[Stretch] = []
        self.gaps: list[Gap] = []
        self.ended_as_stated = False

    def resume_at(self, block: int) -> None:
        """Start at a sound block, after a gap."""
        self.gaps.append(Gap(self.stop, block))
        self.stop = block

    def run(self, stated_stop: int | None, next_chunk: Callable[[int], int]) -> None:
        """Scan to the stream's end: `stated_stop` if a chunk is known to follow that."""
        limit = stated_stop or 0
        while True:
            stretch = self._read_stretch(stated_stop or self.size)
            at = self.stop
            self.ended_as_stated = at == stated_stop
            if self.ended_as_stated or at == self.size or self._opens_chunk(at):
                if stretch:
                    stretch.is_last = at < self.size or self.ended_as_stated
                return
            limit = limit if limit > at else next_chunk(at + 1)
            gap = self._skip_by_headers(at, limit) or Gap(at, self.resync(at + 1, limit) or limit)
            self.stop = gap.stop
            if gap.stop == limit and not stated_stop and self._is_stray(stretch, at):
                self.stop = at
                return
            self.gaps.append(gap)
            if gap.stop == limit:
                self.ended_as_stated = limit == stated_stop
                return

    def _read_stretch(self, stop: int) -> Stretch | None:
        payload, window = BlockPayload(self.stop, self.size), thread_window("inflated")
        # A sound block may run past a stated size that is wrong, so all the file is on offer.
        whole_file = Chunk(0, self.size - HEADER_BYTES, 0, 0, FLUID_SNAPPY, 0, 0)
        feed = BlockFeed(self.source, whole_file)
        with suppress(DataError):
            while self.stop != stop and self.stop < self.size:
                window.fill = 0
                self.stop = feed.inflate(self.stop, self.stop + 1, window, 1)
                payload.offsets.append(self.stop)
                payload.positions.append(payload.positions[-1] + window.fill)
        payload.stop = self.stop
        if not payload.positions[-1]:
            return None
        gap = self.gaps[-1] if self.gaps else None
        self.stretches.append(Stretch(payload, payload.positions[-1], gap))
        return self.stretches[-1]

    def _opens_chunk(self, at: int) -> bool:
        head = self.search.peek(at)
        return head[: len(MAGIC)] == MAGIC or head[HEADER_BYTES:] == STREAM_MAGIC

    def _is_stray(self, stretch: Stretch | None, at: int) -> bool:
        """Whether the stream is over at `at`: it ended in a short block, or its records did."""
        if stretch is None:
            return False
        starts = array("q", [0])
        if stretch.gap is None:
            stretch.payload.follow(self.handle, starts)
        return stretch.size % BLOCK_BYTES != 0 and starts[-1] == stretch.size

    def _skip_by_headers(self, start: int, limit: int) -> Gap | None:
        """The gap, if the damaged blocks' headers lead to a sound block or to the end."""
        at, hints = start, []
        for _ in range(_HINTED_BLOCKS):
            data = self.search.peek(at, MAX_STORED)
            size = int.from_bytes(data[1:3], "big")
            if len(data) < BLOCK_HEADER.size or not size or at + BLOCK_HEADER.size + size > limit:
                return None
            hints.append(search.inflate_unchecked(data))
            at += BLOCK_HEADER.size + size
            if at == limit or self._is_outer_block(at, limit):
                # A damaged size can lead here as well, over sound blocks.
                if hints[-1] is None and (first := self.resync(start + 1, limit) or at) < at:
                    return Gap(start, first)
                return Gap(start, at, None if None in hints else b"".join(filter(None, hints)))
        return None

    def sound_blocks(self, start: int, stop: int) -> Iterator[int]:
        step = 1 << 16
        while start < stop:
            data = bytes(self.handle.read(start, min(step + MAX_STORED, stop - start)))
            is_last = start + len(data) == stop
            for at in search.block_openings(data, is_last):
                if (is_last or at < step) and search.is_sound_block(
                    self.search.peek(start + at, MAX_STORED)
                ):
                    yield start + at
            start, step = stop if is_last else start + step, min(2 * step, 1 << 20)

    def is_inside_block(self, start: int, stop: int) -> bool:
        """Whether a sound block that ends by `stop` holds byte `start`."""
        for at in self.sound_blocks(max(start - FULL_BLOCK, 0), min(stop, start + FULL_BLOCK)):
            sizes = blocks.measure_block(self.search.peek(at, 12))
            if sizes and at < start < at + sizes[0]:
                return True
        return False

    def resync(self, start: int, stop: int) -> int | None:
        """The first sound block in `start:stop` that is not data inside a damaged one."""
        resume = start
        for at in self.sound_blocks(start, stop):
            if at < resume:
                continue
            if self.search.peek(max(at - len(STREAM_MAGIC), 0), len(STREAM_MAGIC)) == STREAM_MAGIC:
                resume = self._chain_end(at, stop)
            elif self._is_outer_block(at, stop, chained=True):
                return at
        return None

    def _is_outer_block(self, at: int, limit: int, chained: bool = False) -> bool:
        if not search.is_sound_block(self.search.peek(at, MAX_STORED)):
            return False
        if not chained:
            return self.search.peek(at - len(STREAM_MAGIC), len(STREAM_MAGIC)) != STREAM_MAGIC
        # Blocks inside a block cannot chain for longer than that block is.
        end = self._chain_end(at, limit)
        return end >= limit or end - at >= FULL_BLOCK or self._opens_chunk(end)

    def _chain_end(self, start: int, limit: int) -> int:
        at = start
        while at < limit and at - start < FULL_BLOCK:
            sizes = blocks.measure_block(self.search.peek(at, 12))
            if sizes is None or not sizes[1] or sizes[0] > FULL_BLOCK:
                break
            at += sizes[0]
        return at

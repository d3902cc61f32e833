"""Random access inside one chunk, inflating only the blocks that hold what is wanted."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

from lodtool.errors import DataError
from lodtool.storage import index
from lodtool.storage.sources import Handle, Source
from lodtool.storage.spans import first_position
from lodtool.storage.stored import Stored
from lodtool.wire import blocks, chunks
from lodtool.wire.blocks import BLOCK_BYTES, STREAM_MAGIC
from lodtool.wire.chunks import CHUNK_BYTES, FLUID_SNAPPY, Chunk
from lodtool.wire.records import U32, Records, frame, framing_fault
from lodtool.wire.window import Window, thread_window


class Seeker:
    """Learns where a chunk's blocks and records start, only as far as it is asked.

    Fluid's Snappy blocks vouch for themselves. Any other chunk is verified whole on first use.
    """

    def __init__(self, source: Source, chunk: Chunk) -> None:
        self.source = source
        self.chunk = chunk
        self._starts = array("q", [0])
        self._block_offsets = array("q", [first_position(chunk).block])
        self._block_starts = array("q", [0])
        self._whole: memoryview | None = None
        self._verified = chunk.layout == FLUID_SNAPPY

    @contextmanager
    def _open(self) -> Iterator[Handle]:
        try:
            with self.source.open() as handle:
                if self.chunk.layout.codec != "none" and self.chunk.layout != FLUID_SNAPPY:
                    self._inflate_whole(handle)
                elif not self._verified:
                    index.verify_chunk(handle, self.chunk)
                self._verified = True
                yield handle
        except DataError as error:
            error.location = error.location.within(index.locate(self.source, self.chunk))
            raise

    def _inflate_whole(self, handle: Handle) -> None:
        if self._whole is None:
            window, payload = Window(), handle.read(self.chunk.start, self.chunk.size)
            self._starts = array("q", [0, *chunks.read_records(self.chunk, payload, window, set())])
            self._whole = window.data[: window.fill]

    def forget_payload(self) -> None:
        """Free a chunk that had to be inflated whole."""
        self._whole = None

    def _measure(self, handle: Handle, position: int) -> int:
        """Index the blocks up to `position`. Returns that, or the inflated size if it is less."""
        if self.chunk.layout != FLUID_SNAPPY:
            return min(position, self.chunk.size if self._whole is None else len(self._whole))
        offsets, starts, stop = self._block_offsets, self._block_starts, self.chunk.stop
        while starts[-1] < position and (at := offsets[-1]) < stop:
            sizes = blocks.measure_block(handle.read(at, min(12, stop - at)))
            if sizes is None or at + sizes[0] > stop:
                raise DataError(f"the Snappy block at byte {at} has a bad header", "compression")
            offsets.append(at + sizes[0])
            starts.append(starts[-1] + sizes[1])
        return min(position, starts[-1])

    def _block(self, position: int) -> int:
        return bisect_right(self._block_starts, position) - 1

    def _read(
        self, handle: Handle, start: int, stop: int, window: Window
    ) -> tuple[int, memoryview]:
        """Inflated bytes that cover `start:stop`, and the position of their first."""
        if self._whole is not None:
            return 0, self._whole
        if self.chunk.layout.codec == "none":
            stop = min(max(stop, start + BLOCK_BYTES // 8), self.chunk.size)
            return start, handle.read(self.chunk.start + start, stop - start)
        first, last = self._block(start), self._block(stop - 1) + 1
        base, size = (
            self._block_offsets[first],
            self._block_starts[last] - self._block_starts[first],
        )
        stored, window.fill = handle.read(base, self._block_offsets[last] - base), 0
        try:
            blocks.inflate_blocks(stored, 0, len(stored), window, size, set())
        except blocks.BlockError as error:
            raise blocks.block_fault(error, base) from None
        return self._block_starts[first], window.data[: window.fill]

    def _find(self, handle: Handle, record: int) -> None:
        """Follow the lengths until `record`'s start is known. At the chunk's end, check them."""
        starts, stated, window = self._starts, self.chunk.records, thread_window("seek")
        while len(starts) <= record or record == stated:
            at = starts[-1]
            end = self._measure(handle, at + U32.size)
            if end == at and len(starts) - 1 == stated:
                return
            if end < at + U32.size:
                raise framing_fault(stated, len(starts) - 1 - (end < at), overrun=end != at)
            base, data = self._read(handle, at, end, window)
            ends = frame(data, at - base, len(data)) or [at - base]
            starts.extend(base + end for end in ends if base + end > at)
            if ends[-1] + U32.size <= len(data):
                starts.append(starts[-1] + U32.size + U32.unpack_from(data, ends[-1])[0])
        if self._measure(handle, starts[record]) < starts[record]:
            raise framing_fault(stated, record - 1, overrun=True)

    def _batches(self, handle: Handle, start: int, stop: int) -> Iterator[tuple[int, int]]:
        self._find(handle, stop)
        while start < stop:
            end = bisect_right(self._starts, self._starts[start] + CHUNK_BYTES) - 1
            end = min(max(end, start + 1), stop)
            yield start, end
            start = end

    def records(self, start: int, stop: int) -> Iterator[Records]:
        """Records `start:stop` of the chunk, a few MiB at a time, in memory of their own."""
        with self._open() as handle:
            for first, last in self._batches(handle, start, stop):
                low, high = self._starts[first], self._starts[last]
                base, data = self._read(handle, low, high, thread_window("seek"))
                bounds = [position - low for position in self._starts[first : last + 1]]
                yield Records(bytes(data[low - base : high - base]), bounds)

    def dice(self) -> Iterator[Stored]:
        """The chunk as chunks of a few MiB. Only the blocks at their ends are encoded again."""
        with self._open() as handle:
            if self.chunk.layout == FLUID_SNAPPY:
                index.verify_chunk(handle, self.chunk)
            for first, last in self._batches(handle, 0, self.chunk.records):
                pieces = self._splice(handle, self._starts[first], self._starts[last])
                yield Stored(chunks.seal(self.chunk.layout, last - first, pieces), last - first)

    def _splice(self, handle: Handle, start: int, stop: int) -> list[bytes | memoryview]:
        if self.chunk.layout.codec == "none":
            return [handle.read(self.chunk.start + start, stop - start)]

        def encode(low: int, high: int) -> list[bytes | memoryview]:
            if low == high:
                return []
            base, data = self._read(handle, low, high, thread_window("seek"))
            return blocks.deflate_blocks(bytes(data[low - base : high - base]))

        first, last = self._block(start - 1) + 1, self._block(stop)
        if first >= last:
            return [STREAM_MAGIC, *encode(start, stop)]
        offsets, starts = self._block_offsets, self._block_starts
        middle = handle.read(offsets[first], offsets[last] - offsets[first])
        return [STREAM_MAGIC, *encode(start, starts[first]), middle, *encode(starts[last], stop)]

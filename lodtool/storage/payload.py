"""A chunk's payload as if it were inflated: any stretch can be read, or made a chunk of its own."""

import threading
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator

from lodtool.errors import DataError
from lodtool.storage.sources import Handle
from lodtool.storage.stored import Stored
from lodtool.wire import blocks, chunks
from lodtool.wire.chunks import CHUNK_BYTES, FLUID_SNAPPY, Layout
from lodtool.wire.records import U32, Records, frame
from lodtool.wire.window import thread_window

END = 1 << 62
Pieces = list[bytes | memoryview]
_latest = threading.local()
_NOTHING = None, range(0), memoryview(b"")


class Payload(ABC):
    """Positions count inflated bytes. `starts` are where records start, and the last one ends."""

    layout: Layout

    @abstractmethod
    def reach(self, handle: Handle, position: int) -> int:
        """`position`, or the size if that is less."""

    @abstractmethod
    def around(self, handle: Handle, start: int, stop: int) -> tuple[int, memoryview]:
        """Bytes that cover `start:stop`, valid until the next call, after their position."""

    def read(self, handle: Handle, start: int, stop: int) -> bytes:
        stop = self.reach(handle, stop)
        if start >= stop:
            return b""
        base, data = self.around(handle, start, stop)
        return bytes(data[start - base : stop - base])

    def follow(self, handle: Handle, starts: "array[int]", count: int = END) -> None:
        """Extend `starts` to `count` records, or until no length is left to read.

        The last record may run past the end.
        """
        while len(starts) <= count:
            at = starts[-1]
            if self.reach(handle, at + U32.size) < at + U32.size:
                return
            base, data = self.around(handle, at, at + U32.size)
            ends = frame(data, at - base, len(data))
            starts.extend([base + end for end in ends])
            if (last := starts[-1] - base) + U32.size <= len(data):
                starts.append(starts[-1] + U32.size + U32.unpack_from(data, last)[0])

    def records(self, handle: Handle, starts: "array[int]") -> Records:
        data = self.read(handle, starts[0], starts[-1])
        return Records(data, [start - starts[0] for start in starts])

    def chunk(self, handle: Handle, starts: "array[int]") -> Stored:
        """These records as a chunk."""
        return Stored(
            chunks.encode_chunk(self.records(handle, starts), self.layout), len(starts) - 1
        )


def batches(starts: "array[int]") -> Iterator["array[int]"]:
    """Divide records into groups of a few MiB."""
    first = 0
    while first < len(starts) - 1:
        last = max(bisect_right(starts, starts[first] + CHUNK_BYTES) - 1, first + 1)
        yield starts[first : last + 1]
        first = last


class MemoryPayload(Payload):
    def __init__(self, layout: Layout, data: bytes) -> None:
        self.layout = layout
        self.data = data

    def reach(self, handle: Handle, position: int) -> int:
        return min(position, len(self.data))

    def around(self, handle: Handle, start: int, stop: int) -> tuple[int, memoryview]:
        return 0, memoryview(self.data)


class PlainPayload(Payload):
    """Bytes `start:stop` of the file."""

    def __init__(self, layout: Layout, start: int, stop: int) -> None:
        self.layout = layout
        self.start = start
        self.size = stop - start

    def reach(self, handle: Handle, position: int) -> int:
        return min(position, self.size)

    def around(self, handle: Handle, start: int, stop: int) -> tuple[int, memoryview]:
        stop = min(max(stop, start + 8192), self.size)
        return start, handle.read(self.start + start, stop - start)


class BlockPayload(Payload):
    """The Fluid Snappy blocks in bytes `start:stop` of the file, indexed as far as is needed."""

    layout = FLUID_SNAPPY

    def __init__(self, start: int, stop: int) -> None:
        self.offsets = array("q", [start])
        self.positions = array("q", [0])
        self.stop = stop

    def reach(self, handle: Handle, position: int) -> int:
        offsets, positions, stop = self.offsets, self.positions, self.stop
        while positions[-1] < position and (at := offsets[-1]) < stop:
            sizes = blocks.measure_block(handle.read(at, min(12, stop - at)))
            if sizes is None or at + sizes[0] > stop:
                raise DataError(f"the Snappy block at byte {at} has a bad header", "compression")
            offsets.append(at + sizes[0])
            positions.append(positions[-1] + sizes[1])
        return min(position, positions[-1])

    def _block(self, position: int) -> int:
        return bisect_right(self.positions, position) - 1

    def around(self, handle: Handle, start: int, stop: int) -> tuple[int, memoryview]:
        first, last = self._block(start), self._block(stop - 1) + 1
        # Searching and reading in order ask for the same block many times in a row.
        payload, held, data = getattr(_latest, "blocks", _NOTHING)
        if payload is self and first in held and last - 1 in held:
            return self.positions[held.start], data
        _latest.blocks = _NOTHING
        base, size = self.offsets[first], self.positions[last] - self.positions[first]
        stored, window = handle.read(base, self.offsets[last] - base), thread_window("seek")
        try:
            blocks.inflate_blocks(stored, 0, len(stored), window, size, set())
        except blocks.BlockError as error:
            raise blocks.block_fault(error, base) from None
        data = window.data[: window.fill]
        if size <= CHUNK_BYTES:
            _latest.blocks = self, range(first, last), data
        return self.positions[first], data

    def chunk(self, handle: Handle, starts: "array[int]") -> Stored:
        """Only the blocks at the two ends are encoded again."""
        start, stop = starts[0], self.reach(handle, starts[-1])
        first, last = self._block(start - 1) + 1, self._block(stop)
        if first >= last:
            return super().chunk(handle, starts)
        pieces: Pieces = [blocks.STREAM_MAGIC]
        pieces += blocks.deflate_blocks(self.read(handle, start, self.positions[first]))
        pieces.append(handle.read(self.offsets[first], self.offsets[last] - self.offsets[first]))
        pieces += blocks.deflate_blocks(self.read(handle, self.positions[last], stop))
        return Stored(chunks.seal(self.layout, len(starts) - 1, pieces), len(starts) - 1)

"""Inflates a large chunk a few blocks at a time, without holding all of its stored bytes."""

from isal.isal_zlib import crc32

from lodtool.storage import index
from lodtool.storage.sources import Source
from lodtool.storage.spans import WINDOW_BYTES, read_stored
from lodtool.wire import blocks
from lodtool.wire.blocks import BLOCK_BYTES, MAX_STORED
from lodtool.wire.chunks import Chunk
from lodtool.wire.window import Window


class BlockFeed:
    """Inflates a divisible chunk's blocks in order, from stored bytes that it reads as needed.

    It reads ahead as far as `wanted` goes, and sums those bytes on the way.
    """

    def __init__(self, source: Source, chunk: Chunk, wanted: range = range(0)) -> None:
        self.source = source
        self.chunk = chunk
        self.base = 0
        self.stored = memoryview(b"")
        self.quirks: set[str] = set()
        self._unsummed = wanted
        self._checksum = 0

    def load(self, at: int, size: int = 0) -> None:
        """Have the blocks that start in the `size` bytes from `at` on in hand."""
        unsummed = self._unsummed
        size = max(size, min(unsummed.stop - at, WINDOW_BYTES)) + 2 * MAX_STORED
        self.base = at
        self.stored = read_stored(self.source, at, min(at + size, self.chunk.stop))
        if at <= unsummed.start:
            fresh = self.stored[unsummed.start - at : unsummed.stop - at]
            self._checksum, self._unsummed = crc32(fresh, self._checksum), unsummed[len(fresh) :]

    def checksum(self) -> int:
        """Of the `wanted` bytes."""
        while self._unsummed:
            self.load(self._unsummed.start)
        return self._checksum

    def inflate(self, at: int, stop: int, window: Window, enough: int) -> int:
        """`blocks.inflate_blocks`, in file offsets."""
        while at < stop and window.fill < enough:
            end = self.base + len(self.stored)
            # A block that starts before `safe` is all in hand.
            safe = end if end == self.chunk.stop else end - MAX_STORED
            if not self.base <= at < safe:
                self.load(at, min(enough - window.fill, index.READ_BYTES))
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

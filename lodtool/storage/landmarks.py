"""Tells where real chunks start in a damaged file.

A record may hold what looks like a chunk, so bytes that are seen to lie inside a record are not
taken for one. docs/recovery.md says what cannot be seen.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator

from lodtool.storage import index, rejoin
from lodtool.storage.payload import PlainPayload
from lodtool.storage.sources import Handle, Source
from lodtool.storage.streams import FULL_BLOCK, StreamScan
from lodtool.wire import search
from lodtool.wire.blocks import MAX_STORED, STREAM_MAGIC
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER, HEADER_BYTES, MAGIC, Chunk, Layout

PLAIN = Layout("fluid", "none")
GZIP_MAGIC = b"\x1f\x8b\x08"
_LONGEST_DECOY = 1 << 20


class Landmarks(index.ChunkSearch):
    def __init__(self, source: Source, handle: Handle) -> None:
        super().__init__(source, handle)
        self.size = source.measure()
        self.whole_file = PlainPayload(PLAIN, 0, self.size)
        self._decoy_bytes = 0

    def forget_decoys(self) -> None:
        """Make what follows independent of earlier searches, and so of how work was shared."""
        self._decoy_bytes = 0

    def has_magic(self, at: int) -> bool:
        return self.peek(at, len(MAGIC)) == MAGIC

    def is_boundary(self, at: int) -> bool:
        return at == self.size or (at < self.size and self.has_magic(at))

    def readings(self, at: int) -> list[Chunk]:
        """The header in each layout that the payload's first bytes allow, the stated one first."""
        head = bytes(self.peek(at, HEADER_BYTES + len(search.FRAMED_MAGIC)))
        if len(head) <= HEADER_BYTES:
            return []
        _, a, b, c, d = HEADER.unpack_from(head)
        opening = head[HEADER_BYTES:]
        if opening.startswith(STREAM_MAGIC):
            layouts = [FLUID_SNAPPY]
        elif opening == search.FRAMED_MAGIC:
            layouts = [Layout("go", "snappy")]
        else:
            layouts = [PLAIN, Layout("elasticdl", "none"), Layout("go", "none")]
            layouts.append(Layout("elasticdl", "snappy"))
            if opening.startswith(GZIP_MAGIC):
                layouts += Layout("go", "gzip"), Layout("elasticdl", "gzip")
        if stated := self.header(at):
            layouts.sort(key=lambda layout: layout != stated.layout)
        return [
            Chunk(at, *((c, d, a) if layout.dialect == "go" else (d, a, b)), layout, 0, 0)
            for layout in layouts
        ]

    def _candidates(self, start: int) -> Iterator[int]:
        """Offsets that hold a header, or that would if its magic were not damaged."""
        for at in index.find_all(self.source, self.handle, (MAGIC, STREAM_MAGIC), start):
            if not self.has_magic(at):
                if at - HEADER_BYTES >= start and not self.has_magic(at - HEADER_BYTES):
                    yield at - HEADER_BYTES
            elif self.is_chunk(at) or self.peek(at + HEADER_BYTES, 7) == STREAM_MAGIC:
                yield at

    def next_chunk(
        self, start: int, longest: int = _LONGEST_DECOY, like: Layout | None = None
    ) -> int:
        """The first chunk after damage that is no *decoy*: a chunk that a record holds as data.

        Chunks that chain for the `longest` bytes are real, unless a record is seen to hold them.
        """
        resume, scan = start, StreamScan(self.source, self.handle, start)
        for at in self._candidates(start):
            if at < resume:
                continue
            size, end = self._chain_end(at, at + 1) - at, self._chain_end(at, at + longest)
            # A record that was cut short seems to cover what was appended, but ends amid a chunk.
            covered = self.covering_record(
                resume if longest > FULL_BLOCK else max(resume, at - longest), at
            )
            if covered and min(self._chain_end(at, covered), self.size) <= covered:
                resume = covered
            elif longest <= size <= self.size - at or (
                at - start <= HEADER_BYTES and (longest > FULL_BLOCK or self.follows_on(end))
            ):
                return at
            elif scan.is_inside_block(at, next(self._candidates(at + size), self.size)):
                resume = at + 1
            elif size <= 4 * self._decoy_bytes:
                # Where some records hold chunks, one more of their size is not above suspicion.
                resume = at + max(size, 1)
                continue
            elif end >= at + longest or (self.follows_on(end) and self._is_kin(at, end, like)):
                return at
            else:
                resume = max(end, at + 1)
            self._decoy_bytes = max(self._decoy_bytes, min(size, FULL_BLOCK))
        return self.size

    def _is_kin(self, at: int, end: int, like: Layout | None) -> bool:
        """Amid junk, a chunk of another layout than the damaged one is most likely its data."""
        found = self.header(at)
        return not like or self.is_boundary(end) or (found is not None and found.layout == like)

    def next_after_blocks(self, start: int) -> int:
        """A chunk that is data in a stream is broken by the end of its block."""
        return self.next_chunk(start, FULL_BLOCK)

    def _chain_end(self, start: int, enough: int) -> int:
        """Where the chunks from `start` on end, or the first of them that reaches `enough`."""
        end = start
        while end < enough and (end == start or self.has_magic(end)):
            if not (chunk := self.header(end)):
                break
            end = chunk.stop
        return end

    def covering_record(self, start: int, at: int) -> int | None:
        """The end of a record that starts in `start:at` and holds byte `at`."""
        file = self.whole_file
        while (found := next(rejoin.openings(self.handle, file, start, at), None)) is not None:
            starts = array("q", [found])
            while starts[-1] <= at and len(starts) < 1 << 20:
                before = len(starts)
                file.follow(self.handle, starts, before)
                if (
                    len(starts) == before
                    or starts[before] - starts[before - 1] < search.SMALLEST_RECORD
                ):
                    break
            last = bisect_right(starts, at) - 1
            if last + 1 < len(starts) and rejoin.judge(self.handle, file, starts[last]) is not None:
                return starts[last + 1]
            start = max(
                starts[rejoin.count_sound(self.handle, file, starts[: last + 1])], found + 1
            )
        return None

    def ends_record(self, at: int) -> bool:
        return self.is_boundary(at) or bool(rejoin.judge(self.handle, self.whole_file, at))

    def follows_on(self, end: int) -> bool:
        """Whether chunks that end here are followed by a chunk, or by nothing that is data."""
        if end >= self.size or any(c.layout == FLUID_SNAPPY for c in self.readings(end)):
            return True
        stated = self.header(end)
        if stated and stated.records and self.is_boundary(stated.stop):
            return True
        return not self.holds_data(end, next(self._candidates(end), self.size))

    def holds_data(self, start: int, stop: int) -> bool:
        """Whether there is a tensor or a sound block."""
        scan = StreamScan(self.source, self.handle, start)
        found = next(rejoin.openings(self.handle, self.whole_file, start, stop), None)
        return found is not None or next(scan.sound_blocks(start, stop), None) is not None

    def first_block(self, scan: StreamScan, start: int) -> int | None:
        """The first block of a stream whose header is lost, looking past chunks that it holds."""
        for _ in range(64):
            stop = next(self._candidates(start + 1), self.size)
            first, start = scan.resync(start, stop), self._chain_end(stop, stop + MAX_STORED)
            if first is not None or start >= stop + MAX_STORED or self.follows_on(start):
                return first
        return None

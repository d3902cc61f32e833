"""Works out, from any offset of a damaged file, what lies there and how much of it can be saved.

A header is only a claim. Each reading of it is tried against the checksums, and bytes that are seen
to lie inside a record are not taken for a chunk. docs/recovery.md says what cannot be seen.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from lodtool.errors import DataError
from lodtool.storage import index, rejoin
from lodtool.storage.payload import END, MemoryPayload, Payload, PlainPayload
from lodtool.storage.sources import Handle, MemorySource, Source
from lodtool.storage.streams import FULL_BLOCK, StreamScan
from lodtool.wire import chunks, search
from lodtool.wire.blocks import MAX_RATIO, MAX_STORED, STREAM_MAGIC
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER, HEADER_BYTES, MAGIC, PEEK_BYTES, Chunk, Layout
from lodtool.wire.window import Window, thread_window

Kept = tuple[Payload, "array[int]"]
_PLAIN = Layout("fluid", "none")
_GZIP_MAGIC = b"\x1f\x8b\x08"
_LONGEST_DECOY = 1 << 20
_SMALL_CHUNK = 8 << 20


@dataclass
class Outcome:
    """What bytes `start:stop` of the file hold."""

    start: int
    stop: int
    chunks: int = 1
    """0 for bytes with no header."""
    records: int | None = None
    """How many there were, if that is known."""
    copy: Layout | None = None
    """Set if the bytes are sound chunks of this layout, to be copied as they are."""
    kept: list[Kept] = field(default_factory=list)
    unverified: list[Kept] = field(default_factory=list)
    fault: str | None = None
    lost: list[tuple[int, int]] = field(default_factory=list)
    """The damaged byte ranges, if data was lost."""
    sound_ends: tuple[int, int] = (0, 0)
    """How many of the first and of the last records were kept."""


class Salvager:
    def __init__(self, source: Source, handle: Handle) -> None:
        self.source = source
        self.handle = handle
        self.size = source.measure()
        self.search = index.ChunkSearch(source, handle)
        self._whole_file = PlainPayload(_PLAIN, 0, self.size)
        self._decoy_bytes = 0

    def step(self, at: int) -> Outcome:
        """Account for some bytes from `at` on."""
        self._decoy_bytes = 0
        return self._intact(at) or self._damaged(at) or self._skip(at)

    def _intact(self, at: int) -> Outcome | None:
        chunk = self.search.header(at)
        if (
            not chunk
            or chunk.stop > self.size
            or chunk.size > _SMALL_CHUNK
            or not self._has_magic(at)
        ):
            return None
        try:
            payload = self.handle.read(chunk.start, chunk.size)
            chunks.read_records(chunk, payload, thread_window("inflated"), set())
        except DataError:
            return None
        return Outcome(at, chunk.stop, 1, chunk.records, chunk.layout if chunk.records else None)

    def _has_magic(self, at: int) -> bool:
        return self.search.peek(at, len(MAGIC)) == MAGIC

    def _is_boundary(self, at: int) -> bool:
        return at == self.size or (at < self.size and self._has_magic(at))

    def _readings(self, at: int) -> list[Chunk]:
        """The header in each layout that the payload's first bytes allow, the stated one first."""
        head = bytes(self.search.peek(at, HEADER_BYTES + len(search.FRAMED_MAGIC)))
        if len(head) <= HEADER_BYTES:
            return []
        _, a, b, c, d = HEADER.unpack_from(head)
        opening = head[HEADER_BYTES:]
        if opening.startswith(STREAM_MAGIC):
            layouts = [FLUID_SNAPPY]
        elif opening == search.FRAMED_MAGIC:
            layouts = [Layout("go", "snappy")]
        else:
            layouts = [_PLAIN, Layout("elasticdl", "none"), Layout("go", "none")]
            layouts.append(Layout("elasticdl", "snappy"))
            if opening.startswith(_GZIP_MAGIC):
                layouts += Layout("go", "gzip"), Layout("elasticdl", "gzip")
        if stated := self.search.header(at):
            layouts.sort(key=lambda layout: layout != stated.layout)
        return [
            Chunk(at, *((c, d, a) if layout.dialect == "go" else (d, a, b)), layout, 0, 0)
            for layout in layouts
        ]

    def _damaged(self, at: int) -> Outcome | None:
        """A chunk with something wrong, or one too large to check in memory."""
        readings = self._readings(at)
        if readings and readings[0].layout == FLUID_SNAPPY:
            return self._stream(readings[0])
        fallback = None
        for chunk in self._verified(readings):
            outcome = self._unpack(chunk)
            if outcome and not outcome.lost:
                return outcome
            fallback = fallback or outcome
        if fallback:
            return fallback
        stated = self.search.header(at)
        if stated is None:
            return None
        # With a damaged `snappy\0`, Fluid's header reads as one of an uncompressed elasticdl chunk.
        opens_block = search.is_sound_block(self.search.peek(at + PEEK_BYTES, 1 << 16))
        if stated.layout == ("elasticdl", "none") and opens_block:
            return self._stream(stated._replace(layout=FLUID_SNAPPY))
        has_magic = self._has_magic(at)
        if not (stated.records and stated.size and (has_magic or self._is_boundary(stated.stop))):
            return None
        if readings and readings[0].layout == ("go", "snappy"):
            return self._frames(readings[0])
        return self._unvouched(stated)

    def _verified(self, readings: list[Chunk]) -> Iterator[Chunk]:
        """The readings whose checksum matches, at the stated size or else at another."""
        for chunk in readings:
            if chunk.size and chunk.stop <= self.size and self.search.is_sound(chunk):
                yield chunk
        for chunk in readings if readings and self._has_magic(readings[0].offset) else ():
            if chunk.layout.codec == "none":
                starts, payload = array("q", [0]), PlainPayload(_PLAIN, chunk.start, self.size)
                payload.follow(self.handle, starts, min(chunk.records, 1 << 20))
                stops = [chunk.start + starts[min(chunk.records, len(starts) - 1)]]
            else:
                stops = [
                    *islice(index.find_all(self.source, self.handle, (MAGIC,), chunk.start), 4)
                ]
                stops += [self.size] * (len(stops) < 4)
            for stop in stops:
                resized = chunk._replace(size=stop - chunk.start)
                if (
                    chunk.start < stop <= self.size
                    and stop != chunk.stop
                    and self.search.is_sound(resized)
                ):
                    yield resized

    def _open_payload(self, chunk: Chunk) -> Payload | None:
        if chunk.layout.codec == "none":
            return PlainPayload(chunk.layout, chunk.start, chunk.stop)
        window = Window()
        try:
            chunks.inflate(chunk, self.handle.read(chunk.start, chunk.size), window, set())
        except DataError:
            return None
        return MemoryPayload(chunk.layout, bytes(window.data[: window.fill]))

    def _unpack(self, chunk: Chunk) -> Outcome | None:
        """The records of a payload that a checksum vouches for."""
        payload = self._open_payload(chunk)
        if payload is None:
            return None
        starts, size = array("q", [0]), payload.reach(self.handle, END)
        payload.follow(self.handle, starts)
        outcome = Outcome(chunk.offset, chunk.stop, 1, len(starts) - 1, kept=[(payload, starts)])
        if starts[-1] != size:
            if starts[-1] > size:
                starts.pop()
            outcome.records, outcome.sound_ends = (
                max(chunk.records, len(starts)),
                (len(starts) - 1, 0),
            )
            outcome.fault, outcome.lost = (
                "the records do not fill the chunk",
                [(chunk.start, chunk.stop)],
            )
        elif not self._is_as_stated(chunk._replace(records=len(starts) - 1)):
            outcome.fault = "the header was wrong"
        return outcome

    def _is_as_stated(self, chunk: Chunk) -> bool:
        return self._has_magic(chunk.offset) and self.search.header(chunk.offset) == chunk

    def _stream(self, chunk: Chunk) -> Outcome:
        trusted = chunk.size > len(STREAM_MAGIC) and self._is_boundary(chunk.stop)
        scan = StreamScan(self.source, self.handle, chunk.start + len(STREAM_MAGIC))
        scan.run(chunk.stop if trusted else None, self._next_after_blocks)
        found = chunk._replace(size=scan.stop - chunk.start)
        sound = not scan.gaps and self.search.is_sound(found)
        outcome = self._rejoin(scan, chunk.offset, chunk.records, sound)
        if not outcome.lost and not (
            sound and self._is_as_stated(found._replace(records=outcome.records or 0))
        ):
            outcome.fault = "the header was wrong"
        return outcome

    def _rejoin(
        self, scan: StreamScan, start: int, stated: int | None, sound: bool = False
    ) -> Outcome:
        stretches = scan.stretches
        rejoin.Rejoiner(scan.handle, stretches, stated).run()
        outcome = Outcome(start, scan.stop, int(stated is not None))
        outcome.kept = [(s.payload, s.starts) for s in stretches if s.count]
        outcome.unverified = [(s.payload, s.doubtful) for s in stretches if s.doubtful]
        count = sum(stretch.count for stretch in stretches)
        whole = not scan.gaps and bool(stretches) and stretches[0].starts[-1] == stretches[0].size
        if whole and (sound or count == stated):
            outcome.records = count
            return outcome
        most = (scan.stop - start) * MAX_RATIO if scan.ended_as_stated else 1 << 24
        outcome.records = stated if stated and count < stated <= most else None
        outcome.lost = [(gap.start, gap.stop) for gap in scan.gaps] or [(scan.stop, scan.stop)]
        ends_file = outcome.lost[-1][1] == self.size and not (stretches and stretches[-1].is_last)
        outcome.fault = "damaged Snappy blocks" if scan.gaps else "the chunk is incomplete"
        if ends_file and len(outcome.lost) == 1 and not scan.ended_as_stated:
            outcome.fault = "the file is cut short"
        if stretches:
            first, last = stretches[0], stretches[-1]
            outcome.sound_ends = (
                first.count * (not first.gap),
                last.count * last.is_last * bool(last.gap),
            )
        return outcome

    def _frames(self, chunk: Chunk) -> Outcome:
        """A `go` Snappy chunk, whose frames have checksums of their own."""
        stop = (
            chunk.stop
            if self._is_boundary(chunk.stop)
            else self._next_chunk(chunk.start, like=chunk.layout)
        )
        recast = search.frames_to_blocks(bytes(self.handle.read(chunk.start, stop - chunk.start)))
        source = MemorySource(recast)
        scan = StreamScan(source, source, 0)
        scan.run(len(recast) if stop == chunk.stop else None, lambda at: len(recast))
        outcome = self._rejoin(scan, chunk.offset, chunk.records)
        for pieces in (outcome.kept, outcome.unverified):
            for number, (payload, starts) in enumerate(pieces):
                pieces[number] = MemoryPayload(chunk.layout, payload.read(source, 0, END)), starts
        outcome.stop, outcome.lost = stop, [(chunk.start, stop)] * bool(outcome.lost)
        outcome.fault = "damaged Snappy frames" if outcome.lost else "the header was wrong"
        return outcome

    def _unvouched(self, chunk: Chunk) -> Outcome:
        """A chunk whose checksum fails, with nothing inside to vouch for a part of it."""
        confirmed = self._is_boundary(chunk.stop)
        if confirmed and chunk.layout.codec == "gzip" and (outcome := self._unpack(chunk)):
            outcome.fault = outcome.fault or "the header was wrong"
            return outcome
        stop = chunk.stop if confirmed else self._next_chunk(chunk.start, like=chunk.layout)
        cut = stop == self.size < chunk.stop
        outcome = Outcome(chunk.offset, stop, 1, chunk.records, lost=[(chunk.start, stop)])
        outcome.fault = "the file is cut short" if cut else "the chunk's checksum fails"
        if payload := self._open_payload(chunk._replace(size=stop - chunk.start)):
            outcome.unverified = self._loose_records(payload, chunk.records)
        return outcome

    def _loose_records(self, payload: Payload, most: int = END) -> list[Kept]:
        """The runs of records that parse."""
        size, runs, resume = payload.reach(self.handle, END), [], 0
        if most < END and not rejoin.judge(self.handle, payload, 0):
            # They may not be tensors. Then the lengths are all there is to go by.
            starts = array("q", [0])
            payload.follow(self.handle, starts, most)
            if (
                len(starts) > 2
                and next(rejoin.openings(self.handle, payload, 0, size), None) is None
            ):
                return [(payload, starts[:-1] if starts[-1] > size else starts)]
        while (at := next(rejoin.openings(self.handle, payload, resume, size), None)) is not None:
            starts = array("q", [at])
            payload.follow(self.handle, starts)
            sound = rejoin.count_sound(self.handle, payload, starts)
            runs += [(payload, starts[: sound + 1])] * bool(sound)
            resume = starts[sound or 1]
        return runs

    def _candidates(self, start: int) -> Iterator[int]:
        """Offsets that hold a header, or that would if its magic were not damaged."""
        for at in index.find_all(self.source, self.handle, (MAGIC, STREAM_MAGIC), start):
            if not self._has_magic(at):
                if at - HEADER_BYTES >= start and not self._has_magic(at - HEADER_BYTES):
                    yield at - HEADER_BYTES
            elif self.search.is_chunk(at) or self.search.peek(at + HEADER_BYTES, 7) == STREAM_MAGIC:
                yield at

    def _next_chunk(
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
            covered = self._covering_record(
                resume if longest > FULL_BLOCK else max(resume, at - longest), at
            )
            if covered and min(self._chain_end(at, covered), self.size) <= covered:
                resume = covered
            elif at - start <= HEADER_BYTES or longest <= size <= self.size - at:
                return at
            elif scan.is_inside_block(at, next(self._candidates(at + size), self.size)):
                resume = at + 1
            elif size <= 4 * self._decoy_bytes:
                # Where some records hold chunks, one more of their size is not above suspicion.
                resume = at + max(size, 1)
                continue
            elif end >= at + longest or (self._follows_on(end) and self._is_kin(at, end, like)):
                return at
            else:
                resume = max(end, at + 1)
            self._decoy_bytes = max(self._decoy_bytes, min(size, FULL_BLOCK))
        return self.size

    def _is_kin(self, at: int, end: int, like: Layout | None) -> bool:
        """Amid junk, a chunk of another layout than the damaged one is most likely its data."""
        found = self.search.header(at)
        return not like or self._is_boundary(end) or (found is not None and found.layout == like)

    def _next_after_blocks(self, start: int) -> int:
        """A chunk that is data in a stream is broken by the end of its block."""
        return self._next_chunk(start, FULL_BLOCK)

    def _chain_end(self, start: int, enough: int) -> int:
        """Where the chunks from `start` on end, or the first of them that reaches `enough`."""
        end = start
        while end < enough and (end == start or self._has_magic(end)):
            if not (chunk := self.search.header(end)):
                break
            end = chunk.stop
        return end

    def _covering_record(self, start: int, at: int) -> int | None:
        """The end of a record that starts in `start:at` and holds byte `at`."""
        file = self._whole_file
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

    def _ends_record(self, at: int) -> bool:
        return self._is_boundary(at) or bool(rejoin.judge(self.handle, self._whole_file, at))

    def _follows_on(self, end: int) -> bool:
        """Whether chunks that end here are followed by a chunk, or by nothing that is data."""
        if end >= self.size or any(c.layout == FLUID_SNAPPY for c in self._readings(end)):
            return True
        stated = self.search.header(end)
        if stated and stated.records and self._is_boundary(stated.stop):
            return True
        return not self._holds_data(end, next(self._candidates(end), self.size))

    def _holds_data(self, start: int, stop: int) -> bool:
        """Whether there is a tensor or a sound block."""
        scan = StreamScan(self.source, self.handle, start)
        found = next(rejoin.openings(self.handle, self._whole_file, start, stop), None)
        return found is not None or next(scan.sound_blocks(start, stop), None) is not None

    def _first_block(self, scan: StreamScan, start: int) -> int | None:
        """The first block of a stream whose header is lost, looking past chunks that it holds."""
        for _ in range(64):
            stop = next(self._candidates(start + 1), self.size)
            first, start = scan.resync(start, stop), self._chain_end(stop, stop + MAX_STORED)
            if first is not None or start >= stop + MAX_STORED or self._follows_on(start):
                return first
        return None

    def _skip(self, at: int) -> Outcome:
        """Bytes with no header: stray ones, or the remains of a chunk."""
        scan = StreamScan(self.source, self.handle, at)
        first = self._first_block(scan, at)
        # A record's length counts no block headers, so one in a stream seems to end amid data.
        covered = first and self._covering_record(at, first)
        if first is not None and not (covered and self._ends_record(covered)):
            scan.resume_at(first)
            scan.run(None, self._next_after_blocks)
            return self._rejoin(scan, at, None)
        stop = self._next_chunk(at + 1)
        for found in islice(rejoin.openings(self.handle, self._whole_file, at, stop), 1):
            # Garbage may be followed by a chunk whose magic is damaged as well.
            header = found - HEADER_BYTES
            if header > at and not self._has_magic(header):
                chunk = next(self._verified(self._readings(header)), None)
                stop = header if chunk and self._follows_on(chunk.stop) else stop
        head = bytes(self.search.peek(at, min(stop - at, 1 << 20)))
        outcome = Outcome(at, stop, 0, 0, fault="stray bytes")
        opens_chunk = stop == self.size and len(head) <= HEADER_BYTES and MAGIC.startswith(head[:4])
        compressed = search.holds_frames(head) or _GZIP_MAGIC in head[: HEADER_BYTES + 3]
        if opens_chunk or compressed or head.startswith(MAGIC[:3]) or self._holds_data(at, stop):
            outcome.records, outcome.lost = None, [(at, stop)]
            outcome.fault = "the file is cut short" if opens_chunk else "data with no usable header"
            outcome.unverified = self._loose_records(PlainPayload(_PLAIN, at, stop))
        return outcome

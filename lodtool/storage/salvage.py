"""Works out, from any offset of a damaged file, what lies there and how much of it can be saved.

A header is only a claim. Each reading of it is tried against the checksums.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from lodtool.errors import DataError
from lodtool.storage import index, rejoin
from lodtool.storage.landmarks import GZIP_MAGIC, PLAIN, Landmarks
from lodtool.storage.payload import END, MemoryPayload, Payload, PlainPayload
from lodtool.storage.sources import Handle, MemorySource, Source
from lodtool.storage.streams import StreamScan
from lodtool.wire import chunks, search
from lodtool.wire.blocks import MAX_RATIO, STREAM_MAGIC
from lodtool.wire.chunks import FLUID_SNAPPY, HEADER_BYTES, MAGIC, PEEK_BYTES, Chunk, Layout
from lodtool.wire.window import Window, thread_window

Kept = tuple[Payload, "array[int]"]
_OPAQUE = Layout("go", "gzip"), Layout("elasticdl", "gzip"), Layout("elasticdl", "snappy")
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
        self.search = Landmarks(source, handle)

    def step(self, at: int) -> Outcome:
        """Account for some bytes from `at` on."""
        self.search.forget_decoys()
        return self._intact(at) or self._damaged(at) or self._skip(at)

    def _intact(self, at: int) -> Outcome | None:
        chunk = self.search.header(at)
        if (
            not chunk
            or chunk.stop > self.size
            or chunk.size > _SMALL_CHUNK
            or not self.search.has_magic(at)
        ):
            return None
        try:
            payload = self.handle.read(chunk.start, chunk.size)
            chunks.read_records(chunk, payload, thread_window("inflated"), set())
        except DataError:
            return None
        return Outcome(at, chunk.stop, 1, chunk.records, chunk.layout if chunk.records else None)

    def _damaged(self, at: int) -> Outcome | None:
        """A chunk with something wrong, or one too large to check in memory."""
        readings = self.search.readings(at)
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
        has_magic = self.search.has_magic(at)
        if not (
            stated.records and stated.size and (has_magic or self.search.is_boundary(stated.stop))
        ):
            return None
        if readings and readings[0].layout == ("go", "snappy"):
            return self._frames(readings[0])
        return self._unvouched(stated)

    def _verified(self, readings: list[Chunk]) -> Iterator[Chunk]:
        """The readings whose checksum matches, at the stated size or else at another."""
        for chunk in readings:
            if chunk.size and chunk.stop <= self.size and self.search.is_sound(chunk):
                yield chunk
        for chunk in readings if readings and self.search.has_magic(readings[0].offset) else ():
            if chunk.layout.codec == "none":
                starts, payload = array("q", [0]), PlainPayload(PLAIN, chunk.start, self.size)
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
        return self.search.has_magic(chunk.offset) and self.search.header(chunk.offset) == chunk

    def _stream(self, chunk: Chunk) -> Outcome:
        trusted = chunk.size > len(STREAM_MAGIC) and self.search.is_boundary(chunk.stop)
        scan = StreamScan(self.source, self.handle, chunk.start + len(STREAM_MAGIC))
        scan.run(chunk.stop if trusted else None, self.search.next_after_blocks)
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
            if self.search.is_boundary(chunk.stop)
            else self.search.next_chunk(chunk.start, like=chunk.layout)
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
        confirmed = self.search.is_boundary(chunk.stop)
        if confirmed and chunk.layout.codec == "gzip" and (outcome := self._unpack(chunk)):
            outcome.fault = outcome.fault or "the header was wrong"
            return outcome
        stop = chunk.stop if confirmed else self.search.next_chunk(chunk.start, like=chunk.layout)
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

    def _skip(self, at: int) -> Outcome:
        """Bytes with no header: stray ones, or the remains of a chunk."""
        scan = StreamScan(self.source, self.handle, at)
        first = self.search.first_block(scan, at)
        # A record's length counts no block headers, so one in a stream seems to end amid data.
        covered = first and self.search.covering_record(at, first)
        if first is not None and not (covered and self.search.ends_record(covered)):
            scan.resume_at(first)
            scan.run(None, self.search.next_after_blocks)
            return self._rejoin(scan, at, None)
        stop = self.search.next_chunk(at + 1)
        for found in islice(rejoin.openings(self.handle, self.search.whole_file, at, stop), 1):
            # Garbage may be followed by a chunk whose magic is damaged as well.
            header = found - HEADER_BYTES
            if header > at and not self.search.has_magic(header):
                chunk = next(self._verified(self.search.readings(header)), None)
                stop = header if chunk and self.search.follows_on(chunk.stop) else stop
        head = bytes(self.search.peek(at, min(stop - at, 1 << 20)))
        outcome = Outcome(at, stop, 0, 0, fault="stray bytes")
        opens_chunk = stop == self.size and len(head) <= HEADER_BYTES and MAGIC.startswith(head[:4])
        if opens_chunk or self._may_be_remains(at, stop, head):
            outcome.records, outcome.lost = None, [(at, stop)]
            outcome.fault = "the file is cut short" if opens_chunk else "data with no usable header"
            outcome.unverified = self._loose_records(PlainPayload(PLAIN, at, stop))
        return outcome

    def _may_be_remains(self, start: int, stop: int, head: bytes) -> bool:
        """Whether these bytes, which open with `head`, may be what is left of a chunk."""
        # Zeros alone are padding, but not after the first bytes of a magic.
        filled = head.rstrip(b"\0")
        if head.startswith(MAGIC[:3]) or (filled and MAGIC.startswith(filled)):
            return True
        if search.holds_frames(head) or GZIP_MAGIC in head[: HEADER_BYTES + 3]:
            return True
        # Nothing tells the middle of these streams from noise, so among them noise is suspect.
        nearby = (self.search.header(at) for at in (0, stop) if self.search.has_magic(at))
        opaque = any(chunk and chunk.layout in _OPAQUE for chunk in nearby)
        if (
            opaque
            and stop - start > HEADER_BYTES
            and (filled or any(self.search.peek(stop - 8, 8)))
        ):
            return True
        return self.search.holds_data(start, stop)

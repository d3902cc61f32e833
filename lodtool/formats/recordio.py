"""Reads RecordIO: plans its spans, joins the parts of large chunks, and finds single records."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from lodtool.errors import Finding
from lodtool.formats.batch import Batch, RecordBatch
from lodtool.formats.reader import (
    EVERYTHING,
    LARGE_SPAN,
    Done,
    Failed,
    Reader,
    Ready,
    Span,
    overlap,
)
from lodtool.storage import index, spans, stored
from lodtool.storage.parts import Part, Seam, Seams, divide
from lodtool.storage.seek import Seeker
from lodtool.storage.sources import Source
from lodtool.storage.spans import Grain, Grouped, Place, Run
from lodtool.storage.stored import Slice, SliceSum, SliceSums, Stored, StoredRun
from lodtool.wire.chunks import FLUID_SNAPPY, Chunk, Layout

# Stored bytes.
_SMALL_RECORD = 2048
_lock = threading.Lock()


class RecordIOReader(Reader):
    format = "recordio"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.stated_records = 0
        """What the headers have stated so far in the latest walk, those of bad chunks too."""
        self._seams: Seams | None = None
        self._sums = SliceSums()
        self._chunks: list[Chunk] | None = None
        self._seekers: dict[int, Seeker] = {}
        self._latest: Seeker | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seekers": {}, "_latest": None}

    def layout(self) -> Layout | None:
        """How the first chunk is stored."""
        return self._first_chunk.layout if self._first_chunk else None

    @cached_property
    def _first_chunk(self) -> Chunk | None:
        with self.source.open() as handle:
            return index.ChunkSearch(self.source, handle).header(0)

    def holds_the_gil(self, parses: bool) -> bool:
        chunk = self._first_chunk if parses else None
        return chunk is not None and chunk.size < chunk.records * _SMALL_RECORD

    def count(self, release: bool = False) -> int:
        if self._chunks is not None:
            return sum(chunk.records for chunk in self._chunks)
        total = 0
        for chunk in index.sound_chunks(self.source):
            total += chunk.records
            if release:
                self.source.release(chunk.offset)
        return total

    def walk(self) -> Iterator[Chunk | Finding]:
        """`index.walk`, with a warning for each way in which Fluid would misread the file."""
        self.stated_records = 0
        first, snappy, warned = None, False, set[str]()
        for item in index.walk(self.source):
            self.stated_records += getattr(item, "records", 0)
            if isinstance(item, Chunk) and (item.layout is not first or snappy or not item.records):
                first = first or item.layout
                snappy |= item.layout is not first and FLUID_SNAPPY in (first, item.layout)
                quirk = _misreading(item, first, snappy)
                if quirk and quirk not in warned:
                    warned.add(quirk)
                    yield spans.misread(quirk, index.locate(self.source, item))
            yield item

    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        grain = Grain.of(size)
        if wanted == EVERYTHING:
            yield from self._whole_chunks(self.walk(), grain)
            return
        whole: list[Chunk] = []
        for chunk in index.sound_chunks(self.source):
            own = overlap(wanted, chunk.first_record, chunk.records)
            entire, last = len(own) == chunk.records, chunk.first_record + chunk.records
            if own and entire:
                whole.append(chunk)
            if whole and (not entire or last >= wanted.stop or chunk.stop - whole[0].offset > size):
                yield from self._whole_chunks(whole, grain)
                whole = []
            if own and not entire:
                for batch in self._seek(Seeker(self.source, chunk), own):
                    yield Ready([batch], len(batch.data.data))
            if last >= wanted.stop:
                return
        yield from self._whole_chunks(whole, grain)

    def skim(self) -> Iterator[Span]:
        # Each part of a chunk has to find its first record, so long ones waste less.
        grain = Grain(LARGE_SPAN, 8 * LARGE_SPAN, spans.cached_batches)
        return self._whole_chunks(self.walk(), grain)

    def _whole_chunks(self, items: Iterable[Chunk | Finding], grain: Grain) -> Iterator[Span]:
        for item in spans.group(self.source, items, grain):
            yield from self._decoding(item, grain)

    def _decoding(self, item: Grouped, grain: Grain, tentative: bool = False) -> Iterator[Span]:
        pieces = divide(self.source, item, grain, tentative) if isinstance(item, Chunk) else [item]
        for piece in pieces:
            seams = self._seams
            if (
                isinstance(piece, Part)
                and seams
                and seams.chunk is item
                and not seams.owns_records(piece)
            ):
                piece.signature = b""  # It is known by now that there is nothing to guess.
            yield Ready([piece]) if isinstance(piece, Finding) else piece

    def copy_spans(
        self,
        size: int,
        layout: Layout | None,
        dice: Callable[[Iterator[Grouped]], Iterable[Grouped | list[Span]]] = iter,
        wanted: range = EVERYTHING,
        tentative: bool = False,
    ) -> Iterator[Span]:
        """Plan a copy into `layout`, or with None a check of the chunks' checksums alone.

        Chunks in another layout are decoded for the job. `dice` may replace a large chunk with the
        spans of small ones, so that the caller can hold the one that it has to cut. Spans that come
        before the `wanted` records are not read, and come out as their record count alone.
        A `tentative` copy is one that a fault takes back.
        """
        keep, grain = layout is not None, Grain.of(size)
        for item in dice(spans.group(self.source, self.walk(), grain)):
            if isinstance(item, list):
                yield from item
                continue
            if isinstance(item, Finding):
                yield Ready([item])
                continue
            chunk = item.first if isinstance(item, Run) else item
            if chunk.first_record >= wanted.stop:
                return
            if item.records and chunk.first_record + item.records <= wanted.start:
                yield Ready([Stored(b"", item.records)])
            elif layout not in (None, chunk.layout):
                yield from self._decoding(item, grain, tentative)
            elif isinstance(item, Run):
                yield StoredRun(item, keep)
            else:
                yield from stored.slices(self.source, chunk, size, keep)

    def settle(
        self, span: Span, events: list[object], run: Callable[[Span], list[object]]
    ) -> list[object]:
        if isinstance(span, Slice):
            found = events[0]
            assert isinstance(found, SliceSum)
            fault = self._sums.add(span, found)
            return [fault] if fault else events[1:]
        if not isinstance(span, Part):
            return events
        if span.start == span.chunk.start:
            self._seams = Seams(span.chunk)
        seams, seam = self._seams, events.pop()
        assert seams and isinstance(seam, Seam)
        if not seams.owns_records(span):
            events = []
        elif not seams.accepts(span, seam):
            *events, seam = run(replace(span, entry=seams.expected))
            assert isinstance(seam, Seam)
        first = span.chunk.first_record + seams.records
        for event in events:
            if isinstance(event, Done | Failed):
                event.place = replace(event.place, record=first + event.place.record)
                seams.records += event.place.count
        fault = seams.close(span, seam)
        return [*events, fault] if fault else events

    def release(self, span: Span) -> None:
        if isinstance(span, StoredRun):
            span = span.run
        if isinstance(span, Run):
            self.source.release(span.first.offset)
        elif isinstance(span, Part | Slice):
            self.source.release(span.chunk.offset)

    def chunks(self) -> list[Chunk]:
        """The chunks that hold records."""
        if self._chunks is None:
            self._chunks = [chunk for chunk in index.sound_chunks(self.source) if chunk.records]
        return self._chunks

    def record(self, number: int) -> Batch:
        with _lock:
            chunks = self.chunks()
            chunk = chunks[bisect_right(chunks, number, key=lambda c: c.first_record) - 1]
            seeker = self._seekers.get(chunk.number) or Seeker(self.source, chunk)
            if self._latest and self._latest is not seeker:
                self._latest.forget_payload()
            self._latest = self._seekers[chunk.number] = seeker
            inside = number - chunk.first_record
            (batch,) = self._seek(seeker, range(inside, inside + 1))
        return batch

    def head(self) -> Batch | None:
        chunk = next((chunk for chunk in index.sound_chunks(self.source) if chunk.records), None)
        return next(self.sample(chunk, 1)) if chunk else None

    def sample(self, chunk: Chunk, records: int) -> Iterator[Batch]:
        """Up to that many of a chunk's first records."""
        return self._seek(Seeker(self.source, chunk), range(min(records, chunk.records)))

    def _seek(self, seeker: Seeker, own: range) -> Iterator[RecordBatch]:
        number = seeker.chunk.first_record + own.start
        for records in seeker.records(own.start, own.stop):
            yield RecordBatch(Place.of(self.source, seeker.chunk, number, len(records)), records)
            number += len(records)


def _misreading(chunk: Chunk, first: Layout, after_snappy: bool) -> str | None:
    if first.dialect != "fluid":
        return None
    if chunk.layout.dialect != "fluid":
        return f"a chunk in the {chunk.layout.dialect} dialect follows Fluid's"
    if not chunk.records:
        return "a chunk has no records"
    if after_snappy and chunk.layout.codec == "none":
        return "an uncompressed chunk follows a Snappy one"
    return None

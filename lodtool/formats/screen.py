"""Puts a GPU between a plan and the engine.

The device decides only whether a stretch of RecordIO is clean. If it is, its spans are replaced by
ones that hand on what the device made of it. If it is flagged, its spans stay in the plan, and the
CPU reads them as it always does. So every finding and every error is the CPU's own.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from lodtool.device import chunks, tensors, values
from lodtool.device.chunks import Unpacked
from lodtool.device.gpu import DeviceArray, Gpu, OutOfDeviceMemory
from lodtool.device.tensors import Field
from lodtool.device.transfer import device_dtype
from lodtool.errors import DataError
from lodtool.formats.batch import Batch, BlockBatch, RecordBatch, numbered
from lodtool.formats.hauls import Unit, hauls
from lodtool.formats.inputs import Inputs, Plan
from lodtool.formats.reader import Span
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import DType
from lodtool.model.ranges import to_offsets
from lodtool.model.rules import Level
from lodtool.model.schema import Schema
from lodtool.storage import spans
from lodtool.storage.parts import Part
from lodtool.storage.spans import Place, Run
from lodtool.wire.chunks import Chunk
from lodtool.wire.records import U32, Records
from lodtool.wire.tensors import parse_record

# Each schema costs a pass over the haul. What has none of the first few is left to the CPU.
MOST_SCHEMAS = 8


@dataclass
class _Clean(Run):
    """Stands for stored bytes that are done with. As a `Run`, it lets a pipe's spool go."""

    covers: int
    batches: list[Callable[[], Batch]]

    @classmethod
    def of(cls, unit: Unit, covers: int, batches: Iterable[Callable[[], Batch]] = ()) -> Span:
        return cls(unit.reader.source, unit.chunks[0], 0, 0, covers, list(batches))

    @property
    def size(self) -> int:
        return self.covers

    def read(self) -> Iterator[Batch]:  # type: ignore[override]
        return (make() for make in self.batches)


class _Framed(NamedTuple):
    """A unit, and which of the unpacked records and blocks are its own."""

    unit: Unit
    records: slice
    blocks: slice

    @property
    def total(self) -> int:
        return int(self.records.stop - self.records.start)


def _flagged(counts: Iterable[int], mask: Array) -> Array:
    """For stretches of `mask` with these lengths, none of them 0, whether any item is true."""
    found: Array = np.logical_or.reduceat(mask, to_offsets(np.fromiter(counts, np.int64))[:-1])
    return found


def _chunks(units: list[Unit]) -> tuple[list[Chunk], Ints]:
    starts = [chunk.start + unit.shift for unit in units for chunk in unit.chunks]
    return [chunk for unit in units for chunk in unit.chunks], np.array(starts, np.int64)


@dataclass
class Screen(ABC):
    gpu: Gpu
    haul_bytes = 256 << 20

    def plan(self, inputs: Inputs, plan: Plan) -> Plan:
        """The same plan, less the work that the device does as this is iterated."""
        inputs.workers.may_fork = False  # CUDA does not survive it.
        return self._screened(inputs, plan)

    def _screened(self, inputs: Inputs, plan: Plan) -> Plan:
        sizes = Counter[str]()
        for haul in hauls(self.gpu, plan, self.haul_bytes, inputs.workers.jobs):
            taken = [unit for unit in haul.units if unit.pieces]
            no_room = set(taken if haul.stored is None else self._fit(haul.stored, taken))
            haul.stored = None
            for unit in haul.units:
                if unit.outcome is not None:
                    reason = ""
                elif not unit.pieces:
                    reason = "in another format or codec, or in part of a chunk"
                else:
                    reason = "too large for its memory" if unit in no_room else "faulty or unusual"
                sizes[reason] += unit.size
                own = unit.spans if unit.outcome is None else unit.outcome
                yield from ((unit.reader, span) for span in own)
        left = [f"{size:,} {reason}" for reason, size in sizes.items() if reason and size]
        if left:
            share = f"of {sizes.total():,} bytes, {self.gpu.name} left these to the CPU to read"
            inputs.notify(f"{share}: {'; '.join(left)}")

    def _fit(self, stored: DeviceArray, units: list[Unit]) -> list[Unit]:
        """Decide on the units, fewer at a time if need be. Returns those that do not fit alone."""
        with suppress(OutOfDeviceMemory), self.gpu.active():
            self._decide(stored, units)
            self.gpu.finish()
            return []
        for unit in units:
            unit.outcome = None
        if not (half := len(units) // 2):
            return units
        return self._fit(stored, units[:half]) + self._fit(stored, units[half:])

    @abstractmethod
    def _decide(self, stored: DeviceArray, units: list[Unit]) -> None:
        """Set the `outcome` of each unit that is clean."""

    def _unpack(self, stored: DeviceArray, units: list[Unit]) -> tuple[Unpacked, list[_Framed]]:
        """Unpack all the units, and list those that are clean as containers."""
        found = chunks.unpack(self.gpu, stored, *_chunks(units))
        edges = to_offsets(np.array([len(unit.chunks) for unit in units]))
        records, blocks = found.first_records[edges].tolist(), found.first_blocks[edges].tolist()
        return found, [
            _Framed(units[at], slice(*records[at : at + 2]), slice(*blocks[at : at + 2]))
            for at in np.flatnonzero(~_flagged(np.diff(edges), found.flagged)).tolist()
        ]

    def _by_schema(
        self, found: Unpacked, pending: list[_Framed]
    ) -> Iterator[tuple[list[_Framed], Schema, list[Field]]]:
        """Sort the units whose records have one schema each, and find their fields."""
        for _ in range(MOST_SCHEMAS):
            if not pending:
                return
            first = pending[0].records.start
            record = found.data[int(found.starts[first]) + U32.size : int(found.stops[first])].get()
            try:
                schema = tuple(field.type for field in parse_record(record.data, 0, len(record)))
            except DataError:
                pending = pending[1:]
                continue
            unfit = tensors.misfits(self.gpu, found.data, found.starts, found.stops, schema).get()
            alike = [one for one in pending if not unfit[one.records].any()]
            pending = [one for one in pending[1:] if unfit[one.records].all()]
            if alike:
                starts, stops = found.starts, found.stops
                if sum(one.total for one in alike) < len(unfit):
                    own = [np.arange(one.records.start, one.records.stop) for one in alike]
                    index = self.gpu.upload(np.concatenate(own))
                    starts, stops = starts[index], stops[index]
                yield (
                    alike,
                    schema,
                    tensors.find_fields(self.gpu, found.data, starts, stops, schema),
                )


@dataclass
class Checker(Screen):
    """For `validate`. Clean records come out as a batch that shows only their schema."""

    quick: bool = False
    container: bool = False
    absolute: bool = False
    finite: bool = False

    def _decide(self, stored: DeviceArray, units: list[Unit]) -> None:
        if self.quick:
            listed, starts = _chunks(units)
            flagged = chunks.verify(self.gpu, stored, listed, starts)
            flagged |= [not chunk.records for chunk in listed]
            flags = _flagged((len(unit.chunks) for unit in units), flagged)
            self._vouch([unit for unit, flag in zip(units, flags, strict=True) if not flag])
            return
        found, framed = self._unpack(stored, units)
        if self.container:
            self._vouch([one.unit for one in framed])
            return
        for alike, schema, fields in self._by_schema(found, framed):
            counts = [one.total for one in alike]
            faulty = self.gpu.xp.zeros(sum(counts), bool)
            for one in fields:
                if one.level_ranges:
                    faulty |= one.lod_faults(self.absolute) != 0
                if self.finite and one.dtype.kind in ("float", "complex"):
                    faulty |= one.non_finite()
            flags = _flagged(counts, faulty.get())
            clean = [one.unit for one, flag in zip(alike, flags, strict=True) if not flag]
            self._vouch(clean, schema)

    def _vouch(self, units: list[Unit], schema: Schema | None = None) -> None:
        """Give each row of neighbours one span, so that the engine has little to do."""
        rows: list[list[Unit]] = []
        for unit in units:
            unit.outcome = []
            if not rows or not _follows(rows[-1][-1], unit):
                rows.append([])
            rows[-1].append(unit)
        for row in rows:
            first, last = row[0].chunks[0], row[-1].chunks[-1]
            count = last.first_record + last.records - first.first_record
            place = Place.of(row[0].reader.source, first, first.first_record, count)
            batches = [] if schema is None else [partial(_outline, place, schema)]
            row[0].outcome = [_Clean.of(row[0], sum(unit.size for unit in row), batches)]


def _follows(before: Unit, unit: Unit) -> bool:
    last, first = before.chunks[-1], unit.chunks[0]
    return before.reader is unit.reader and (last.stop, last.layout) == (first.offset, first.layout)


def _outline(place: Place, schema: Schema) -> Batch:
    """A batch with that many records and that schema, whose columns hold nothing to check."""
    nothing, zero = np.empty(0, np.int64), np.zeros(1, np.int64)
    columns = (
        Column(
            kind.dtype,
            nothing.reshape(0, kind.rank),
            [Level(nothing, zero)] * kind.levels,
            np.empty(0, kind.dtype.numpy),
        )
        for kind in schema
    )
    return BlockBatch(place, [Block(numbered(columns), np.broadcast_to(zero, place.count))])


class CastBatch(BlockBatch):
    """Columns to which the device has already applied `--cast`."""

    is_cast = True


@dataclass
class Decoder(Screen):
    """For reading. Clean records come out in the very batches that the CPU would make of them.

    Sinks start a chunk or a page with each batch, so the same bytes need the same cuts.
    """

    form: Literal["records", "columns", "device columns"]
    casts: dict[DType, DType] = field(default_factory=dict)
    # LoDs and dims come to the host a haul at a time.
    haul_bytes = 128 << 20

    def _decide(self, stored: DeviceArray, units: list[Unit]) -> None:
        found, framed = self._unpack(stored, units)
        cutter = _Cutter(found)
        if self.form == "records":
            for own in framed:
                cutter.deliver(own, own.records.start, partial(self._records, found.data, cutter))
            return
        # If the job has to apply one cast it applies all, lest a field be cast twice.
        casts = self.casts if all(values.can_cast(*pair) for pair in self.casts.items()) else {}
        for alike, _, fields in self._by_schema(found, framed):
            counts = [one.total for one in alike]
            lost, columns = self.gpu.xp.zeros(sum(counts), bool), []
            for one in fields:
                elements, dtype = one.elements(), casts.get(one.dtype, one.dtype)
                if one.dtype in casts:
                    elements, unfit = values.cast(self.gpu, elements, one.dtype, dtype)
                    lost |= one.records_with(unfit)
                columns.append(one.to_column(dtype, elements))
            make = partial(self._columns, CastBatch if casts else BlockBatch, columns)
            firsts, flags = to_offsets(np.array(counts)).tolist(), _flagged(counts, lost.get())
            for at in np.flatnonzero(~flags).tolist():
                cutter.deliver(alike[at], firsts[at], make)

    def _records(self, data: DeviceArray, cutter: "_Cutter", place: Place, first: int) -> Batch:
        base, stops = int(cutter.starts[first]), cutter.stops[first : first + place.count]
        payload = self._download(data[base : int(stops[-1])], np.dtype(np.uint8))
        return RecordBatch(place, Records(payload.data, [0, *(stops - base).tolist()]))

    def _columns(
        self, kind: type[BlockBatch], columns: list[Column], place: Place, first: int
    ) -> Batch:
        own = [column.slice(first, first + place.count) for column in columns]
        for column in own:
            if self.form == "columns":
                column.source = partial(self._download, column.values, column.dtype.numpy)
            else:
                column.source = partial(_retype, column.values, column.dtype)
        return kind(place, [Block(numbered(own), np.arange(place.count))])

    def _download(self, elements: DeviceArray, dtype: np.dtype[np.generic]) -> Array:
        with self.gpu.active():
            return np.asarray(elements.get().view(dtype))


def _retype(elements: DeviceArray, dtype: DType) -> Array:
    typed: Array = elements.view(device_dtype(dtype.numpy))
    return typed


class _Cutter:
    """Works out where `Run.read` and `Part.read` would end their batches."""

    def __init__(self, found: Unpacked) -> None:
        self.starts: Ints = found.starts.get()
        self.stops: Ints = found.stops.get()
        self._block_starts: Ints = found.block_starts.get()
        self._block_stops: Ints = found.block_stops.get()

    def deliver(self, framed: _Framed, first: int, make: Callable[[Place, int], Batch]) -> None:
        """`make` gets each batch's place and first record, counting the unit's own as `first`."""
        unit = framed.unit
        first -= unit.chunks[0].first_record
        unit.outcome = []
        for piece in unit.pieces:
            places = (
                self._of_part(framed, piece) if isinstance(piece, Part) else self._of_run(framed)
            )
            batches = (partial(make, place, first + place.record) for place in places)
            unit.outcome.append(_Clean.of(unit, piece.size, batches))

    def _of_run(self, framed: _Framed) -> Iterator[Place]:
        unit, place = framed.unit, None
        base = at = framed.records.start
        for chunk in unit.chunks:
            if place is None:
                place, base = Place.of(unit.reader.source, chunk, chunk.first_record), at
            else:
                place.chunk_firsts.append(place.count)
                place.chunk_offsets.append(chunk.offset)
            place.count, at = place.count + chunk.records, at + chunk.records
            full = self.stops[at - 1] - self.starts[base] >= spans.WINDOW_BYTES
            if full or chunk is unit.chunks[-1]:
                yield place
                place = None

    def _of_part(self, framed: _Framed, part: Part) -> Iterator[Place]:
        starts, stops = self.starts[framed.records], self.stops[framed.records]
        blocks, ends = self._block_starts[framed.blocks], self._block_stops[framed.blocks]

        def reach(offset: int) -> int:
            """The end of the blocks that start before this offset in the file."""
            before = bisect_left(blocks, offset + framed.unit.shift)
            return int(ends[before - 1]) if before else 0

        end = reach(part.stop)
        at, last = bisect_left(starts, reach(part.start)), bisect_left(starts, end)
        while at < last:
            enough = min(max(starts[at] + spans.WINDOW_BYTES, stops[at]), end)
            filled = ends[bisect_left(ends, enough)]
            count = (last if filled == end else bisect_right(stops, filled)) - at
            yield Place.of(part.source, part.chunk, part.chunk.first_record + at, count)
            at += count

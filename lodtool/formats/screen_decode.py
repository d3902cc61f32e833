"""The GPU's part in `convert` and `lodtool.open`."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from lodtool.device import values
from lodtool.device.chunks import Unpacked
from lodtool.device.gpu import DeviceArray
from lodtool.device.transfer import device_dtype
from lodtool.formats.batch import Batch, BlockBatch, RecordBatch, numbered
from lodtool.formats.hauls import Unit
from lodtool.formats.screen import Clean, Framed, Screen, any_flagged
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import DType
from lodtool.model.ranges import to_offsets
from lodtool.storage import spans
from lodtool.storage.parts import Part
from lodtool.storage.spans import Place
from lodtool.wire.records import Records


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
            firsts, flags = to_offsets(np.array(counts)).tolist(), any_flagged(counts, lost.get())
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

    def deliver(self, framed: Framed, first: int, make: Callable[[Place, int], Batch]) -> None:
        """`make` gets each batch's place and first record, counting the unit's own as `first`."""
        unit = framed.unit
        first -= unit.chunks[0].first_record
        unit.outcome = []
        for piece in unit.pieces:
            places = (
                self._of_part(framed, piece) if isinstance(piece, Part) else self._of_run(framed)
            )
            batches = (partial(make, place, first + place.record) for place in places)
            unit.outcome.append(Clean.of(unit, piece.size, batches))

    def _of_run(self, framed: Framed) -> Iterator[Place]:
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

    def _of_part(self, framed: Framed, part: Part) -> Iterator[Place]:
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

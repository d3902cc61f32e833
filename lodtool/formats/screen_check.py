"""The GPU's part in `validate`."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from lodtool.device import chunks
from lodtool.device.gpu import DeviceArray
from lodtool.formats.batch import Batch, BlockBatch, numbered
from lodtool.formats.hauls import Unit
from lodtool.formats.screen import Clean, Screen, any_flagged, list_chunks
from lodtool.model.column import Block, Column
from lodtool.model.rules import Level
from lodtool.model.schema import Schema
from lodtool.storage.spans import Place


@dataclass
class Checker(Screen):
    """For `validate`. Clean records come out as a batch that shows only their schema."""

    quick: bool = False
    container: bool = False
    absolute: bool = False
    finite: bool = False

    def _decide(self, stored: DeviceArray, units: list[Unit]) -> None:
        if self.quick:
            listed, starts = list_chunks(units)
            flagged = chunks.verify(self.gpu, stored, listed, starts)
            flagged |= [not chunk.records for chunk in listed]
            flags = any_flagged((len(unit.chunks) for unit in units), flagged)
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
            flags = any_flagged(counts, faulty.get())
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
            row[0].outcome = [Clean.of(row[0], sum(unit.size for unit in row), batches)]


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

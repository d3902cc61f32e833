"""Puts a GPU between a plan and the engine.

The device decides only whether a stretch of RecordIO is clean. If it is, its spans are replaced by
ones that hand on what the device made of it. If it is flagged, its spans stay in the plan, and the
CPU reads them as it always does. So every finding and every error is the CPU's own.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lodtool.device import chunks, tensors
from lodtool.device.chunks import Unpacked
from lodtool.device.gpu import DeviceArray, Gpu, OutOfDeviceMemory
from lodtool.device.tensors import Field
from lodtool.errors import DataError
from lodtool.formats.batch import Batch
from lodtool.formats.hauls import Unit, hauls
from lodtool.formats.inputs import Inputs, Plan
from lodtool.formats.reader import Span
from lodtool.model.arrays import Array, Ints
from lodtool.model.ranges import to_offsets
from lodtool.model.schema import Schema
from lodtool.storage.spans import Run
from lodtool.wire.chunks import Chunk
from lodtool.wire.records import U32
from lodtool.wire.tensors import parse_record

# Each schema costs a pass over the haul. What has none of the first few is left to the CPU.
MOST_SCHEMAS = 8


@dataclass
class Clean(Run):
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


class Framed(NamedTuple):
    """A unit, and which of the unpacked records and blocks are its own."""

    unit: Unit
    records: slice
    blocks: slice

    @property
    def total(self) -> int:
        return int(self.records.stop - self.records.start)


def any_flagged(counts: Iterable[int], mask: Array) -> Array:
    """For stretches of `mask` with these lengths, none of them 0, whether any item is true."""
    found: Array = np.logical_or.reduceat(mask, to_offsets(np.fromiter(counts, np.int64))[:-1])
    return found


def list_chunks(units: list[Unit]) -> tuple[list[Chunk], Ints]:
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

    def _unpack(self, stored: DeviceArray, units: list[Unit]) -> tuple[Unpacked, list[Framed]]:
        """Unpack all the units, and list those that are clean as containers."""
        found = chunks.unpack(self.gpu, stored, *list_chunks(units))
        edges = to_offsets(np.array([len(unit.chunks) for unit in units]))
        records, blocks = found.first_records[edges].tolist(), found.first_blocks[edges].tolist()
        return found, [
            Framed(units[at], slice(*records[at : at + 2]), slice(*blocks[at : at + 2]))
            for at in np.flatnonzero(~any_flagged(np.diff(edges), found.flagged)).tolist()
        ]

    def _by_schema(
        self, found: Unpacked, pending: list[Framed]
    ) -> Iterator[tuple[list[Framed], Schema, list[Field]]]:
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

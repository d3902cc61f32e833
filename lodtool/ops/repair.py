"""Saves every record that a checksum vouches for, and says exactly what was lost."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Unpack

import numpy as np

from lodtool.errors import DataError, Location, UsageError
from lodtool.formats.batch import Batch, RecordBatch
from lodtool.formats.inputs import Inputs, Path, Settings
from lodtool.formats.reader import LARGE_SPAN, Done
from lodtool.formats.recordio import RecordIOReader
from lodtool.formats.recordio_out import open_recordio, to_chunks
from lodtool.storage import index, paths, spans
from lodtool.storage.outputs import Output
from lodtool.storage.payload import batches
from lodtool.storage.salvage import Kept, Outcome, Salvager
from lodtool.storage.sources import Handle, Source
from lodtool.storage.spans import Grain, Run
from lodtool.storage.stored import Stored
from lodtool.wire import chunks, foreign
from lodtool.wire.chunks import Chunk, Layout
from lodtool.wire.records import Records


@dataclass
class Damage:
    """One damaged place. What cannot be known is None."""

    reason: str
    chunk: int | None
    byte_ranges: list[tuple[int, int]]
    lost_records: int | None
    """0 where all was recovered, or where the bytes held nothing."""
    record_range: tuple[int, int] | None = None
    """The lost records all lie in this range of the input's numbers."""


@dataclass
class Repaired:
    path: str
    records: int = 0
    """How many were saved. With none, there is no output."""
    dropped_invalid: int = 0
    unverified: int = 0
    """How many parse but have no checksum to vouch for them. They count as lost."""
    damage: list[Damage] = field(default_factory=list)

    @property
    def lost_records(self) -> int | None:
        counts = [place.lost_records for place in self.damage]
        return None if None in counts else sum(filter(None, counts))

    @property
    def saved(self) -> str:
        """`all`, `some` or `nothing`."""
        if not self.records:
            return "nothing"
        return "all" if self.lost_records == self.dropped_invalid == 0 else "some"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"saved": self.saved, "lost_records": self.lost_records}


def _survey(source: Source, region: tuple[int, int]) -> list[Outcome]:
    """What a worker makes of some chunks, on the assumption that they start where they seem to."""
    (at, stop), outcomes = region, list[Outcome]()
    with source.open() as handle:
        salvager = Salvager(source, handle)
        while at < stop:
            outcome = salvager.step(at)
            at = outcome.stop
            if outcomes and outcome.copy and outcomes[-1].copy == outcome.copy:
                last = outcomes[-1]
                last.stop, last.chunks = at, last.chunks + 1
                last.records = (last.records or 0) + (outcome.records or 0)
            else:
                outcomes.append(outcome)
    return outcomes


def _outcomes(inputs: Inputs, source: Source, handle: Handle) -> Iterator[Outcome]:
    """Account for every byte, in order. A worker's outcome counts only if the last led to it."""
    regions = (
        (item.first.offset, item.stop) if isinstance(item, Run) else (item.offset, item.stop)
        for item in spans.group(source, index.walk(source), Grain.of(LARGE_SPAN))
        if isinstance(item, Run | Chunk)
    )
    salvager, at = Salvager(source, handle), 0
    results = inputs.work(partial(_survey, source), regions)
    ahead = (outcome for _, outcomes in results for outcome in outcomes)
    offered = next(ahead, None)
    while at < salvager.size:
        while offered and offered.start < at:
            offered = next(ahead, None)
        outcome = offered if offered and offered.start == at else salvager.step(at)
        yield outcome
        at = outcome.stop
        inputs.progress(at, salvager.size)


def _pieces(handle: Handle, kept: list[Kept]) -> Iterator[tuple[Stored, Layout]]:
    for payload, starts in kept:
        yield from ((payload.chunk(handle, part), payload.layout) for part in batches(starts))


def _rewrite(stored: Stored, own: Layout, layout: Layout, drop_invalid: bool) -> list[Stored]:
    """Bring chunks to the output's layout, without the records that `validate` would reject."""
    if own == layout and not drop_invalid:
        return [stored]
    records = chunks.decode_chunks(stored.data)
    if drop_invalid:
        good = np.zeros(len(records), bool)
        for block in RecordBatch.of(records).groups:
            good[block.index] = True
            for column in block.columns.values():
                good[block.index] &= column.first_faults() == 0
        if not good.all():
            records = Records.join(records[number] for number in np.flatnonzero(good).tolist())
        elif own == layout:
            return [stored]
    return to_chunks(records, layout)


def _has_tensors(batch: Batch) -> bool:
    return batch.place.dialect == "fluid" or any(block.columns for block in batch.groups)


class _Ledger:
    """Numbers chunks and records as `validate` does, and notes the damage."""

    def __init__(self, report: Repaired) -> None:
        self.report = report
        self.chunk = 0
        self.record: int | None = 0

    def enter(self, outcome: Outcome) -> None:
        self.report.unverified += sum(len(starts) - 1 for _, starts in outcome.unverified)
        if outcome.fault:
            number = self.chunk if outcome.chunks else None
            damage = Damage(
                outcome.fault, number, outcome.lost or [(outcome.start, outcome.stop)], 0
            )
            if outcome.lost and outcome.records is None:
                damage.lost_records = None
            elif outcome.lost and outcome.records:
                damage.lost_records = outcome.records - sum(len(s) - 1 for _, s in outcome.kept)
                if self.record is not None:
                    first, last = outcome.sound_ends
                    damage.record_range = self.record + first, self.record + outcome.records - last
            self.report.damage.append(damage)
        self.chunk += outcome.chunks
        known = self.record is not None and outcome.records is not None
        self.record = (self.record or 0) + (outcome.records or 0) if known else None


@dataclass
class _Store:
    """An output, which takes the layout of its first records unless the user chose another."""

    out: Output
    choose: Callable[[Layout], Layout]
    drop_invalid: bool = False
    layout: Layout | None = None
    offered: int = 0
    written: int = 0

    def add(self, pieces: Iterable[tuple[Stored, Layout]]) -> None:
        for stored, own in pieces:
            self.layout = self.layout or self.choose(own)
            self.offered += stored.records
            for chunk in _rewrite(stored, own, self.layout, self.drop_invalid):
                self.out.write(chunk.data)
                self.written += chunk.records


def _sound_pieces(handle: Handle, outcome: Outcome) -> Iterable[tuple[Stored, Layout]]:
    if not outcome.copy:
        return _pieces(handle, outcome.kept)
    data = handle.read(outcome.start, outcome.stop - outcome.start)
    return [(Stored(data, outcome.records or 0), outcome.copy)]


def _only_source(inputs: Inputs) -> Source:
    reader, *others = inputs.readers
    where = Location(reader.source.name)
    if others or not isinstance(reader, RecordIOReader):
        raise DataError("repair takes one RecordIO file", location=where)
    if name := foreign.name_file(reader.source.peek(0, 256)):
        raise DataError(name, "magic", where)
    return reader.source


def _holds_tensors(inputs: Inputs) -> bool:
    events = inputs.events(_has_tensors, inputs.plan(), again=True, threads=True)
    return any(isinstance(event, Done) and event.value for _, event in events)


def repair(
    path: Path,
    output: Path,
    *,
    drop_invalid: bool = False,
    unverified: Path | None = None,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    **settings: Unpack[Settings],
) -> Repaired:
    """Write the records of a damaged file that checksums vouch for. The input is never changed.

    `drop_invalid` also leaves out those that `validate` rejects. Records that parse but that
    nothing vouches for go to the file `unverified`, if one is named and there are any.
    """
    if unverified is not None and paths.is_same(output, unverified):
        raise UsageError("--unverified needs a file of its own")
    with Inputs(path, **settings) as inputs, ExitStack() as stack:
        source, guard = _only_source(inputs), inputs.guard()
        choose = partial(Layout.choose, dialect, compression)
        stores = [
            _Store(stack.enter_context(open_recordio(guard, name, force)), choose)
            for name in ([output] if unverified is None else [unverified, output])
        ]
        *doubtful, main = stores
        source.measure()
        main.drop_invalid = drop_invalid and _holds_tensors(inputs)
        report = Repaired(source.name)
        ledger, handle = _Ledger(report), stack.enter_context(source.open())
        for outcome in _outcomes(inputs, source, handle):
            ledger.enter(outcome)
            main.add(_sound_pieces(handle, outcome))
            for store in doubtful:
                store.add(_pieces(handle, outcome.unverified))
        # Both are safe before either appears.
        for store in stores:
            store.out.is_wanted = bool(store.written)
            store.out.finish()
    report.records, report.dropped_invalid = main.written, main.offered - main.written
    return report

"""Regroups samples into records of another size, in order.

Workers turn records into samples, this thread only decides where to cut, and workers encode.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np

from lodtool.errors import DataError, Location, UsageError, plural
from lodtool.formats.batch import Batch, Fields
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import LARGE_SPAN
from lodtool.formats.recordio_out import open_recordio, output_layout, to_chunks
from lodtool.model.arrays import Ints
from lodtool.model.ranges import to_offsets
from lodtool.ops.regroup import TASK_RECORDS, Samples, read_samples, write_chunks
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import Layout

_TASK_BYTES = 3 << 20
# More samples or rows than any record holds, and safe to add to an int64.
_UNLIMITED = 1 << 62


@dataclass
class Rebatched:
    """What was written, and how many samples were dropped for each reason."""

    records: int = 0
    samples: int = 0
    bytes: int = 0
    too_short: int = 0
    too_long: int = 0
    dropped_last: int = 0
    over_budget: int = 0
    """Records that hold one sample of more than `max_rows` rows."""


class _Kept(NamedTuple):
    record: int
    samples: Samples
    lengths: Ints
    too_short: int
    too_long: int


@dataclass
class _Filter:
    """The job that reads samples and measures them."""

    field: str | None
    shortest: int
    longest: int
    measure: bool

    def __call__(self, batch: Batch) -> list[_Kept]:
        return [self._keep(*run) for run in read_samples(batch)]

    def _keep(self, record: int, samples: Samples) -> _Kept:
        if not self.measure:
            return _Kept(record, samples, np.zeros(len(samples), np.int64), 0, 0)
        lengths = self._lengths(samples)
        short, long = lengths < self.shortest, lengths > self.longest
        if (dropped := short | long).any():
            edges = np.flatnonzero(np.diff(dropped, prepend=True, append=True))
            starts, counts = edges[0::2], edges[1::2] - edges[0::2]
            tensors = [tensor.take_ranges(starts, counts) for tensor in samples.tensors]
            samples, lengths = Samples(samples.kind, tensors), lengths[~dropped]
        return _Kept(record, samples, lengths, int(short.sum()), int(long.sum()))

    def _lengths(self, samples: Samples) -> Ints:
        fields = dict(zip(samples.kind.names, samples.tensors, strict=True))
        chosen = Fields(keep=[self.field] if self.field else None).apply(fields)
        levels = next((tensor.lod for tensor in chosen.values() if tensor.lod), None)
        if levels is None:
            which = f"field {self.field} has no" if self.field else "no field has a"
            raise DataError(f"{which} LoD, so the samples have no lengths; use --batch-size alone")
        rows = levels[0]
        for offsets in levels[1:]:
            rows = offsets[rows]
        return np.diff(rows)


class _Task(NamedTuple):
    parts: list[Samples]
    counts: Ints
    first: int


def _encode(layout: Layout, task: _Task) -> list[Stored]:
    return to_chunks(Samples.join(task.parts).encode(task.counts, task.first), layout)


class _Batcher:
    """Holds samples until they make whole records."""

    def __init__(self, most_samples: int, most_rows: int, result: Rebatched) -> None:
        self.most_samples = most_samples
        self.most_rows = most_rows
        self.result = result
        self._parts: deque[Samples] = deque()
        self._lengths = [np.zeros(0, np.int64)]
        self._fresh_bytes = 0
        self._records = 0

    def add(self, kept: _Kept) -> Iterator[_Task]:
        if len(kept.lengths):
            self._parts.append(kept.samples)
            self._lengths.append(kept.lengths)
            self._fresh_bytes += kept.samples.nbytes + kept.lengths.nbytes
        if self._fresh_bytes >= _TASK_BYTES:
            self._fresh_bytes = 0
            # The last record may still grow.
            yield from self._emit(self._counts()[:-1])

    def finish(self, drop_last: bool) -> Iterator[_Task]:
        counts = self._counts()
        if drop_last and len(counts):
            rows = self._lengths[0][-counts[-1] :].sum()
            if counts[-1] < self.most_samples and rows < self.most_rows:
                self.result.dropped_last, counts = int(counts[-1]), counts[:-1]
        return self._emit(counts)

    def _counts(self) -> Ints:
        """The number of samples in each record, if all that are held were written now."""
        self._lengths = [np.concatenate(self._lengths)]
        held = len(self._lengths[0])
        if self.most_rows == _UNLIMITED:
            return np.diff(np.arange(0, held, self.most_samples), append=held)
        rows = to_offsets(self._lengths[0])
        fit = np.searchsorted(rows, rows[:-1] + self.most_rows, "right") - 1 - np.arange(held)
        sizes, counts, at = np.clip(fit, 1, self.most_samples).data, [], 0
        while at < held:
            counts.append(sizes[at])
            at += counts[-1]
        return np.array(counts, np.int64)

    def _emit(self, counts: Ints) -> Iterator[_Task]:
        written, (lengths,) = int(counts.sum()), self._lengths
        self.result.samples += written
        self.result.over_budget += int(np.count_nonzero(lengths[:written] > self.most_rows))
        self._lengths = [lengths[written:]]
        for start in range(0, len(counts), TASK_RECORDS):
            own = counts[start : start + TASK_RECORDS]
            yield _Task(self._take(int(own.sum())), own, self._records)
            self._records += len(own)

    def _take(self, count: int) -> list[Samples]:
        taken = []
        while count:
            part = self._parts.popleft()
            if count < len(part):
                self._parts.appendleft(part.slice(count, len(part)))
                part = part.slice(0, count)
            taken.append(part)
            count -= len(part)
        return taken


def _tasks(inputs: Inputs, job: _Filter, batcher: _Batcher, drop_last: bool) -> Iterator[_Task]:
    kind, result = None, batcher.result
    for _, done in inputs.hand_over(job, inputs.plan(LARGE_SPAN)):
        for kept in done.value:
            kind = kind or kept.samples.kind
            kind.require(kept.samples.kind, done.place.resolve(Location(record=kept.record)))
            result.too_short += kept.too_short
            result.too_long += kept.too_long
            yield from batcher.add(kept)
    yield from batcher.finish(drop_last)
    dropped = result.too_short + result.too_long + result.dropped_last
    if dropped and not result.samples:
        raise DataError(f"nothing would be left after dropping {plural(dropped, 'sample')}")


def rebatch(
    paths: Paths,
    output: Path,
    *,
    batch_size: int | None = None,
    max_rows: int | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    length_field: str | None = None,
    drop_last: bool = False,
    fields: Sequence[str] | None = None,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    **settings: Unpack[Settings],
) -> Rebatched:
    """Write the samples, in order, in records of up to `batch_size` samples and `max_rows` rows.

    A sample's length is its number of rows in `length_field`, by default the first field with a
    LoD. One that is longer than `max_rows` gets a record of its own.
    """
    if batch_size is None and max_rows is None:
        raise UsageError("say how large a record is, with --batch-size or --max-rows")
    for option, value in (("--batch-size", batch_size), ("--max-rows", max_rows)):
        if value is not None and not 0 < value < _UNLIMITED:
            raise UsageError(f"{option} must be at least 1 and below 2**62, not {value}")
    shortest, longest = min_length or 0, _UNLIMITED if max_length is None else max_length
    if shortest > longest:
        raise UsageError(f"--min-length {shortest} is above --max-length {longest}")
    measure = any(value is not None for value in (max_rows, min_length, max_length, length_field))
    job, result = _Filter(length_field, shortest, longest, measure), Rebatched()
    batcher = _Batcher(batch_size or _UNLIMITED, max_rows or _UNLIMITED, result)
    with Inputs(paths, fields=fields, **settings) as inputs:
        encode = partial(_encode, output_layout(inputs, dialect, compression))
        with open_recordio(inputs.guard(), output, force) as out:
            tasks = _tasks(inputs, job, batcher, drop_last)
            result.records = write_chunks(inputs, encode, tasks, out)
        result.bytes = out.size
    return result

"""A uniform shuffle of any size: sample `i` gets the seed's `i`th random key, and they are sorted.

The order follows from the seed and the number of samples alone. On its way a sample is a record
of its own, so that one ragged copy moves it whole, however many fields it has.
"""

import secrets
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple, Unpack

import numpy as np

from lodtool.errors import Location, UsageError
from lodtool.formats.batch import Batch, RecordBatch
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import SMALL_SPAN
from lodtool.formats.recordio_out import open_recordio, output_layout, to_chunks
from lodtool.model.arrays import Array, Ints
from lodtool.model.ranges import copy_ranges, to_offsets
from lodtool.ops.regroup import TASK_RECORDS, Kind, Samples, write_chunks
from lodtool.sizes import parse_size
from lodtool.storage.paths import blaming
from lodtool.storage.piles import Packet, Piles, Strings, deal
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import CHUNK_BYTES, Layout
from lodtool.wire.columns import encode_columns
from lodtool.wire.records import Records
from lodtool.wire.window import SLACK

# What is set aside from --memory for the interpreter, and for each worker's tasks in flight.
_BASE_BYTES = 80_000_000
_WORKER_BYTES = 120_000_000
_TASK_BYTES = CHUNK_BYTES
_TASK_SAMPLES = 4 * TASK_RECORDS
_ADVICE = "; `shuffle --by records` moves whole records"


@dataclass
class Shuffled:
    records: int
    samples: int | None
    """None where whole records were moved."""
    bytes: int
    seed: int
    spilled: int
    """The bytes that went through temporary files."""


class _Run(NamedTuple):
    """Records of one kind: as they are if each moves whole, else as their samples."""

    record: int
    kind: Kind | None
    counts: Ints
    items: Strings | Samples


def _strings(records: Records) -> Strings:
    bounds = np.array(records.bounds, np.int64)
    return Strings(
        np.frombuffer(records.payload, np.uint8), bounds[:-1] - bounds[0], np.diff(bounds)
    )


def _copied(records: Records) -> Strings:
    strings = _strings(records)
    return strings._replace(data=strings.data.copy())


def _read_records(batch: Batch) -> list[_Run]:
    return [_Run(0, None, np.ones(len(batch), np.int64), _copied(batch.records()))]


def _read_samples(batch: Batch) -> list[_Run]:
    runs = []
    for run in batch.runs():
        run.require_valid()
        first, counts = int(run.index[0]), run.samples()
        if (counts == 1).all() and isinstance(batch, RecordBatch) and not batch.fields.keep:
            singles = _copied(batch.data.slice(first, first + len(run)))
            runs.append(_Run(first, Kind.of(run), counts, singles))
        else:
            runs.append(_Run(first, Kind.of(run), counts, Samples.unchecked(run)))
    return runs


def _deal(task: tuple[Strings | Samples, Array]) -> list[Packet]:
    items, keys = task
    if isinstance(items, Samples):
        singles = items.block(np.ones(len(keys), np.int64))
        items = _strings(encode_columns(singles.columns.values(), len(keys)))
    return deal(items, keys)


class _Task(NamedTuple):
    items: list[Strings] | Samples
    counts: Ints
    first: int
    kind: Kind | None


def _join(parts: list[Strings]) -> Records:
    bounds = to_offsets(np.concatenate([np.zeros(0, np.int64), *(part.sizes for part in parts)]))
    data, at = np.empty(bounds[-1] + SLACK, np.uint8), 0
    # A finished task waits its turn to be written, and must not keep whole piles alive meanwhile.
    while parts:
        source, starts, sizes = parts.pop(0)
        copy_ranges(source, starts, data, bounds[at : at + len(sizes)], sizes)
        at += len(sizes)
    return Records(data.data, bounds.tolist())


def _to_samples(parts: list[Strings], kind: Kind) -> Samples:
    blocks = RecordBatch.of(_join(parts)).blocks()
    return Samples(kind, Samples.unchecked(blocks[0]).tensors) if blocks else Samples.none(kind)


def _encode(layout: Layout, task: _Task) -> list[Stored]:
    items, counts, first, kind = task
    if not isinstance(items, Samples):
        # Records of one sample are ready, unless an inner LoD level may have no sequence.
        if not kind or ((counts == 1).all() and all(field.levels < 2 for field in kind.schema)):
            return to_chunks(_join(items), layout)
        items = _to_samples(items, kind)
    return to_chunks(items.encode(counts, first), layout)


class _Line:
    """The sorted strings, taken from the front. Where one pile ends makes no difference."""

    def __init__(self, piles: Iterator[Strings]) -> None:
        self._piles = piles
        self._waiting: deque[Strings] = deque()

    def within(self, size: int, most: int) -> int:
        """How many of the next `most` strings fit in `size` bytes."""
        count = number = 0
        while count < most:
            if number == len(self._waiting):
                if (pile := next(self._piles, None)) is None:
                    break
                self._waiting.append(pile)
            ends = np.cumsum(self._waiting[number].sizes[: most - count])
            count += int(np.searchsorted(ends, size, "right"))
            size, number = size - int(ends[-1]), number + 1
            if size < 0:
                break
        return count

    def take(self, count: int) -> list[Strings]:
        taken = []
        while count:
            pile = self._waiting.popleft() if self._waiting else next(self._piles)
            if count < len(pile.sizes):
                self._waiting.appendleft(pile.pick(slice(count, None)))
            taken.append(pile.pick(slice(count)))
            count -= len(taken[-1].sizes)
        return taken


class _Shuffle:
    """The two passes, and what the first leaves for the second."""

    def __init__(self, inputs: Inputs, piles: Piles, counts: IO[bytes]) -> None:
        self.inputs = inputs
        self.piles = piles
        self.counts = counts
        """Each record's number of samples."""
        self.kind: Kind | None = None
        self.items = 0

    def scatter(self, by: str, seed: int) -> None:
        dealt = self.inputs.workers.map(_deal, self._keyed(by, seed), threads=True)
        with closing(dealt):
            for _, packets in dealt:
                self.piles.add(packets)

    def _keyed(self, by: str, seed: int) -> Iterator[tuple[Strings | Samples, Array]]:
        # NumPy promises to keep a bit generator's stream, but not that of a Generator's methods.
        random = np.random.PCG64(seed)
        job = _read_samples if by == "samples" else _read_records
        for _, done in self.inputs.hand_over(job, self.inputs.plan(SMALL_SPAN), by == "samples"):
            for record, kind, counts, items in done.value:
                self.kind = self.kind or kind
                if self.kind and kind:
                    self.kind.require(kind, done.place.resolve(Location(record=record)), _ADVICE)
                with blaming(self.inputs.temp_dir or tempfile.gettempdir(), "write there"):
                    self.counts.write(counts.tobytes())
                total = int(counts.sum())
                self.items += total
                for start in range(0, total, TASK_RECORDS):
                    stop = min(start + TASK_RECORDS, total)
                    keys = random.random_raw(stop - start)
                    if isinstance(items, Samples):
                        yield items.slice(start, stop), keys
                    else:
                        yield items.pick(slice(start, stop)), keys

    def tasks(self) -> Iterator[_Task]:
        """Cut the new order into tasks, by the data alone."""
        total, first = self.piles.bytes, 0
        line = _Line(self.piles.in_order(lambda done: self.inputs.progress(done, total)))
        self.counts.seek(0)
        while stored := self.counts.read(8 * TASK_RECORDS):
            counts = np.frombuffer(stored, np.int64)
            ends = np.cumsum(counts)
            fit = line.within(_TASK_BYTES, _TASK_SAMPLES)
            records = max(int(np.searchsorted(ends, fit, "right")), 1)
            yield _Task(
                self._take(line, int(ends[records - 1])), counts[:records], first, self.kind
            )
            first += records
            self.counts.seek(8 * first)

    def _take(self, line: _Line, count: int) -> list[Strings] | Samples:
        if count <= _TASK_SAMPLES or not self.kind:
            return line.take(count)
        # As strings, the samples of one giant record may take many times its size.
        counts = np.diff(range(0, count, _TASK_SAMPLES), append=count).tolist()
        return Samples.join([_to_samples(line.take(some), self.kind) for some in counts])


def _share_memory(inputs: Inputs, memory: int) -> int:
    """Keep as many workers as half the memory allows, and return what is left for the piles."""
    workers = inputs.workers
    workers.jobs = max(min(workers.jobs, memory // 2 // _WORKER_BYTES), 1)
    left = memory - _BASE_BYTES - workers.jobs * _WORKER_BYTES
    if left < memory // 5:
        least = (_BASE_BYTES + _WORKER_BYTES) * 5 // 4 // 1_000_000
        inputs.notify(f"reading and writing alone may take more than a --memory below {least}MB")
    return max(left, memory // 5)


def shuffle(
    paths: Paths,
    output: Path,
    *,
    seed: int | None = None,
    by: str = "samples",
    memory: int | str = "1GB",
    fields: Sequence[str] | None = None,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    **settings: Unpack[Settings],
) -> Shuffled:
    """Permute all the samples uniformly, keeping each record's number of them.

    `by="records"` moves whole records, whatever they hold. What does not fit in `memory` goes to
    `temp_dir`. A `seed` gives the same bytes at any `jobs` and `memory`; without, one is drawn.
    """
    if by not in ("samples", "records"):
        raise UsageError(f"--by is samples or records, not {by!r}")
    seed = secrets.randbits(63) if seed is None else seed
    if seed < 0:
        raise UsageError(f"--seed cannot be negative, as {seed} is")
    if (memory := parse_size(memory)) < 1_000_000:
        raise UsageError(f"--memory of {memory:,} bytes is too little; give a unit, as in 1GB")
    with Inputs(paths, fields=fields, **settings) as inputs:
        encode = partial(_encode, output_layout(inputs, dialect, compression))
        with (
            open_recordio(inputs.guard(), output, force) as out,
            Piles(_share_memory(inputs, memory), inputs.temp_dir) as piles,
            tempfile.SpooledTemporaryFile(
                min(memory // 100, 8 << 20), dir=inputs.temp_dir
            ) as counts,
        ):
            work = _Shuffle(inputs, piles, counts)
            work.scatter(by, seed)
            records = write_chunks(inputs, encode, work.tasks(), out)
        samples = work.items if by == "samples" else None
        return Shuffled(records, samples, out.size, seed, piles.spilled)

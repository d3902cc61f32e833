"""Divides a dataset's samples in given proportions, cutting a record where needed."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

import numpy as np

from lodtool.errors import DataError, UsageError, plural
from lodtool.formats.batch import Batch, RecordBatch
from lodtool.formats.cutter import Cutter
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import LARGE_SPAN
from lodtool.formats.recordio_out import to_chunks
from lodtool.model.arrays import Ints
from lodtool.model.column import Block, Column
from lodtool.model.ranges import to_offsets
from lodtool.ops.count import count_samples
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import Layout
from lodtool.wire.columns import encode_blocks
from lodtool.wire.records import Records


def parse_ratio(ratio: Mapping[str, float] | str) -> dict[str, float]:
    try:
        pairs = (
            [part.split("=") for part in ratio.split(",")]
            if isinstance(ratio, str)
            else list(ratio.items())
        )
        weights = {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        weights = {}
    if (
        not weights
        or len(weights) < len(pairs)
        or not all(0 < w < math.inf for w in weights.values())
    ):
        raise UsageError(
            "--ratio needs different names with positive weights, as in train=8,test=2"
        )
    return weights


def _samples(batch: Batch) -> Ints:
    return np.concatenate([block.samples() for block in batch.blocks()])


def _require_valid(batch: Batch) -> None:
    for block in batch.blocks():
        block.require_valid()


def _find_cuts(inputs: Inputs, weights: dict[str, float]) -> list[tuple[int, int]]:
    """Where each part starts, and the last ends: a record, and a sample inside it."""
    records, samples = [0], [0]
    for done in inputs.map(count_samples, inputs.plan(LARGE_SPAN), again=True):
        records.append(records[-1] + done.place.count)
        samples.append(samples[-1] + done.value)
    shares = list(accumulate(weights.values(), initial=0.0))
    targets = [round(samples[-1] * share / shares[-1]) for share in shares]
    for name, (start, stop) in zip(weights, pairwise(targets), strict=True):
        if start == stop:
            raise DataError(f"with {plural(samples[-1], 'sample')}, part {name} would be empty")
    cuts = [(0, 0)]
    for target in targets[1:-1]:
        batch = bisect_right(samples, target) - 1
        plan = inputs.plan(records=slice(records[batch], records[batch + 1]))
        counts = np.concatenate([done.value for done in inputs.map(_samples, plan, again=True)])
        starts = to_offsets(counts) + samples[batch]
        inside = int(np.searchsorted(starts, target, "right")) - 1
        record, sample = records[batch] + inside, target - int(starts[inside])
        if sample:
            list(
                inputs.map(
                    _require_valid, inputs.plan(records=slice(record, record + 1)), again=True
                )
            )
        cuts.append((record, sample))
    return [*cuts, (records[-1], 0)]


def _part_of(record: bytes, start: int, stop: int | None, layout: Layout) -> list[Stored]:
    (block,) = RecordBatch.of(Records.join([record])).blocks()
    columns = {}
    for name, column in block.columns.items():
        tensor = column.merged()
        part = tensor.slice(start, tensor.samples if stop is None else stop)
        columns[name] = Column.from_tensor(part, np.array([part.samples]), column.dtype)
    try:
        return to_chunks(encode_blocks([Block(columns, block.index)]), layout)
    except DataError as error:
        message = (
            f"cutting a record there leaves an invalid LoD: {error.message}; try another ratio"
        )
        raise DataError(message, error.rule) from None


def split_by_ratio(
    inputs: Inputs, layout: Layout, weights: dict[str, float]
) -> Iterator[Iterator[Stored]]:
    """Yield the chunks of each part. Use each part up before asking for the next."""
    cuts = _find_cuts(inputs, weights)

    def is_cut(first: int, count: int) -> bool:
        return any((first, 0) < cut < (first + count, 0) for cut in cuts)

    cutter = Cutter(inputs, layout, is_cut)
    held = b""

    def part(start: tuple[int, int], stop: tuple[int, int]) -> Iterator[Stored]:
        nonlocal held
        (first, skip), (last, keep) = start, stop
        if skip:
            yield from _part_of(held, skip, keep if first == last else None, layout)
            if first == last:
                return
        yield from cutter.take(last - first - bool(skip))
        if keep:
            held = bytes(cutter.take_record())
            yield from _part_of(held, 0, keep, layout)

    for start, stop in pairwise(cuts):
        yield part(start, stop)
    cutter.finish()

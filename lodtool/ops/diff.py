"""Compares two datasets or models by content. Both are read at once, and lined up as they come."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from lodtool.errors import UsageError
from lodtool.formats.batch import Batch, RecordBatch
from lodtool.formats.inputs import Inputs, Paths, Settings
from lodtool.formats.reader import LARGE_SPAN
from lodtool.model.ranges import same_bytes
from lodtool.ops.compare import Found, Rules, compare_batches, compare_blocks
from lodtool.ops.regroup import Samples, hand_over, holds_model, read_samples
from lodtool.wire.records import Records
from lodtool.wire.window import SLACK

Piece = Batch | Samples
# The number of the first record or sample, and as many from each side.
Task = tuple[int, Piece, Piece]


@dataclass
class Comparison(Found):
    """`differing` counts among the records, or samples, that both sides have."""

    by: str = "records"
    counts: tuple[int, int] = (0, 0)
    """The number of records, or samples, in A and in B."""

    @property
    def equal(self) -> bool:
        return not self.differing and self.counts[0] == self.counts[1]

    def to_json(self) -> dict[str, Any]:
        fields = [
            {"name": name} | {k: "Infinity" if v == math.inf else v for k, v in vars(one).items()}
            for name, one in self.fields.items()
        ]
        differences = [vars(one) for one in self.differences]
        return {"equal": self.equal, **vars(self), "differences": differences, "fields": fields}


def _keep_records(model: bool, batch: Batch) -> list[Piece]:
    """Make a batch outlive its job. A model's variables are read later, one at a time."""
    if isinstance(batch, RecordBatch):
        bounds = batch.data.bounds
        data = np.frombuffer(batch.data.data, np.uint8)[: bounds[-1] + SLACK].copy()
        kept = RecordBatch(batch.place, Records(data.data, bounds))
        kept.fields = batch.fields
        return [kept]
    for block in [] if model else batch.groups:
        for column in block.columns.values():
            column.load()
    return [batch]


def _keep_samples(batch: Batch) -> list[Piece]:
    return [samples for _, samples in read_samples(batch)]


def _pieces(inputs: Inputs, by: str) -> Iterator[Piece]:
    model = any(holds_model([reader]) for reader in inputs.readers)
    job = _keep_samples if by == "samples" else partial(_keep_records, model)
    for done in hand_over(inputs, job, LARGE_SPAN, again=model):
        yield from filter(len, done.value)


def _line_up(a: Iterator[Piece], b: Iterator[Piece], result: Comparison) -> Iterator[Task]:
    left, right, done, used_a, used_b = next(a, None), next(b, None), 0, 0, 0
    while left is not None and right is not None:
        count = min(len(left) - used_a, len(right) - used_b)
        yield done, left.slice(used_a, used_a + count), right.slice(used_b, used_b + count)
        done, used_a, used_b = done + count, used_a + count, used_b + count
        if used_a == len(left):
            left, used_a = next(a, None), 0
        if used_b == len(right):
            right, used_b = next(b, None), 0
    result.counts = (
        done + len(left or ()) - used_a + sum(map(len, a)),
        done + len(right or ()) - used_b + sum(map(len, b)),
    )


def _compare(rules: Rules, task: Task) -> Found:
    _, a, b = task
    if isinstance(a, Batch) and isinstance(b, Batch):
        return compare_batches(a, b, rules)
    assert isinstance(a, Samples) and isinstance(b, Samples)
    left, right = ([x for t in side.tensors for x in (t.data, *t.lod)] for side in (a, b))
    if a.kind == b.kind and all(map(same_bytes, left, right)):
        return Found()
    singles = np.ones(len(a), np.int64)
    return compare_blocks(a.block(singles), b.block(singles), rules)


def diff(
    a: Paths,
    b: Paths,
    *,
    by: str = "records",
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    limit: int = 10,
    fields: Sequence[str] | None = None,
    **settings: Unpack[Settings],
) -> Comparison:
    """Compare content, whatever the format, codec or chunking; `by="samples"` or the batching.

    Values match if `|a - b| <= atol + rtol * |b|`, and NaN matches NaN. The first `limit`
    differences are listed, and all are counted.
    """
    if by not in ("samples", "records"):
        raise UsageError(f"--by is records or samples, not {by!r}")
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf and limit >= 0):
        raise UsageError("--atol, --rtol and --limit must be finite, and cannot be negative")
    if a == b == "-":
        raise UsageError("standard input can be named only once")
    result, quiet = Comparison(by=by), settings.copy()
    quiet["progress"] = None
    with Inputs(a, fields=fields, **settings) as left, Inputs(b, fields=fields, **quiet) as right:
        rules = Rules(atol, rtol, ignore_dtype, limit, holds_model(left.readers + right.readers))
        tasks = _line_up(_pieces(left, by), _pieces(right, by), result)
        said: set[tuple[str | None, str]] = set()
        with closing(left.workers.map(partial(_compare, rules), tasks, threads=True)) as results:
            for (first, _, _), found in results:
                # What holds for a whole field is said once, and not again for each piece.
                fresh = [d for d in found.differences if (d.field, d.message) not in said]
                said.update((d.field, d.message) for d in fresh if d.kind in ("type", "missing"))
                result.merge(replace(found, differences=fresh), first, limit)
    return result

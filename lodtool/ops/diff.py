"""Compares two datasets or models by content. Both are read at once, and lined up as they come."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar, Unpack

import numpy as np

from lodtool.errors import UsageError
from lodtool.formats.batch import Batch, BlockBatch, Fields, RecordBatch, is_numbered
from lodtool.formats.discover import Discovery
from lodtool.formats.inputs import Inputs, Paths, Plan, Settings
from lodtool.formats.reader import LARGE_SPAN, Reader, Ready
from lodtool.model.arrays import Array, Ints
from lodtool.model.ranges import same_bytes
from lodtool.ops.compare import Found, Rules, compare_batches, compare_blocks
from lodtool.ops.regroup import Samples, read_samples
from lodtool.storage.spans import Place
from lodtool.wire.records import Records
from lodtool.wire.window import SLACK

T = TypeVar("T")
Piece = Batch | Samples
# The number of the first record or sample, and as many from each side.
Task = tuple[int, Piece, Piece]
# The place of the empty batch that follows the last of a side.
_END = Place("", 0)
_LEVEL_PIECES = 4


@dataclass
class Comparison(Found):
    """`differing` counts among the records, or samples, that both sides have."""

    by: str = "records"
    model: bool = False
    """Whether both sides are weights."""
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


class _Naming(Fields):
    """--names is for the side that has none, so that its fields can meet the other's by name."""

    def apply(self, fields: dict[str, T]) -> dict[str, T]:
        return Fields(self.names if is_numbered(fields) else None, self.keep).apply(fields)


class _Stored(NamedTuple):
    """Records as arrays, which are quick to pass between processes."""

    data: Array
    bounds: Ints


def _keep_records(batch: Batch) -> list[_Stored | Piece]:
    """Make a batch outlive its job. A model's variables are read later, one at a time."""
    if isinstance(batch, RecordBatch):
        bounds = np.array(batch.data.bounds, np.int64)
        return [
            _Stored(np.frombuffer(batch.data.data, np.uint8)[: bounds[-1] + SLACK].copy(), bounds)
        ]
    return [BlockBatch(batch.place, batch.kept_blocks())]


def _keep_samples(batch: Batch) -> list[_Stored | Piece]:
    return [samples for _, samples in read_samples(batch)]


class _Side:
    """One dataset: what is left to read of it, and what has been read but not compared."""

    def __init__(self, readers: list[Reader]) -> None:
        self.readers = set(readers)
        spans = ((reader, span) for reader in readers for span in reader.spans(LARGE_SPAN))
        self.spans = chain(spans, [(readers[-1], Ready([BlockBatch(_END, [])]))])
        self.count = 0
        self.ended = False
        self.pieces: deque[Piece] = deque()
        self._used = 0

    def add(self, piece: Piece) -> None:
        self.count += len(piece)
        self.pieces += [piece] if len(piece) else []

    def ready(self) -> int:
        return len(self.pieces[0]) - self._used if self.pieces else 0

    def take(self, count: int) -> Piece:
        piece, start = self.pieces[0], self._used
        self._used = (start + count) % len(piece)
        if not self._used:
            self.pieces.popleft()
        return piece.slice(start, start + count)


def _plan(a: _Side, b: _Side) -> Plan:
    """Read on in whichever side is behind, so that few records wait for their partners."""
    sides = [a, b]
    while sides:
        # Taking turns while they are level keeps the tasks in flight from all being one side's.
        side = min(sides, key=lambda side: max(len(side.pieces) - _LEVEL_PIECES, 0))
        sides.remove(side)
        if item := next(side.spans, None):
            sides.append(side)
            yield item


def _line_up(inputs: Inputs, a: _Side, b: _Side, by: str) -> Iterator[Task]:
    for reader in inputs.readers:
        reader.prepare(inputs.workers)
    first = 0
    job = _keep_samples if by == "samples" else _keep_records
    for reader, done in inputs.hand_over(job, _plan(a, b), parses=by == "samples"):
        side, other = (a, b) if reader in a.readers else (b, a)
        side.ended = done.place == _END
        for piece in done.value:
            if isinstance(piece, _Stored):
                piece = RecordBatch(done.place, Records(piece.data.data, piece.bounds.tolist()))
                piece.fields = inputs.fields
            side.add(piece)
        while count := min(a.ready(), b.ready()):
            yield first, a.take(count), b.take(count)
            first += count
        if other.ended and not other.pieces:
            side.pieces.clear()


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
    first, second = ([x] if isinstance(x, str | os.PathLike) else list(x) for x in (a, b))
    if "-" in first and "-" in second:
        raise UsageError("standard input can be named only once")
    sides: list[_Side] = []

    def find(discovery: Discovery, paths: list[str]) -> list[Reader]:
        both = [discovery.readers(own) for own in (paths[: len(first)], paths[len(first) :])]
        sides.extend(map(_Side, both))
        return both[0] + both[1]

    result = Comparison(by=by)
    # As one `Inputs`, the two share the workers and the progress bar.
    with Inputs([*first, *second], find, fields=fields, **settings) as inputs:
        inputs.fields = _Naming(*inputs.fields)
        result.model = inputs.is_model
        rules = Rules(atol, rtol, ignore_dtype, limit, result.model)
        tasks = _line_up(inputs, sides[0], sides[1], by)
        said: set[tuple[str | None, str]] = set()
        with closing(inputs.workers.map(partial(_compare, rules), tasks, threads=True)) as results:
            for (start, _, _), found in results:
                # What holds for a whole field is said once, and not again for each piece.
                fresh = []
                for one in found.differences:
                    if (one.field, one.message) not in said:
                        fresh.append(one)
                    if one.kind in ("type", "missing"):
                        said.add((one.field, one.message))
                result.merge(Found(found.differing, fresh, found.fields), start, limit)
                if len(result.differences) == limit:
                    rules.limit = 0
    result.counts = sides[0].count, sides[1].count
    return result

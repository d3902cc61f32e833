"""What a dataset or model holds, from one full scan. Each batch is summed up where it is read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

from lodtool import extras
from lodtool.errors import DataError, UsageError, plural
from lodtool.formats.batch import Batch, Fields
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import LARGE_SPAN
from lodtool.model.column import Block, Column
from lodtool.model.schema import FieldType, Shape, common_shape
from lodtool.model.summaries import Lengths, Values, computable, tally
from lodtool.wire import lockstep as lockstep  # Loaded before any worker is forked.

# With more distinct values than this, a field is taken for ids, unless it is named as the label.
MOST_GUESSED_CLASSES = 1024
MOST_CLASSES = 1 << 20
_PERCENTILES = (1, 5, 25, 50, 75, 90, 95, 99)


@dataclass
class FieldStats:
    """One field. A field whose type changes between records has one of these for each type."""

    name: str
    type: FieldType
    shape: Shape
    """None where a dim varies."""
    records: int
    bytes: int
    """Of values, offsets and ids, uncompressed."""
    values: Values
    levels: list[Lengths]
    classes: Counter[int] | None = None

    @property
    def dtype(self) -> str:
        return self.type.dtype.name

    def merge(self, other: FieldStats, label: str | None) -> None:
        self.shape = common_shape(self.shape, other.shape)
        self.records += other.records
        self.bytes += other.bytes
        self.values.merge(other.values)
        for level, more in zip(self.levels, other.levels, strict=True):
            level.merge(more)
        if self.classes is None or other.classes is None:
            self.classes = None
        else:
            self.classes.update(other.classes)
            if _too_many(len(self.classes), label):
                self.classes = None

    def commonest(self, most: int) -> list[tuple[str, int]]:
        """Every class in order, or if there are over `most`, the commonest first."""
        classes = sorted((self.classes or {}).items())
        if len(classes) > most:
            classes = sorted(classes, key=lambda pair: -pair[1])[:most]
        return [(str(value), count) for value, count in classes]

    def classes_title(self, most: int) -> str:
        count = len(self.classes or ())
        title = f"{self.name}: {count:,} {'class' if count == 1 else 'classes'}"
        return title + f", the {most} commonest" * (count > most)

    def to_json(self, all_bytes: int) -> dict[str, Any]:
        figures = ("count", "min", "max", "mean", "std", "zeros", "nan", "inf")
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": self.shape,
            "sparse": self.type.sparse,
            "records": self.records,
            "bytes": self.bytes,
            "share": self.bytes / all_bytes if all_bytes else 0.0,
            **{name: getattr(self.values, name) for name in figures},
            "levels": [_level_json(level) for level in self.levels],
            "classes": self.classes and dict(self.commonest(MOST_CLASSES)),
        }


def _level_json(level: Lengths) -> dict[str, Any]:
    return {
        "sequences": level.sequences,
        "empty": level.counts[0],
        "min": min(level.counts),
        "max": max(level.counts),
        "mean": level.total / level.sequences,
        "percentiles": {str(rank): level.percentile(rank) for rank in _PERCENTILES},
        "padding_waste": level.padding_waste,
        "histogram": [
            {"min": low, "max": high, "count": count} for low, high, count in level.histogram(50)
        ],
    }


@dataclass
class Stats:
    """The summary of some records. `merge` adds that of the records after them."""

    records: int = 0
    batch_sizes: Counter[int] | None = field(default_factory=Counter)
    """How many records have each number of samples. None if the fields of one disagree on it."""
    model: bool = False
    by_type: dict[tuple[str, FieldType], FieldStats] = field(default_factory=dict, repr=False)

    @property
    def fields(self) -> list[FieldStats]:
        return list(self.by_type.values())

    @property
    def samples(self) -> int | None:
        sizes = self.batch_sizes
        return None if sizes is None else sum(size * count for size, count in sizes.items())

    @property
    def bytes(self) -> int:
        return sum(one.bytes for one in self.by_type.values())

    def merge(self, other: Stats, label: str | None = None) -> None:
        self.records += other.records
        if self.batch_sizes is None or other.batch_sizes is None:
            self.batch_sizes = None
        else:
            self.batch_sizes.update(other.batch_sizes)
        for key, more in other.by_type.items():
            if self.by_type.setdefault(key, more) is not more:
                self.by_type[key].merge(more, label)

    def headline(self) -> str:
        if self.model:
            values = sum(one.values.count for one in self.fields)
            return f"{plural(len(self.fields), 'variable')}, {plural(values, 'value')}"
        records = plural(self.records, "record")
        if self.batch_sizes is None:
            return f"{records}, whose fields do not agree on a number of samples"
        if not self.batch_sizes:
            return records
        low, high = min(self.batch_sizes), max(self.batch_sizes)
        sizes = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        return f"{records}, {plural(self.samples or 0, 'sample')}, in batches of {sizes}"

    def to_json(self) -> dict[str, Any]:
        total = self.bytes
        return {
            "records": self.records,
            "samples": self.samples,
            "smallest_batch": min(self.batch_sizes or (), default=None),
            "largest_batch": max(self.batch_sizes or (), default=None),
            "bytes": total,
            "fields": [one.to_json(total) for one in self.fields],
        }


def _too_many(classes: int, label: str | None) -> bool:
    if label and classes > MOST_CLASSES:
        raise DataError(
            f"field {label} has over {MOST_CLASSES:,} distinct values: too many to list"
        )
    return not label and classes > MOST_GUESSED_CLASSES


def _summarise_field(name: str, column: Column, label: str | None, guess: bool) -> FieldStats:
    kind, size = column.type, sum(level.offsets.nbytes for level in column.levels)
    if column.sparse:
        size, column = column.sparse.rows.nbytes, column.ids_and_values()[1]
    values, shape = column.fetch(), column.shape
    summary, levels = Values.of(values, column.dtype), list(map(Lengths.of, column.levels))
    found = FieldStats(name, kind, shape, len(column), size + values.nbytes, summary, levels)
    whole = column.dtype.kind in ("int", "bool")
    if name == label and not whole:
        raise DataError(f"--label needs a field of integers, but {name} is {column.dtype.name}")
    if name == label or (guess and whole and not levels and all(dim == 1 for dim in shape[1:])):
        classes = tally(computable(values, column.dtype))
        found.classes = None if _too_many(len(classes), label) else classes
    return found


def _batch_sizes(block: Block) -> Counter[int] | None:
    try:
        return tally(block.samples())
    except DataError:
        return None


def summarise(label: str | None, model: bool, batch: Batch) -> Stats:
    """The job. Its result is a few kilobytes, whatever the batch."""
    if len(batch.broken):
        raise batch.explain(int(batch.broken[0])).to_error()
    total = Stats()
    for block in batch.groups:
        block.require_valid()
        part = Stats(len(block), None if model else _batch_sizes(block))
        for name, column in block.columns.items():
            guess = not (label or model)
            part.by_type[name, column.type] = _summarise_field(name, column, label, guess)
        total.merge(part, label)
    return total


def stats(
    paths: Paths,
    *,
    label: str | None = None,
    plot: Path | None = None,
    fields: Sequence[str] | None = None,
    records: slice | None = None,
    force: bool = False,
    scheduler: Any = None,
    **settings: Unpack[Settings],
) -> Stats:
    """Summarise every field's values, and every LoD level's lengths.

    Classes are counted for the field `label`, or else for each that holds one integer a sample and
    few distinct ones. `plot` is a .png or .svg file to draw the histograms in.
    """
    picture = os.path.splitext(plot or "")[1].lower()[1:]
    if plot is not None:
        if picture not in ("png", "svg"):
            raise UsageError(f"--plot needs a name that ends in .png or .svg, not {plot}")
        extras.require("plot", "--plot")
    with (
        Inputs(paths, fields=fields, scheduler=scheduler, **settings) as inputs,
        ExitStack() as stack,
    ):
        out = None if plot is None else stack.enter_context(inputs.guard().open(plot, force))
        total = Stats(model=inputs.is_model)
        job = partial(summarise, label, total.model)
        for done in inputs.map(job, inputs.plan(LARGE_SPAN, records)):
            total.merge(done.value, label)
            if label:
                Fields(keep=[label]).apply({one.name: one for one in total.fields})
        if out:
            from lodtool.ops.stats_plot import draw

            out.write(draw(total, picture))
    return total

"""Compares two equally long rows of records, a field at a time. Only the first few are worded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np

from lodtool.errors import plural
from lodtool.formats.batch import Batch, RecordBatch, is_numbered
from lodtool.model import dtypes
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.ranges import same_bytes, take_ranges, to_offsets
from lodtool.model.rules import Level
from lodtool.model.summaries import computable

_STEP = 1 << 18


@dataclass
class Rules:
    atol: float
    rtol: float
    ignore_dtype: bool
    limit: int
    """How many differences to word. It falls to 0 once enough are known."""
    model: bool = False


@dataclass
class Difference:
    """The first place at which one field of one record, or sample, differs."""

    index: int
    """The record or sample, counted through the whole dataset."""
    field: str | None
    kind: str
    """`value`, `shape`, `lod`, `type`, `missing` or `bytes`."""
    message: str
    position: list[int] | None = None

    def describe(self, unit: str | None) -> str:
        """Without a `unit`, the field alone is the place, as in a model."""
        place = f"{unit} {self.index}" + (f", field {self.field}" if self.field else "")
        place = place if unit else str(self.field)
        return f"{place}{f', at {self.position}' if self.position else ''}: {self.message}"


@dataclass
class FieldTotals:
    differing: int = 0
    """Records or samples."""
    values: int = 0
    """Beyond the tolerance, in tensors of the same shape."""
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    """Relative to B. Both errors include the values within the tolerance."""

    def merge(self, other: FieldTotals) -> None:
        self.differing += other.differing
        self.values += other.values
        self.max_abs_error = max(self.max_abs_error, other.max_abs_error)
        self.max_rel_error = max(self.max_rel_error, other.max_rel_error)


@dataclass
class Found:
    differing: int = 0
    differences: list[Difference] = field(default_factory=list)
    fields: dict[str, FieldTotals] = field(default_factory=dict)
    """Only the fields that are not exactly equal."""

    def merge(self, other: Found, first: int, limit: int) -> None:
        """Add what was found in records that count from number `first`."""
        self.differing += other.differing
        moved = [replace(one, index=first + one.index) for one in other.differences]
        self.differences = sorted(self.differences + moved, key=lambda one: one.index)[:limit]
        for name, totals in other.fields.items():
            self.fields.setdefault(name, FieldTotals()).merge(totals)


def _select(column: Column, records: Ints) -> Column:
    if len(records) == len(column):
        return column
    levels = []
    for offsets, bounds in column.levels:
        counts = np.diff(bounds)[records]
        levels.append(Level(take_ranges(offsets, bounds[records], counts), to_offsets(counts)))
    ranges = column.bounds[records], np.diff(column.bounds)[records]
    return Column(column.dtype, column.dims[records], levels, partial(_values, column, *ranges))


def _values(column: Column, starts: Ints, lengths: Ints) -> Array:
    return take_ranges(column.values, starts, lengths)


def _owners(bounds: Ints, positions: Ints) -> Ints:
    return np.searchsorted(bounds, positions, "right") - 1


def _other_lods(a: Level, b: Level) -> Array:
    """Which records differ at this level."""
    counts = np.diff(a.bounds)
    differ: Array = counts != np.diff(b.bounds)
    left, right = a.offsets, b.offsets
    if differ.any():
        counts = np.where(differ, 0, counts)
        left, right = (take_ranges(level.offsets, level.bounds[:-1], counts) for level in (a, b))
    differ[_owners(to_offsets(counts), np.flatnonzero(left != right))] = True
    return differ


def _word_layout(a: Column, b: Column, record: int) -> tuple[str, str]:
    if (left := a.dims[record].tolist()) != (right := b.dims[record].tolist()):
        return "shape", f"the shape is {left} in A, {right} in B"
    levels = enumerate(zip(a.lod(record), b.lod(record), strict=True))
    level, (x, y) = next(pair for pair in levels if not np.array_equal(*pair[1]))
    if len(x) != len(y):
        return "lod", f"LoD level {level} has {plural(len(x), 'offset')} in A, {len(y):,} in B"
    at = int((x != y).argmax())
    return "lod", f"offset {at} of LoD level {level} is {x[at]} in A, {y[at]} in B"


def _errors(a: Array, b: Array) -> tuple[Array, Array]:
    """`|a - b|` and `|b|` in float64, for values known to differ. Against a NaN, it is Inf."""
    wide = np.result_type(a, b, np.float64)
    if np.result_type(a, b).kind in "iu":
        # This wraps round to the exact distance, where float64 would lose a small one.
        high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
        errors = (high - low).astype(np.float64)
    else:
        errors = np.abs(a.astype(wide) - b.astype(wide))
        errors[np.isnan(errors)] = np.inf
    return errors, np.abs(b.astype(wide))


def _unequal(a: Array, b: Array) -> Ints:
    """The positions at which the numbers differ. NaN equals NaN."""
    differ = a != b
    whole, other = (a, b) if a.dtype.kind in "iu" else (b, a)
    if whole.dtype.kind in "iu":
        if other.dtype.kind in "fc":
            # NumPy compares these as floats, which cannot tell large integers apart.
            differ |= other.real.astype(whole.dtype) != whole
    elif a.dtype.kind == "c" or b.dtype.kind == "c":
        return np.union1d(_unequal(a.real, b.real), _unequal(a.imag, b.imag))
    else:
        differ &= (a == a) | (b == b)
    return np.flatnonzero(differ)


class _Field:
    """The comparison of two columns."""

    def __init__(self, name: str, count: int, rules: Rules) -> None:
        self.name = name
        self.rules = rules
        self.differs = np.zeros(count, bool)
        self.totals = FieldTotals()
        self.differences: list[Difference] = []

    def run(self, a: Column | None, b: Column | None) -> None:
        if a is None or b is None:
            self._all("missing", f"only {'B' if a is None else 'A'} has this field")
        elif a.type[1:] != b.type[1:]:
            self._all("type", f"it is {a.type} in A, {b.type} in B")
        else:
            if a.dtype != b.dtype and not self.rules.ignore_dtype:
                self._all("type", f"the dtype is {a.dtype.name} in A, {b.dtype.name} in B")
            alike = self._layouts(a, b)
            with np.errstate(all="ignore"):
                self._values(_select(a, alike), _select(b, alike), alike)
        self.totals.differing = int(np.count_nonzero(self.differs))

    def _all(self, kind: str, message: str) -> None:
        # It would be the same words for every record.
        self.differs[:] = True
        self.differences.append(Difference(0, self.name, kind, message))

    def _layouts(self, a: Column, b: Column) -> Ints:
        """Compare shapes and LoDs, and return the records whose values line up."""
        other_shape = (a.dims != b.dims).any(axis=1)
        differ = other_shape.copy()
        for pair in zip(a.levels, b.levels, strict=True):
            differ |= _other_lods(*pair)
        for record in np.flatnonzero(differ)[: self.rules.limit].tolist():
            self.differences.append(Difference(record, self.name, *_word_layout(a, b, record)))
        self.differs |= differ
        return np.flatnonzero(~other_shape)

    def _values(self, a: Column, b: Column, records: Ints) -> None:
        if not len(records):
            return
        left, right, totals, rules = a.fetch(), b.fetch(), self.totals, self.rules
        worded = 0
        for start in range(0, len(left), _STEP):
            x, y = left[start : start + _STEP], right[start : start + _STEP]
            if a.dtype == b.dtype and same_bytes(x, y):
                continue
            x, y = computable(x, a.dtype), computable(y, b.dtype)
            if not len(at := _unequal(x, y)):
                continue
            errors, sizes = _errors(x[at], y[at])
            relative = np.where(np.isinf(errors), np.inf, errors / sizes)
            totals.merge(FieldTotals(0, 0, float(errors.max()), float(relative.max())))
            if rules.atol or rules.rtol:
                at = at[np.isinf(errors) | (errors > rules.atol + rules.rtol * sizes)]
            totals.values += len(at)
            # Each record's first is found by a search a record, since nearly all may differ.
            firsts = np.searchsorted(at, a.bounds - start)
            inside = np.flatnonzero(np.diff(firsts))
            fresh = inside[~self.differs[records[inside]]][: max(rules.limit - worded, 0)]
            for record in fresh.tolist():
                place = start + int(at[firsts[record]])
                position = np.unravel_index(place - a.bounds[record], a.dims[record].tolist())
                message = f"{left[place]!s} in A, {right[place]!s} in B"
                where = list(map(int, position))
                self.differences.append(
                    Difference(int(records[record]), self.name, "value", message, where)
                )
            worded += len(fresh)
            self.differs[records[inside]] = True


def _plain(block: Block, other: Block) -> dict[str, Column]:
    """A SelectedRows counts as what `convert` makes of it, and its height if both have one."""
    columns = block.without_tables().columns
    for name, column in block.columns.items():
        if column.sparse and any(theirs.sparse for theirs in other.columns.values()):
            height = np.array([column.sparse.height])
            no_dims = np.empty((1, 0), np.int64)
            columns[f"{name}.height"] = Column(dtypes.INT64, no_dims, [], height)
    return columns


def _paired(a: Block, b: Block, model: bool) -> Iterator[tuple[str, Column | None, Column | None]]:
    """Match fields by name, or by position where one side has no names of its own."""
    left, right = list(a.columns), list(b.columns)
    # The variable of a lone file is named after that file.
    lone = model and len(left) == len(right) == 1
    if set(left) != set(right) and (lone or is_numbered(left) or is_numbered(right)):
        named, bare = (right, left) if is_numbered(left) else (left, right)
        names = [*named, *(name + "'" * (name in named) for name in bare[len(named) :])]
        a, b = (Block(dict(zip(names, x.columns.values(), strict=False)), x.index) for x in (a, b))
    ours, theirs = _plain(a, b), _plain(b, a)
    return ((name, ours.get(name), theirs.get(name)) for name in ours | theirs)


def compare_blocks(a: Block, b: Block, rules: Rules) -> Found:
    """Compare record `i` of each. Differences get the numbers in A's index."""
    found, differs = Found(), np.zeros(len(a), bool)
    for name, left, right in _paired(a, b, rules.model):
        one = _Field(name, len(a), rules)
        one.run(left, right)
        differs |= one.differs
        found.differences += (replace(d, index=int(a.index[d.index])) for d in one.differences)
        if one.totals != FieldTotals():
            found.fields[name] = one.totals
    found.differing = int(np.count_nonzero(differs))
    return found


def _compare_opaque(a: Batch, b: Batch, rules: Rules) -> Found:
    """Records that are not tensors are equal only as bytes."""
    records = np.union1d(a.broken, b.broken).tolist()
    if not (isinstance(a, RecordBatch) and isinstance(b, RecordBatch)):
        message = f"only {'B' if len(a.broken) else 'A'} holds tensors here"
        worded = [Difference(record, None, "bytes", message) for record in records[: rules.limit]]
        return Found(len(records), worded)
    differing = [record for record in records if bytes(a.data[record]) != bytes(b.data[record])]
    found = Found(len(differing))
    for record in islice(differing, rules.limit):
        x, y = (np.frombuffer(batch.data[record], np.uint8) for batch in (a, b))
        shared = min(len(x), len(y))
        at = int(np.append(x[:shared] != y[:shared], True).argmax())
        sizes = f"; it has {plural(len(x), 'byte')} in A, {len(y):,} in B" * (len(x) != len(y))
        message = f"the bytes differ from there on{sizes}"
        found.differences.append(Difference(record, None, "bytes", message, [at]))
    return found


def compare_batches(a: Batch, b: Batch, rules: Rules) -> Found:
    """Compare record `i` of each. Records that are the same bytes are not even parsed."""
    found = Found()
    stored = [np.frombuffer(x.data.payload, np.uint8) for x in (a, b) if isinstance(x, RecordBatch)]
    if len(stored) == 2 and same_bytes(*stored):
        return found
    if len(a.broken) or len(b.broken):
        found = _compare_opaque(a, b, rules)
    owners = np.full(len(b), -1)
    for number, group in enumerate(b.groups):
        owners[group.index] = number
    for group in a.groups:
        partners = owners[group.index]
        for number in np.flatnonzero(np.bincount(partners + 1)[1:]).tolist():
            index = group.index[partners == number]
            left, right = (_part(block, index) for block in (group, b.groups[number]))
            found.merge(compare_blocks(left, right, rules), 0, rules.limit)
    return found


def _part(block: Block, index: Ints) -> Block:
    own = np.searchsorted(block.index, index)
    return Block({name: _select(column, own) for name, column in block.columns.items()}, index)

"""SelectedRows: some rows of a table, by id. It also serves as a sparse table that grows."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lodtool.errors import DataError, Finding, UsageError, plural
from lodtool.model import dtypes
from lodtool.model.arrays import Array, Ints
from lodtool.model.dtypes import DType
from lodtool.model.tensor import LoDTensor

_INT64 = range(-(1 << 63), 1 << 63)
# New ids wait in a dict, and join the sorted ones once they are this many and a quarter of all.
_RECENT_IDS = 4096


class SelectedRows:
    """Row `i` of `values` belongs to id `rows[i]` of a table with `height` rows.

    Value rows past the last id are capacity, which `index` and `get` hand out to new ids when they
    may `grow`. Both are safe from many threads, and both find the first row of an id that repeats.
    """

    __slots__ = ("_count", "_ids", "_lock", "_recent", "_sorted", "height", "values")
    height: int
    values: Array

    def __init__(self, rows: npt.ArrayLike, height: int, values: npt.ArrayLike) -> None:
        ids = _as_ids(rows)
        if ids.ndim != 1:
            raise DataError(f"the ids must be a flat list, but their shape is {list(ids.shape)}")
        self._adopt(ids, _as_int64(height, "the height"), LoDTensor(values).data)
        self.require_valid()

    @classmethod
    def wrap(cls, rows: Ints, height: int, values: Array) -> SelectedRows:
        """Build a table from parts that already have the right types, with no checks."""
        table = cls.__new__(cls)
        table._adopt(rows, height, values)
        return table

    def _adopt(self, rows: Ints, height: int, values: Array) -> None:
        self.height, self.values = height, values
        self._ids, self._count = rows, len(rows)
        self._lock = threading.Lock()
        self._sorted: tuple[Ints, Ints] | None = None
        self._recent: dict[int, int] = {}

    @property
    def rows(self) -> Ints:
        """The ids so far. Read-only, since look-ups rely on them."""
        with self._lock:
            rows = self._ids[: self._count]
        rows.flags.writeable = False
        return rows

    @property
    def capacity(self) -> int:
        """The number of value rows, used or not."""
        return len(self.values) if self.values.ndim else 0

    @property
    def complete_shape(self) -> tuple[int, ...]:
        return (self.height, *self.values.shape[1:])

    def require_valid(self) -> None:
        """Raise `DataError` unless every id has a value row."""
        for fault in errors(self.rows, self.values.shape):
            raise fault.to_error()

    def __contains__(self, id: object) -> bool:
        if not isinstance(id, int | np.integer) or int(id) not in _INT64:
            return False
        with self._lock:
            return self._find(int(id)) >= 0

    def index(self, id: int, grow: bool = False, test: bool = False) -> int:
        """The value row of an id. An unknown one is an error, or -1 in `test` mode.

        With `grow`, and outside `test` mode, it takes the next free row.
        """
        id = _as_int64(id, "an id")
        with self._lock:
            at = self._find(id)
            return at if at >= 0 or test else self._append([id], grow)

    def indexes(self, ids: npt.ArrayLike, grow: bool = False, test: bool = False) -> Ints:
        """`index` for an array of ids. If they do not all fit, the table stays as it was."""
        wanted = _as_ids(ids)
        # Ids in order are found several times faster, since neighbours share their searches' paths.
        order = np.argsort(wanted, axis=None)
        ascending, found = wanted.reshape(-1)[order], np.full(wanted.size, -1)
        with self._lock:
            keys, places = self._lookup()
            if len(keys):
                at = np.minimum(keys.searchsorted(ascending), len(keys) - 1)
                found[order] = np.where(keys[at] == ascending, places[at], -1)
            missing = np.flatnonzero(found < 0)
            if missing.size and (self._recent or not test):
                others = wanted.reshape(-1)[missing].tolist()
                new = [id for id in dict.fromkeys(others) if id not in self._recent]
                if new and not test:
                    self._append(new, grow)
                found[missing] = [self._recent.get(id, -1) for id in others]
        return found.reshape(wanted.shape)

    def get(self, ids: npt.ArrayLike, grow: bool = False, test: bool = False) -> Array:
        """A copy of the ids' values. In `test` mode an unknown id reads as zeros."""
        self.require_valid()
        at = self.indexes(ids, grow, test)
        known = at >= 0
        if known.all():
            return self.values.take(at, axis=0)
        taken = np.zeros_like(self.values, shape=(*at.shape, *self.values.shape[1:]), order="C")
        taken[known] = self.values[at[known]]
        return taken

    def _lookup(self) -> tuple[Ints, Ints]:
        """All but the recent ids, ascending, and the row of each."""
        if self._sorted is None or len(self._recent) > max(_RECENT_IDS, self._count // 4):
            order = np.argsort(self._ids[: self._count], kind="stable")
            self._sorted, self._recent = (self._ids[order], order), {}
        return self._sorted

    def _find(self, id: int) -> int:
        keys, places = self._lookup()
        if id in self._recent:
            return self._recent[id]
        at = keys.searchsorted(id)
        return int(places[at]) if at < len(keys) and keys[at] == id else -1

    def _append(self, new: list[int], grow: bool) -> int:
        """Give the next free rows to these ids, and return the first."""
        if not grow:
            raise DataError(f"id {new[0]} is not in the table; grow=True adds it")
        start, stop = self._count, self._count + len(new)
        if stop > self.capacity:
            used = f"{start:,} of its {plural(self.capacity, 'value row')} are taken"
            raise DataError(f"the table is too full for {plural(len(new), 'new id')}: {used}")
        if stop > len(self._ids):
            self._ids = np.concatenate([self._ids[:start], np.empty(stop, np.int64)])
        self._ids[start:stop] = new
        self._recent.update(zip(new, range(start, stop), strict=True))
        self._count = stop
        return start

    def trimmed(self) -> SelectedRows:
        """The same table without its unused capacity. Values are shared."""
        self.require_valid()
        rows = self.rows
        return self.wrap(rows, self.height, self.values[: len(rows)])

    def to_dense(self) -> Array:
        """The whole table, of `complete_shape`. The rows of an id that repeats add up."""
        used = self.trimmed()
        if (outside := _outside(used.rows, self.height)).size:
            message = f"id {outside[0]} has no place in a dense table of height {self.height:,}"
            raise DataError(message, "rows")
        try:
            dense = np.zeros(self.complete_shape, self.values.dtype)
        except (MemoryError, ValueError):
            shape = list(self.complete_shape)
            raise UsageError(f"a dense table of the shape {shape} does not fit in memory") from None
        np.add.at(dense, used.rows, used.values)
        return dense

    @classmethod
    def merge(cls, shards: Iterable[SelectedRows], mixed_heights: bool = False) -> SelectedRows:
        """Join the shards of one table, in order, dropping their unused capacity.

        Their heights must agree, unless `mixed_heights` allows the largest to be taken.
        """
        used = [shard.trimmed() for shard in shards]
        described = [
            Shard(part.rows, part.height, dtypes.from_numpy(part.values.dtype), part.values.shape)
            for part in used
        ]
        rows, height = merge_ids(described, mixed_heights)
        return cls.wrap(rows, height, np.concatenate([part.values for part in used]))

    def __eq__(self, other: object) -> bool:
        """Tables are equal when they would be stored as the same bytes."""
        if not isinstance(other, SelectedRows):
            return NotImplemented
        return (
            self.height == other.height
            and np.array_equal(self.rows, other.rows)
            and LoDTensor.wrap(self.values, []) == LoDTensor.wrap(other.values, [])
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).wrap, (self.rows.copy(), self.height, self.values)

    def __repr__(self) -> str:
        rows = self.rows
        ids = ", ".join(map(str, rows[:8].tolist())) + ", ..." * (len(rows) > 8)
        values = f"{self.values.dtype}{list(self.values.shape)}"
        return f"SelectedRows({values}, height={self.height}, rows=[{ids}])"


Variable = LoDTensor | SelectedRows


def faults(rows: Ints, height: int, dims: Sequence[int]) -> list[Finding]:
    """Hold a table's ids against its height and the dims of its values: the `rows` rule."""
    found = errors(rows, dims)
    if height and (outside := _outside(rows, height)).size:
        message = f"{plural(len(outside), 'id')} outside the height of {height:,}"
        found.append(Finding("rows", f"it has {message}, such as {outside[0]}", severity="warning"))
    return found


def errors(rows: Ints, dims: Sequence[int]) -> list[Finding]:
    """Those of the `faults` that make a table unusable."""
    if not dims:
        return [Finding("rows", "the values are a scalar, which has no rows")]
    if dims[0] < len(rows):
        counts = f"{plural(len(rows), 'id')} but only {plural(dims[0], 'value row')}"
        return [Finding("rows", f"it has {counts}")]
    return []


class Shard(NamedTuple):
    """What merging needs to know of a table, which leaves its values unread."""

    rows: Ints
    height: int
    dtype: DType
    dims: Sequence[int]

    def describe(self, heights: bool) -> str:
        rows = f"{self.dtype.name} rows of the shape {list(self.dims[1:])}"
        return rows + f" and the height {self.height:,}" * heights


def merge_ids(shards: list[Shard], mixed_heights: bool) -> tuple[Ints, int]:
    """The ids and the height of the table that these are the shards of."""
    if not shards:
        raise UsageError("there are no tables to merge")
    kinds = list(dict.fromkeys(shard.describe(not mixed_heights) for shard in shards))
    if len(kinds) > 1:
        raise DataError(f"cannot merge a table of {kinds[0]} with one of {kinds[1]}", "schema")
    return np.concatenate([shard.rows for shard in shards]), max(shard.height for shard in shards)


def _outside(rows: Ints, height: int) -> Ints:
    return rows[(rows < 0) | (rows >= height)]


def _as_int64(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise DataError(f"{what} must be an integer, not {value!r}") from None
    if number not in _INT64:
        raise DataError(f"{what} must fit int64, and {number} does not")
    return number


def _as_ids(ids: npt.ArrayLike) -> Ints:
    """A copy as int64. A float or a larger integer would silently become another id."""
    try:
        array = np.asarray(ids)
    except ValueError:
        raise DataError("the ids are ragged") from None
    if array.size and (array.dtype.kind not in "iu" or int(array.max()) not in _INT64):
        raise DataError(f"ids must be integers that fit int64, and these are {array.dtype}")
    return array.astype(np.int64)

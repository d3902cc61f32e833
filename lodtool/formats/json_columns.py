"""Builds columns from parsed lines, which come a few at a time.

Parsed JSON takes ten times the memory of its text, and walking it is slow once it has left the
cache. So `add` only takes the lists apart, and the work in NumPy waits for `column`.
"""

import math
from collections import deque
from collections.abc import Sequence
from operator import countOf, itemgetter
from typing import Any

import numpy as np

from lodtool.errors import DataError
from lodtool.formats.json_values import FieldSpec, Seen, refuse, to_array
from lodtool.model import dtypes
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Column, Sparse
from lodtool.model.dtypes import INT64, UINT64, DType
from lodtool.model.ranges import to_offsets
from lodtool.model.rules import Level
from lodtool.model.tensor import LoDTensor
from lodtool.wire.shapes import require_shapes

# This many numbers are worth a conversion of their own.
_ENOUGH_NUMBERS = 2048
_EXACT_PARTS = itemgetter("dtype", "shape", "lod", "data")


def _unnest(lists: Sequence[Any], lengths: list[int], items: list[Any]) -> list[Any]:
    """Add the lists' lengths to `lengths` and their items to `items`, and return that."""
    if countOf(map(type, lists), list) < len(lists):
        raise refuse(next(one for one in lists if type(one) is not list), "a list")
    lengths += map(len, lists)
    deque(map(items.extend, lists), maxlen=0)
    return items


def _unnest_exactly(lists: Sequence[Any], size: int) -> list[Any]:
    lengths: list[int] = []
    items = _unnest(lists, lengths, [])
    if lengths.count(size) < len(lengths):
        wrong = next(length for length in lengths if length != size)
        raise DataError(f"found a list of {wrong} where {size} belong; see --field")
    return items


def _counts(lengths: list[int]) -> Ints:
    return to_array(lengths, INT64)


def _integers(items: list[Any], key: str) -> Ints:
    try:
        return to_array(items, UINT64).view(np.int64)
    except DataError:
        raise DataError(f'"{key}" must hold integers that are not negative') from None


class _Numbers:
    """Add numbers to `items`, and then call `settle`."""

    def __init__(self, dtype: DType, declared: bool = True, no_bools: bool = False) -> None:
        self.dtype = dtype
        self.items: list[Any] = []
        self._options = declared, no_bools
        self._arrays: list[Array] = []

    def settle(self, least: int = _ENOUGH_NUMBERS) -> None:
        if len(self.items) < least:
            return
        if self.dtype.kind == "complex":
            half = dtypes.BY_NAME[f"float{self.dtype.itemsize * 4}"]
            array = to_array(_unnest_exactly(self.items, 2), half).view(self.dtype.numpy)
        else:
            array = to_array(self.items, self.dtype, *self._options)
        self._arrays.append(array)
        self.items.clear()

    def array(self) -> Array:
        self.settle(0)
        return np.concatenate(self._arrays)


class PlainField:
    """A field of plain values: a sample each, or if `nested` a record's samples each."""

    def __init__(self, spec: FieldSpec, nested: bool, batch_size: int, no_bools: bool) -> None:
        assert spec.dtype is not None and spec.levels is not None
        self._spec, self._nested, self._batch_size = spec, nested, batch_size
        self._numbers = _Numbers(spec.dtype, spec.declared, no_bools)
        # A record's value with no list around it is a scalar.
        self._is_scalar = spec.levels < 0
        self._lengths: list[list[int]] = [[] for _ in range(nested + spec.levels)]
        self._row_lists: Sequence[int] | None = None if spec.declared else ()
        self._lines = 0

    def add(self, values: Sequence[Any]) -> None:
        self._lines += len(values)
        for lengths in self._lengths:
            values = _unnest(values, lengths, [])
        if self._row_lists is None and values:
            self._row_lists = self._lists_of_row(values[0])
        for size in self._row_lists or ():
            values = _unnest_exactly(values, size)
        self._numbers.items += values
        self._numbers.settle()

    def _lists_of_row(self, example: Any) -> Sequence[int]:
        row, depth = self._spec.row, Seen.of([example]).depth
        if depth - (self._numbers.dtype.kind == "complex") == 1 and row and all(row):
            return [math.prod(row)]  # A row may also come flat, as images often do.
        return () if row == (1,) else row

    def column(self) -> Column:
        dtype, values = self._numbers.dtype, self._numbers.array()
        if self._is_scalar:
            return Column(dtype, np.empty((self._lines, 0), np.int64), [], values)
        lengths = list(map(_counts, self._lengths))
        height = int(lengths[-1].sum()) if lengths else self._lines
        if self._nested:
            samples = lengths.pop(0)
        else:
            samples = np.diff(np.arange(0, self._lines, self._batch_size), append=self._lines)
        rows = values.reshape(height, *self._spec.row)
        return Column.from_tensor(LoDTensor.wrap(rows, [*map(to_offsets, lengths)]), samples, dtype)


def is_exact(value: Any) -> bool:
    """Whether this is a tensor in the form that `scan` prints by default."""
    return isinstance(value, dict) and value.keys() >= {"dtype", "shape", "data"}


class ExactField:
    """Tensors in `scan`'s default form, which must share a dtype, rank and level count."""

    def __init__(self) -> None:
        self._numbers: _Numbers | None = None
        self._sparse: Sparse | None = None
        self._ranks: list[int] = []
        self._dims: list[Any] = []
        self._depths: list[int] = []
        self._level_lengths: list[int] = []
        self._offsets: list[Any] = []
        self._sizes: list[int] = []

    def add(self, tensors: Sequence[Any]) -> None:
        if isinstance(tensors[0], dict) and "rows" in tensors[0]:
            tensors = [self._take_ids(tensors[0]), *tensors[1:]]
        try:
            names, shapes, lods, datas = zip(*map(_EXACT_PARTS, tensors), strict=True)
            if sum(map(len, tensors)) != 4 * len(tensors):
                raise KeyError
        except (KeyError, TypeError):
            message = 'expected an object of just "dtype", "shape", "lod" and "data"'
            raise DataError(message) from None
        numbers = self._numbers = self._numbers or _Numbers(dtypes.from_name(names[0]))
        if names.count(numbers.dtype.name) < len(names):
            raise DataError("the field's type changes")
        _unnest(shapes, self._ranks, self._dims)
        _unnest(_unnest(lods, self._depths, []), self._level_lengths, self._offsets)
        _unnest(datas, self._sizes, numbers.items)
        numbers.settle()

    def _take_ids(self, table: dict[str, Any]) -> dict[str, Any]:
        """Keep a SelectedRows' ids and height, and return its values as a tensor."""
        if table.keys() != {"dtype", "shape", "rows", "height", "data"}:
            keys = '"dtype", "shape", "rows", "height" and "data"'
            raise DataError(f"expected an object of just {keys}")
        try:
            numbers = _unnest([table["rows"]], [], [table["height"]])
            integers = to_array(numbers, INT64, declared=False)
        except DataError:
            raise DataError('"rows" and "height" must hold integers that fit int64') from None
        self._sparse = Sparse(integers[1:], int(integers[0]))
        return {key: table[key] for key in ("dtype", "shape", "data")} | {"lod": []}

    def column(self) -> Column:
        assert self._numbers
        count, rank, depth = len(self._ranks), self._ranks[0], self._depths[0]
        alike = self._ranks.count(rank) == self._depths.count(depth) == count
        if not alike or (self._sparse and count > 1):
            raise DataError("the field's type changes")
        dtype = self._numbers.dtype
        dims = np.asfortranarray(_integers(self._dims, "shape").reshape(count, rank))
        require_shapes(dtype, dims, _counts(self._sizes))
        offsets = Level(_integers(self._offsets, "lod"), to_offsets(_counts(self._level_lengths)))
        return Column(dtype, dims, offsets.dealt(depth), self._numbers.array(), self._sparse)

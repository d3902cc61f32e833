"""Columns to Arrow arrays and back. LoD offsets are list offsets, so no step is per sample."""

import math
from collections.abc import Sequence
from copy import copy
from functools import cache

import numpy as np
import pyarrow as pa

from lodtool import limits
from lodtool.errors import DataError
from lodtool.formats.arrow_layout import LAYOUT, Kind
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Column
from lodtool.model.dtypes import DType
from lodtool.model.ranges import as_bytes, take_ranges, to_offsets
from lodtool.model.rules import Level
from lodtool.model.tensor import LoDTensor
from lodtool.wire.shapes import doubtful_shapes
from lodtool.wire.tensors import make_desc

_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}
_STALE = f"if the column was changed on purpose, drop its metadata and the column {LAYOUT}"


@cache
def _float32_bits(dtype: DType) -> Array:
    """The float32 for each code of a narrow float. Unlike a cast, it tells the NaNs apart."""
    codes = np.arange(1 << 8 * dtype.itemsize, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        wide = codes.astype(f"u{dtype.itemsize}").view(dtype.numpy).astype(np.float32)
    digits, sign = _MANTISSA_BITS[dtype.name], codes >> (8 * dtype.itemsize - 1) << 31
    nans = sign | 0x7F80_0000 | (codes % (1 << digits)) << (23 - digits)
    return np.where(np.isnan(wide), nans, wide.view(np.uint32))


def _narrow(wide: Array, dtype: DType) -> tuple[Array, Array]:
    """Undo `_float32_bits`. Returns the values, and the places of those that the dtype lacks."""
    table, bits = _float32_bits(dtype), wide.view(np.uint32)
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype.numpy)
    codes = narrow.view(f"u{dtype.itemsize}")
    if (odd := np.flatnonzero(table[codes] != bits)).size:
        order = np.argsort(table)
        found = order.take(np.searchsorted(table[order], bits[odd]), mode="clip")
        codes[odd] = np.where(table[found] == bits[odd], found, codes[odd])
        odd = odd[(table[found] != bits[odd]) & ~np.isnan(wide[odd])]
    return narrow, odd


def numbers(values: Array) -> pa.Array:
    """Share a flat array's memory. `pa.array` would import pandas, which is slow to load."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else as_bytes(values)
    buffers = [None, pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _lists(items: pa.Array, offsets: Ints) -> pa.Array:
    return pa.LargeListArray.from_arrays(numbers(offsets), items)


def _rows(values: Array, kind: Kind, height: int) -> pa.Array:
    if kind.dtype.kind == "float" and kind.stored != kind.dtype:
        values = _float32_bits(kind.dtype)[values.view(f"u{values.itemsize}")]
    array = numbers(as_bytes(values).view(kind.stored.numpy))
    for axis, size in reversed(list(enumerate(kind.sizes))):
        # Parquet cannot hold a list whose size is fixed at 0.
        count = 0 if size else height * math.prod(kind.sizes[:axis])
        array = (
            pa.FixedSizeListArray.from_arrays(array, size)
            if size
            else _lists(array, np.zeros(count + 1, np.int64))
        )
    return array


def from_samples(tensor: LoDTensor, kind: Kind) -> pa.Array:
    """A value a sample."""
    array = _rows(tensor.data.reshape(-1), kind, tensor.height)
    for offsets in reversed(tensor.lod):
        array = _lists(array, offsets)
    return array


def from_records(column: Column, kind: Kind) -> pa.Array:
    """A struct of shape, LoD and flat data a record."""
    steps = np.arange(len(column) + 1)
    levels = [Level(np.empty(0, np.int64), np.zeros(1, np.int64)), *column.levels]
    lengths = np.concatenate([np.diff(level.bounds) for level in levels])
    # The column holds each level of all records together, and the table each record's levels.
    order = np.arange(len(lengths)).reshape(-1, len(column)).T.reshape(-1)
    offsets = np.concatenate([level.offsets for level in levels])
    offsets = take_ranges(offsets, to_offsets(lengths)[order], lengths[order])
    parts = {
        "shape": _lists(numbers(column.dims.reshape(-1)), steps * column.type.rank),
        "lod": _lists(
            _lists(numbers(offsets), to_offsets(lengths[order])), steps * len(levels[1:])
        ),
        "data": _lists(_rows(column.values, kind, len(column.values)), column.bounds),
    }
    return pa.StructArray.from_arrays(list(parts.values()), list(parts))


def to_numpy(array: pa.Array) -> Array:
    if not len(array):
        return np.empty(
            0, np.int64 if pa.types.is_null(array.type) else array.type.to_pandas_dtype()
        )
    buffer, stop = array.buffers()[1], array.offset + len(array)
    if pa.types.is_boolean(array.type):
        bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=stop, bitorder="little")
        return bits[array.offset :].view(bool)
    values = np.frombuffer(buffer, array.type.to_pandas_dtype(), stop)[array.offset :]
    return np.require(values, requirements=["ALIGNED", "WRITEABLE"])


class Cells:
    """Some rows of a column, opened a level of lists at a time. Errors name the table's row."""

    def __init__(self, array: pa.Array, name: str, first_row: int) -> None:
        self._name = name
        self._first_row = first_row
        self._cuts: tuple[Ints, ...] = ()
        self._enter(array)

    def fault(self, item: int, found: str) -> DataError:
        for offsets in reversed(self._cuts):
            item = int(np.searchsorted(offsets, item, "right")) - 1
        return DataError(
            f"row {self._first_row + item} of column {self._name} has {found}", "tensor"
        )

    def _enter(self, array: pa.Array) -> None:
        while isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
            plain = isinstance(array, pa.ExtensionArray)
            array = array.storage if plain else array.dictionary_decode()
        self._array = array
        if array.null_count:
            first = 0 if array.null_count == len(array) else to_numpy(array.is_null()).argmax()
            raise self.fault(int(first), "a null, which a tensor cannot hold; fill or filter it")

    def part(self, name: str) -> "Cells":
        return Cells(self._array.field(name), self._name, self._first_row)

    def unnest(self, size: int | None = None) -> Ints:
        """Go down to the lists' items, and return the offsets. Each list must have any `size`."""
        array = self._array
        offsets: Ints
        if isinstance(array, pa.FixedSizeListArray):
            step = array.type.list_size
            offsets = np.arange(len(array) + 1) * step
            items = array.values.slice(array.offset * step, offsets[-1])
        elif not len(array):
            offsets, items = np.zeros(1, np.int64), array.values.slice(0, 0)
        elif isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
            offsets, items = to_offsets(to_numpy(array.sizes)), array.flatten()
        else:
            stated = to_numpy(array.offsets).astype(np.int64)
            offsets, items = stated - stated[0], array.values[stated[0] : stated[-1]]
        if size is not None and (wrong := np.flatnonzero(np.diff(offsets) != size)).size:
            found = offsets[wrong[0] + 1] - offsets[wrong[0]]
            raise self.fault(int(wrong[0]), f"a list of {found} where {size} belong; {_STALE}")
        self._cuts = (*self._cuts, offsets)
        self._enter(items)
        return offsets

    def integers(self) -> Ints:
        integers: Ints = to_numpy(self._array).astype(np.int64, copy=False)
        return integers

    def values(self, kind: Kind) -> Array:
        """Everything below the LoD levels, flat."""
        for size in kind.sizes:
            self.unnest(size)
        values = to_numpy(self._array)
        if kind.dtype.kind != "float" or values.itemsize == kind.dtype.itemsize:
            return values.view(kind.dtype.numpy)
        narrow, lost = _narrow(values, kind.dtype)
        if lost.size:
            raise self.fault(
                int(lost[0]), f"{values[lost[0]]!s}, not a {kind.dtype.name}; {_STALE}"
            )
        return narrow


def to_samples(cells: Cells, kind: Kind, samples: Ints) -> Column:
    """Records of that many rows each."""
    rows = copy(cells)
    levels = [cells.unnest() for _ in range(kind.levels)]
    height = int(levels[-1][-1] if levels else samples.sum())
    if not all(kind.row):
        make_desc(kind.dtype, (height, *kind.row))
    tensor = LoDTensor.wrap(cells.values(kind).reshape(height, *kind.row), levels)
    column = Column.from_tensor(tensor, samples, kind.dtype)
    for level in column.levels[1:]:
        if (bare := np.flatnonzero(np.diff(level.bounds) < 2)).size:
            found = (
                "no innermost list, and a LoD needs one in each record; try a larger --batch-size"
            )
            raise rows.fault(int(samples[: bare[0]].sum()), found)
    return column


def shape_changes(cells: Cells) -> Array:
    """Whether each row of whole tensors, after the first, has a new rank or level count."""
    ranks, depths = (np.diff(cells.part(name).unnest()) for name in ("shape", "lod"))
    changes: Array = (ranks[1:] != ranks[:-1]) | (depths[1:] != depths[:-1])
    return changes


def to_records(cells: Cells, kind: Kind) -> Column:
    """A record a row. The rows must share a rank and a level count."""
    shapes, lods, data = map(cells.part, ("shape", "lod", "data"))
    rank, depth, sizes = int(shapes.unnest()[1]), int(lods.unnest()[1]), np.diff(data.unnest())
    dims = shapes.integers().reshape(len(sizes), rank)
    for row in doubtful_shapes(dims, sizes):
        _require_shape(cells, row, kind.dtype, dims[row].tolist(), int(sizes[row]))
    if depth > limits.MAX_LEVELS:
        raise cells.fault(0, f"{depth:,} LoD levels, but the limit is {limits.MAX_LEVELS}")
    bounds = lods.unnest()
    levels = Level(lods.integers(), bounds).dealt(depth)
    return Column(kind.dtype, dims, levels, data.values(kind))


def _require_shape(cells: Cells, row: int, dtype: DType, dims: Sequence[int], size: int) -> None:
    try:
        fits = make_desc(dtype, dims).nbytes == size * dtype.itemsize
    except DataError as error:
        raise cells.fault(row, f"a bad shape: {error.message}") from None
    if not fits:
        raise cells.fault(row, f"the shape {dims} but {size:,} values")

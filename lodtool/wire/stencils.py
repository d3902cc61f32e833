"""Tables of ready-made headers, by which a field of many records is read or written at once.

A short tensor with no LoD, or with one sequence, has headers that follow from its height alone.
Datasets of a sample a record hold little else. Headers that match are sound, and so is their LoD;
any others are for a parser to judge.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lodtool.errors import DataError
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Column
from lodtool.model.dtypes import DType
from lodtool.model.ranges import windows
from lodtool.model.schema import FieldType
from lodtool.wire.tensors import TensorLayout
from lodtool.wire.values import encode_headers

# Below this, a height is one byte of the TensorDesc.
_HEIGHTS = 128


class Stencil(NamedTuple):
    type: FieldType
    row: tuple[int, ...]
    headers: Array
    """All that comes before the elements, as one item for each height."""
    height_at: int
    sizes: Ints
    """Of the whole tensor, for each height."""

    def match(self, data: Array, at: Ints) -> Ints | None:
        """The heights of the tensors at these positions, if all have this stencil's headers."""
        try:
            heights = data[self.height_at :].take(at).astype(np.int64)
            found = windows(data, self.headers.itemsize)[at]
        except IndexError:
            return None
        expected = self.headers.take(heights, mode="clip").tobytes()
        # Unlike `==`, this is one memcmp.
        return heights if expected.startswith(found.data) else None


def stencil_for(example: TensorLayout) -> Stencil | None:
    """The stencil of tensors like this one, if they can have one."""
    levels, (dtype, dims, _), _ = example
    if not dims or dims[0] >= _HEIGHTS or (levels and [size for _, size in levels] != [16]):
        return None
    return _cut(dtype, dims[1:], len(levels))


def stencil_of(column: Column) -> Stencil | None:
    """The stencil that all of a column's tensors fit, if there is one."""
    dims, count = column.dims, len(column)
    if not dims.size or len(column.levels) > 1 or dims[:, 0].max() >= _HEIGHTS:
        return None
    for offsets, bounds in column.levels:
        if len(offsets) != 2 * count or np.count_nonzero(bounds[1:] - bounds[:-1] != 2):
            return None
        if np.count_nonzero(offsets[0::2] | (offsets[1::2] ^ dims[:, 0])):
            return None
    row = column.row
    return None if row is None else _cut(column.dtype, row, len(column.levels))


@lru_cache(maxsize=1024)
def _cut(dtype: DType, row: tuple[int, ...], levels: int) -> Stencil | None:
    def encode(height: int) -> Array:
        pieces = encode_headers([np.array([0, height])] * levels, dtype, (height, *row))
        return np.frombuffer(b"".join(pieces), np.uint8)

    try:
        lowest, highest = encode(0), encode(_HEIGHTS - 1)
    except DataError:
        return None
    heights, varying = np.arange(_HEIGHTS), lowest != highest
    headers = np.where(varying, heights[:, None], lowest).astype(np.uint8)
    return Stencil(
        FieldType(dtype, 1 + len(row), levels),
        row,
        headers.view(f"V{len(lowest)}").reshape(-1),
        int(varying.argmax()),
        len(lowest) + heights * math.prod(row) * dtype.itemsize,
    )

"""Holds shapes that a file states apart from its values against the numbers of those values."""

import numpy as np

from lodtool.errors import DataError
from lodtool.model.arrays import Ints
from lodtool.model.dtypes import DType
from lodtool.wire.tensors import make_desc


def doubtful_shapes(dims: Ints, sizes: Ints) -> list[int]:
    """The rows of `dims` that need an exact check. The first stands for the rank of all."""
    doubtful = (dims < 1).any(axis=1) | (dims.prod(axis=1, dtype=np.float64) != sizes)
    return [0, *np.flatnonzero(doubtful).tolist()]


def require_shapes(dtype: DType, dims: Ints, sizes: Ints) -> None:
    """Each row of `dims` must be within the limits, and have its size's number of elements."""
    for at in doubtful_shapes(dims, sizes):
        shape, size = dims[at].tolist(), int(sizes[at])
        if make_desc(dtype, shape).nbytes != size * dtype.itemsize:
            raise DataError(f"the shape {shape} does not match {size:,} values")

"""LoDTensor objects to and from the tensor stream, whose layout `wire.tensors` defines."""

from collections.abc import Sequence

import numpy as np

from lodtool.model import dtypes
from lodtool.model.arrays import Ints
from lodtool.model.dtypes import DType
from lodtool.model.ranges import as_bytes
from lodtool.model.tensor import LoDTensor
from lodtool.wire.tensors import (
    LEVEL_HEADER,
    Buffer,
    TensorLayout,
    encode_data_header,
    encode_lod_header,
    parse_record,
)


def load_tensor(data: Buffer, layout: TensorLayout) -> LoDTensor:
    """Copy a tensor out of its buffer."""
    dtype, dims, nbytes = layout.desc
    values = np.frombuffer(data, dtype.numpy, nbytes // dtype.itemsize, layout.start)
    levels = [np.frombuffer(data, np.int64, size // 8, at).copy() for at, size in layout.levels]
    return LoDTensor.wrap(values.reshape(dims).copy(), levels)


def decode_record(data: Buffer) -> tuple[LoDTensor, ...]:
    return tuple(load_tensor(data, layout) for layout in parse_record(data, 0, len(data)))


def encode_headers(levels: Sequence[Ints], dtype: DType, dims: tuple[int, ...]) -> list[Buffer]:
    """All of a LoDTensor's stream before its elements. The LoD is written as it is."""
    pieces: list[Buffer] = [encode_lod_header(len(levels))]
    for level in levels:
        pieces += LEVEL_HEADER.pack(level.nbytes), level.tobytes()
    return [*pieces, encode_data_header(dtype, dims)]


def encode_tensor(tensor: LoDTensor, dtype: DType | None = None) -> list[Buffer]:
    """A LoDTensor's stream, as pieces to join."""
    data = tensor.data
    headers = encode_headers(tensor.lod, dtype or dtypes.from_numpy(data.dtype), data.shape)
    return [*headers, as_bytes(data).data]

"""The tensor stream, one record at a time.

This is the plain parser: the definition of what is readable, and the source of every message about
what is not. `wire.lockstep` reads many records at once and is held equal to it.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Protocol

from lodtool import limits
from lodtool.errors import DataError, plural
from lodtool.model import dtypes
from lodtool.model.dtypes import DType
from lodtool.model.schema import FieldType
from lodtool.wire.records import U32

LOD_HEADER = struct.Struct("<IQ")  # Version, level count.
LEVEL_HEADER = struct.Struct("<Q")  # Size in bytes.
DATA_HEADER = struct.Struct("<Ii")  # Version, size of the TensorDesc.
DTYPE_TAG, DIM_TAG, PACKED_DIMS_TAG = 0x08, 0x10, 0x12
SMALLEST_TENSOR = LOD_HEADER.size + DATA_HEADER.size + 2

Buffer = bytes | memoryview


class Sliceable(Protocol):
    """A buffer, or a view that reads a file's bytes only when they are asked for."""

    def __getitem__(self, part: slice, /) -> Buffer: ...


class Desc(NamedTuple):
    dtype: DType
    dims: tuple[int, ...]
    nbytes: int


class TensorLayout(NamedTuple):
    """Where a LoDTensor's parts lie in a buffer."""

    levels: list[tuple[int, int]]
    """The start and the size in bytes of each level's offsets."""
    desc: Desc
    start: int
    """Of the elements."""

    @property
    def stop(self) -> int:
        return self.start + self.desc.nbytes

    @property
    def type(self) -> FieldType:
        return FieldType(self.desc.dtype, len(self.desc.dims), len(self.levels))


def _fault(message: str) -> DataError:
    return DataError(message, "tensor")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, at + index + 1
    raise _fault("the TensorDesc ends inside a number")


def _desc_fields(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the tag and value of each varint field. Packed dims come out as unpacked ones."""
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        if tag < 8 or tag & 7 not in (0, 1, 2, 5):
            raise _fault("the TensorDesc is not a protobuf message")
        if tag & 7 in (1, 5):
            at += 8 if tag & 7 == 1 else 4
            continue
        value, at = _read_varint(data, at)
        if tag & 7 == 0:
            yield tag, value
            continue
        packed, inner, at = data[at : at + value], 0, at + value
        while tag == PACKED_DIMS_TAG and inner < len(packed):
            value, inner = _read_varint(packed, inner)
            yield DIM_TAG, value
    if at > len(data):
        raise _fault("the TensorDesc ends inside a field")


@lru_cache(maxsize=1024)
def decode_desc(data: bytes) -> Desc:
    code, dims = None, []
    for tag, value in _desc_fields(data):
        if tag == DTYPE_TAG:
            code = value
        elif tag == DIM_TAG:
            dims.append(value - (value >> 63 << 64))
    if code is None:
        raise _fault("the TensorDesc has no dtype")
    if code not in dtypes.BY_ID:
        raise _fault(f"{code} is not the id of a tensor dtype")
    return make_desc(dtypes.BY_ID[code], dims)


def make_desc(dtype: DType, dims: Sequence[int]) -> Desc:
    """Hold a shape against the limits."""
    if len(dims) > limits.MAX_RANK:
        raise _fault(f"the tensor has {len(dims)} dims, but Paddle allows {limits.MAX_RANK}")
    if min(dims, default=0) < 0:
        raise _fault(f"the shape {list(dims)} has a negative dim")
    elements = math.prod(dims)
    if not elements and math.prod(filter(None, dims)) > limits.MAX_EMPTY_ELEMENTS:
        limit = f"{limits.MAX_EMPTY_ELEMENTS:,}"
        raise _fault(f"the other dims of the empty shape {list(dims)} multiply to over {limit}")
    return Desc(dtype, tuple(dims), elements * dtype.itemsize)


def need(size: int, at: int, stop: int, what: str) -> int:
    """Where `size` bytes from `at` end, which must be by `stop`."""
    if size > stop - at:
        raise _fault(f"{what} needs {plural(size, 'byte')} but {stop - at:,} remain")
    return at + size


def parse_data_header(data: Sliceable, at: int, stop: int) -> tuple[Desc, int]:
    """Read a Tensor's version and TensorDesc. Returns them and where the elements start."""
    start = need(DATA_HEADER.size, at, stop, "the tensor's header")
    version, size = DATA_HEADER.unpack(data[at:start])
    if version:
        raise _fault(f"the tensor's version is {version}, not 0")
    if not 0 <= size <= limits.MAX_DESC_BYTES:
        raise _fault(f"the TensorDesc states a size of {size:,} bytes")
    at = need(size, start, stop, "the TensorDesc")
    desc = decode_desc(bytes(data[start:at]))
    if desc.nbytes > stop - at:
        need(desc.nbytes, at, stop, f"the data of {desc.dtype.name} {list(desc.dims)}")
    return desc, at


def parse_tensor(data: Sliceable, at: int, stop: int) -> TensorLayout:
    """Find the parts of the LoDTensor at `data[at]`, which must end by `stop`."""
    start = need(LOD_HEADER.size, at, stop, "the LoDTensor's header")
    version, count = LOD_HEADER.unpack(data[at:start])
    if version:
        raise _fault(f"the LoDTensor's version is {version}, not 0")
    if count > limits.MAX_LEVELS:
        raise _fault(f"the LoD states {count:,} levels, over the limit of {limits.MAX_LEVELS}")
    at, levels = start, []
    for _ in range(count):
        start = need(LEVEL_HEADER.size, at, stop, "a LoD level's size")
        (size,) = LEVEL_HEADER.unpack(data[at:start])
        if size % 8:
            raise _fault(f"a LoD level has {size:,} bytes, which is not a multiple of 8")
        at = need(size, start, stop, "a LoD level")
        levels.append((start, size))
    desc, start = parse_data_header(data, at, stop)
    return TensorLayout(levels, desc, start)


def parse_record(data: Buffer, at: int, stop: int) -> list[TensorLayout]:
    """Find the tensors of the record `data[at:stop]`."""
    start = need(U32.size, at, stop, "the record's tensor count")
    (count,) = U32.unpack_from(data, at)
    if count > limits.MAX_FIELDS:
        raise _fault(
            f"the record states {count:,} tensors, over the limit of {limits.MAX_FIELDS:,}"
        )
    at, layouts = start, []
    for number in range(count):
        try:
            _, desc, at = layout = parse_tensor(data, at, stop)
        except DataError as error:
            raise error.at(field=f"f{number}") from None
        layouts.append(layout)
        at += desc.nbytes
    if at != stop:
        raise _fault(f"the record has {plural(stop - at, 'byte')} left after its last tensor")
    return layouts


@lru_cache(maxsize=4096)
def encode_data_header(dtype: DType, dims: tuple[int, ...]) -> bytes:
    """A Tensor's version and TensorDesc, as Paddle writes them."""
    desc = bytearray([DTYPE_TAG, dtype.id])
    for dim in make_desc(dtype, dims).dims:
        desc.append(DIM_TAG)
        while dim > 0x7F:
            desc.append(dim & 0x7F | 0x80)
            dim >>= 7
        desc.append(dim)
    return DATA_HEADER.pack(0, len(desc)) + desc


def encode_lod_header(levels: int) -> bytes:
    if levels > limits.MAX_LEVELS:
        raise _fault(f"the LoD has {levels:,} levels, over the limit of {limits.MAX_LEVELS}")
    return LOD_HEADER.pack(0, levels)


def encode_count(fields: int) -> bytes:
    if fields > limits.MAX_FIELDS:
        raise _fault(f"the record has {fields:,} fields, over the limit of {limits.MAX_FIELDS:,}")
    return U32.pack(fields)


def guess_record(data: bytes, signature: bytes) -> int | None:
    """Where in `data` a framed record that opens with `signature` seems to start."""
    at = U32.size - 1
    while (at := data.find(signature, at + 1)) >= 0:
        (size,) = U32.unpack_from(data, at - U32.size)
        if size >= SMALLEST_TENSOR:
            # A `struct.error` means that the headers are sound as far as `data` goes.
            with suppress(DataError):
                with suppress(struct.error):
                    parse_tensor(data, at + U32.size, at + size)
                return at - U32.size
    return None

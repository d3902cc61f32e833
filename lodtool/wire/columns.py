"""Columns to framed records: the inverse of `wire.lockstep`."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.ranges import as_bytes, interleave, to_offsets, windows
from lodtool.wire import tensors
from lodtool.wire.records import U32, Records, pack_length
from lodtool.wire.stencils import stencil_of

Piece = tuple[Array, Ints, Ints] | bytes


def encode_columns(columns: Collection[Column], count: int) -> Records:
    """Encode `count` records with these fields. LoDs are written as they are."""
    pieces: list[Piece] = [bytes(U32.size) + tensors.encode_count(len(columns))]
    for column in columns:
        bounds = column.bounds * column.dtype.itemsize
        pieces += *_headers(column), (as_bytes(column.values), bounds[:-1], np.diff(bounds))
    data, bounds = interleave(pieces, count)
    if count:
        lengths = np.diff(bounds) - U32.size
        pack_length(int(lengths.max()))
        windows(data, U32.size)[bounds[:-1]] = lengths.astype("<u4").view("V4")
    return Records(data.data, bounds.tolist())


def _headers(column: Column) -> Iterator[Piece]:
    """All that comes before the elements."""
    if stencil := stencil_of(column):
        width = stencil.headers.itemsize
        yield as_bytes(stencil.headers), column.heights * width, np.full(len(column), width)
        return
    yield tensors.encode_lod_header(len(column.levels))
    for offsets, bounds in column.levels:
        sizes = np.diff(bounds) * 8
        yield _words(sizes)
        yield as_bytes(offsets), bounds[:-1] * 8, sizes
    yield _data_headers(column)


def _words(values: Ints) -> Piece:
    if len(values) and (values == values[0]).all():
        return values[:1].tobytes()
    return as_bytes(values), np.arange(len(values)) * 8, np.full(len(values), 8)


def _data_headers(column: Column) -> Piece:
    """Encode each distinct shape once."""
    dims = column.dims
    if not len(dims):
        return b""
    varying = [axis for axis in dims.T if np.count_nonzero(axis != axis[0])]
    if not varying:
        return tensors.encode_data_header(column.dtype, tuple(dims[0].tolist()))
    if len(varying) == 1 and varying[0].max() < 4 * len(dims):
        # Small heights are their own keys, which saves a sort.
        which = varying[0]
        examples = np.full(which.max() + 1, -1)
        examples[which] = np.arange(len(which))
    else:
        keys = np.ascontiguousarray(dims).view(f"V{dims[0].nbytes}") if varying[1:] else varying[0]
        _, examples, which = np.unique(keys, return_index=True, return_inverse=True)
    used = np.flatnonzero(examples >= 0)
    headers = [
        tensors.encode_data_header(column.dtype, tuple(d)) for d in dims[examples[used]].tolist()
    ]
    sizes = np.zeros(len(examples), np.int64)
    sizes[used], which = [len(header) for header in headers], which.reshape(-1)
    return np.frombuffer(b"".join(headers), np.uint8), to_offsets(sizes)[which], sizes[which]


def encode_blocks(blocks: Sequence[Block]) -> Records:
    """Encode consecutive blocks, refusing an invalid LoD."""
    parts = []
    for block in blocks:
        block.require_valid()
        parts.append(encode_columns(block.columns.values(), len(block)))
    return parts[0] if len(parts) == 1 else Records.join(r for part in parts for r in part)

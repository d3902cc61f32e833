"""Columns to JSON Lines, with no Python step for each record.

orjson prints a whole column's numbers at once. The commas in that text mark where each number
ends, and ragged copies then assemble the lines around them.
"""

from binascii import b2a_base64
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import orjson

from lodtool.errors import DataError
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import DType
from lodtool.model.ranges import interleave, to_offsets
from lodtool.wire.records import Records

# What `interleave` puts together: one JSON value for each of several items.
Cells = list[tuple[Array, Ints, Ints] | bytes]
# A line that no JSON parser accepts, which tells the next command in a pipe that this one failed.
UNFINISHED = b'{"unfinished":'
# From this many numbers a list, a call to orjson for each list is cheaper than finding the commas.
_LONG_LIST = 100
PIECE_VALUES = 1 << 18
_NON_FINITE = (b'"-Infinity"', b'"NaN"', b'"Infinity"')


def _dumps(values: Array) -> bytes:
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    if values.dtype.kind != "f" or b"n" not in text:
        return text
    odd = values[~np.isfinite(values)]
    pieces = [b""] * (2 * len(odd) + 1)
    pieces[0::2] = text.split(b"null")
    pieces[1::2] = [_NON_FINITE[kind] for kind in (1 + (odd > 0) - (odd < 0)).tolist()]
    return b"".join(pieces)


@cache
def _decimals(dtype: np.dtype[Any]) -> tuple[Array, Array]:
    size = 1 << 8 * dtype.itemsize
    return np.zeros(size), np.zeros(size, bool)


def _shortest(values: Array) -> Array:
    """For 8- and 16-bit floats, the float64s with the fewest digits that round back to them."""
    table, known = _decimals(values.dtype)
    codes = values.view(f"u{values.itemsize}")
    wanted = np.zeros_like(known)
    wanted[codes] = True
    new = np.flatnonzero(wanted & ~known).astype(codes.dtype)
    with np.errstate(all="ignore"):
        best = new.view(values.dtype).astype(np.float64)
        exact = best.tolist()
        for digits in range(5, 0, -1):
            rounded = np.array([float(f"{number:.{digits}g}") for number in exact])
            best = np.where(rounded.astype(values.dtype).view(codes.dtype) == new, rounded, best)
    table[new], known[new] = best, True
    printable: Array = table[codes]
    return printable


def _printable(values: Array, dtype: DType) -> Array:
    values = np.ascontiguousarray(values)
    if dtype.kind == "complex":
        return values.view(values.real.dtype)
    if dtype.kind == "bool":
        return values.view(np.uint8).astype(bool)
    return _shortest(values) if dtype.kind == "float" and dtype.itemsize < 4 else values


def _numbers(values: Array) -> tuple[Array, Ints]:
    """The numbers as text, and where each starts. One byte of punctuation follows each."""
    text = np.frombuffer(_dumps(values), np.uint8)
    starts = np.empty(len(values) + 1, np.int64)
    starts[1:-1] = np.flatnonzero(text == ord(",")) + 1
    starts[-1], starts[0] = len(text), 1
    return text, starts


def _bracket(text: Array, starts: Ints, offsets: Ints) -> Cells:
    edges = starts[offsets]
    return [b"[", (text, edges[:-1], np.maximum(np.diff(edges) - 1, 0)), b"]"]


def _lists(values: Array, offsets: Ints) -> Cells:
    """A JSON list for each range of numbers."""
    if len(values) < _LONG_LIST * (len(offsets) - 1):
        return _bracket(*_numbers(values), offsets)
    texts = [_dumps(values[start:stop]) for start, stop in pairwise(offsets.tolist())]
    sizes = np.array([len(text) for text in texts], np.int64)
    return [(np.frombuffer(b"".join(texts), np.uint8), to_offsets(sizes)[:-1], sizes)]


def _nest(column: Column, cuts: list[Ints]) -> Cells:
    """Group the column's values by each of `cuts` in turn, innermost first."""
    values = _printable(column.values, column.dtype)
    if column.dtype.kind == "complex":
        cuts = [np.arange(0, len(values) + 1, 2), *cuts]
    if not cuts:
        text, starts = _numbers(values)
        return [(text, starts[:-1], np.diff(starts) - 1)]
    cells = _lists(values, cuts[0])
    for inner, offsets in pairwise(cuts):
        cells = _bracket(*interleave([*cells, b","], len(inner) - 1), offsets)
    return cells


def _exact_head(column: Column) -> Cells:
    """All that comes before the values."""
    rank = column.type.rank
    cells: Cells = [b'{"dtype":"%s","shape":' % column.dtype.name.encode()]
    if (column.dims == column.dims[0]).all():
        cells.append(orjson.dumps(column.dims[0].tolist()))
    else:
        cells += _lists(column.dims.flatten(), np.arange(len(column) + 1) * rank)
    if column.sparse:
        rows, height = column.sparse
        return [*cells, b',"rows":%s,"height":%d,"data":' % (_dumps(rows), height)]
    cells.append(b',"lod":[')
    for number, (offsets, bounds) in enumerate(column.levels):
        cells += [b"," * bool(number), *_lists(offsets.view(np.uint64), bounds)]
    return [*cells, b'],"data":']


def _exact(column: Column) -> Cells:
    return [*_exact_head(column), *_nest(column, [column.bounds]), b"}"]


def _drops_last_dim(column: Column) -> Array:
    return column.dims[:, 1] == 1 if column.type.rank == 2 else np.zeros(len(column), bool)


def _nested(column: Column, by_record: bool) -> Cells:
    dims = column.dims[:, :1] if _drops_last_dim(column)[0] else column.dims
    cuts = [
        to_offsets(np.repeat(dims[:, axis], dims[:, :axis].prod(axis=1)))
        for axis in range(dims.shape[1] - 1, 0, -1)
    ]
    cuts += reversed(column.merged_lod())
    if by_record and column.type.rank:
        cuts.append(to_offsets(column.samples))
    return _nest(column, cuts)


def _lines(fields: dict[str, Cells], count: int) -> bytes:
    cells: Cells = [b"{"]
    for number, (name, value) in enumerate(fields.items()):
        for cell in [b"," * bool(number) + _key(name), *value]:
            last = cells[-1]
            if isinstance(cell, bytes) and isinstance(last, bytes):
                cells[-1] = last + cell
            else:
                cells.append(cell)
    return interleave([*cells, b"}\n"], count)[0].tobytes()


@cache
def _key(name: str) -> bytes:
    import json  # Unlike orjson, it escapes every control character that a terminal obeys.

    return json.dumps(name, ensure_ascii=not name.isprintable()).encode() + b":"


def exact_lines(block: Block) -> bytes:
    """A record a line, with all that is needed to write the same bytes again."""
    return _lines({name: _exact(column) for name, column in block.columns.items()}, len(block))


def exact_pieces(block: Block) -> Iterator[bytes]:
    """`exact_lines` of one record, in pieces, with no more than a field's values in memory."""
    for number, (name, column) in enumerate(block.columns.items()):
        head = interleave(_exact_head(column), 1)[0].tobytes()
        yield (b"," if number else b"{") + _key(name) + head + b"["
        values = column.fetch()
        for at in range(0, len(values), PIECE_VALUES):
            part = values[at : at + PIECE_VALUES]
            numbers = _printable(part, column.dtype)
            pairs = column.dtype.kind == "complex"
            yield b"," * bool(at) + _dumps(numbers.reshape(-1, 2) if pairs else numbers)[1:-1]
        yield b"]}"
    yield b"}\n"


def _alike_runs(block: Block) -> Iterator[Block]:
    changes = np.zeros(len(block) - 1, bool)
    for column in block.columns.values():
        drops = _drops_last_dim(column)
        changes |= drops[1:] != drops[:-1]
    return block.cut(changes)


def _nested_lines(block: Block, count: int, by_record: bool) -> bytes:
    return _lines({name: _nested(one, by_record) for name, one in block.columns.items()}, count)


def record_lines(block: Block) -> Iterator[bytes]:
    """A record a line, as plain nested lists."""
    block.require_valid()
    return (_nested_lines(run, len(run), True) for run in _alike_runs(block.without_tables()))


def sample_lines(block: Block) -> Iterator[bytes]:
    """A sample a line, as plain nested lists. A giant record comes in pieces."""
    block.require_valid()
    for run in _alike_runs(block.pairs()):
        try:
            count = int(run.samples().sum())
        except DataError as error:
            error.message += "; --nested prints a record a line"
            raise
        values = sum(int(column.bounds[-1]) for column in run.columns.values())
        step = max(PIECE_VALUES * count // max(values, count, 1), 1)
        if len(run) > 1 or count <= step:
            yield _nested_lines(run, count, False)
            continue
        tensors = run.merged()
        for start in range(0, count, step):
            stop = min(start + step, count)
            piece = Block.from_record({name: t.slice(start, stop) for name, t in tensors.items()})
            yield _nested_lines(piece, stop - start, False)


def raw_lines(records: Records) -> bytes:
    return b"".join([b'"%s"\n' % b2a_base64(record, newline=False) for record in records])

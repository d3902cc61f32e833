"""Reads and writes safetensors. The arrays' notes are one JSON object in the metadata.

The library reads only whole buffers or mapped paths, and writes only from memory. So the header is
framed here, with the library's dtype codes, and the values stream through.
"""

import math
import struct
from functools import cache
from typing import Any, TypeGuard

import orjson
from safetensors import SafetensorError, TensorSpec

from lodtool.errors import DataError, Location
from lodtool.formats.arrays import Incoming, Listing, noted_dtype, parse_note
from lodtool.formats.arrays_out import ArraysSink, Outgoing, plain, refusal
from lodtool.formats.variables import Stretch, refuse_foreign
from lodtool.model import dtypes
from lodtool.model.dtypes import DType
from lodtool.storage.outputs import Output
from lodtool.storage.sources import Source

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"


@cache
def _code(name: str) -> str | None:
    try:
        return TensorSpec(dtype=name, shape=[0], data_ptr=0, data_len=0).dtype
    except SafetensorError:
        return None


@cache
def _by_code() -> dict[str, DType]:
    return {code: dtype for dtype in dtypes.DTYPES if (code := _code(dtype.name))}


def _read_header(source: Source) -> tuple[dict[str, Any], int]:
    start = _LENGTH.size + int.from_bytes(source.peek(0, _LENGTH.size), "little")
    if start > _MAX_HEADER_BYTES or source.reach(start) < start:
        refuse_foreign(source)
        raise DataError("this is not safetensors, or the file ends inside its header", "truncated")
    try:
        return dict(orjson.loads(source.peek(_LENGTH.size, start - _LENGTH.size)).items()), start
    except (ValueError, AttributeError):
        raise DataError("the header is not a JSON object", "tensor") from None


def _is_counts(value: Any) -> TypeGuard[list[int]]:
    return type(value) is list and all(type(item) is int and item >= 0 for item in value)


def list_arrays(source: Source) -> Listing:
    header, start = _read_header(source)
    metadata = header.pop(_METADATA, None)
    notes = parse_note(metadata.get("lodtool") if isinstance(metadata, dict) else None)
    arrays, extents = {}, []
    for key, entry in header.items():
        where = Location(field=key)
        entry = entry if isinstance(entry, dict) else {}
        code, shape, offsets = (entry.get(name) for name in ("dtype", "shape", "data_offsets"))
        if not (
            type(code) is str and _is_counts(shape) and _is_counts(offsets) and len(offsets) == 2
        ):
            raise DataError("its entry lacks a sound dtype, shape or data_offsets", "tensor", where)
        note = notes[key] if isinstance(notes.get(key), dict) else {}
        size, count = offsets[1] - offsets[0], math.prod(shape)
        if dtype := _by_code().get(code):
            if size != count * dtype.itemsize:
                raise DataError(f"{code} {shape} does not take {size:,} bytes", "tensor", where)
            dtype = noted_dtype(note, dtype, dtype.itemsize)
        values = Stretch(source, start + offsets[0], dtype or dtypes.BY_NAME["uint8"], count)
        arrays[key] = Incoming(key, dtype or f"safetensors' {code}", tuple(shape), values, note)
        extents.append(offsets)
    end = 0
    for low, high in sorted(extents):
        if low != end or high < low:
            raise DataError(f"the arrays overlap or leave a gap at byte {start + end:,}", "tensor")
        end = high
    if (size := source.measure()) != start + end:
        message = f"the header describes a file of {start + end:,} bytes, but it has {size:,}"
        raise DataError(message, "truncated" if size < start + end else "tensor")
    return arrays


class SafetensorsSink(ArraysSink):
    def write_arrays(self, arrays: list[Outgoing], out: Output) -> None:
        notes = {a.key: note for a in arrays if (note := a.noting_dtype(plain(a.dtype)))}
        header: dict[str, Any] = {_METADATA: {"lodtool": orjson.dumps(notes).decode()}}
        for array in arrays:
            if not (code := _code(plain(array.dtype).name)):
                message = f"safetensors has no {array.dtype.name}; use .npz, or --cast"
                raise refusal(array, message)
            if array.key == _METADATA:
                raise refusal(array, "safetensors reserves this name; see --names")
            header[array.key] = {"dtype": code, "shape": array.shape}
        # The widest elements come first, which aligns every array without padding.
        ordered, end = sorted(arrays, key=lambda array: -array.dtype.itemsize), 0
        for array in ordered:
            header[array.key]["data_offsets"] = end, end + array.nbytes
            end += array.nbytes
        text = orjson.dumps(header)
        text += b" " * (-len(text) % 8)
        out.write(_LENGTH.pack(len(text)) + text)
        for array in ordered:
            for piece in array.pieces():
                out.write(piece)

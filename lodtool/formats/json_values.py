"""Parsed JSON values to arrays and tensors, losing nothing on the way."""

import math
import re
import struct
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lodtool import limits
from lodtool.errors import DataError, UsageError
from lodtool.model import dtypes
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Column, Sparse
from lodtool.model.dtypes import DType
from lodtool.model.ranges import to_offsets
from lodtool.model.rules import Level
from lodtool.model.tensor import LoDTensor
from lodtool.wire.tensors import make_desc

_NON_FINITE = {"NaN", "Infinity", "-Infinity"}
_NATIVE: dict[str, set[type]] = {"bool": {bool}, "int": {int}, "float": {int, float}}
_SPEC = re.compile(r"(?P<name>.+):(?P<dtype>\w+)(?:\[(?P<row>[\d, ]*)\])?(?:/(?P<levels>\d+))?")


class Misfit(DataError):
    """A value that another dtype or depth would hold."""


@dataclass(frozen=True)
class FieldSpec:
    """How a field's samples become a tensor. What is None is still to be inferred."""

    dtype: DType | None = None
    row: tuple[int, ...] = (1,)
    levels: int | None = None
    declared: bool = False
    """Whether the user chose the dtype, and with it its rounding."""
    no_bools: bool = False
    """Whether the lines in hand are known to hold no `true` or `false`."""

    @classmethod
    def parse(cls, text: str) -> tuple[str, "FieldSpec"]:
        match = _SPEC.fullmatch(text)
        if not match:
            form = "NAME:DTYPE[DIMS]/LEVELS, such as 'frames:float32[80]/1'"
            raise UsageError(f"--field {text!r} is not of the form {form}")
        row, levels = match["row"], match["levels"]
        dims = (1,) if row is None else tuple(map(int, re.findall(r"\d+", row)))
        try:
            dtype = make_desc(dtypes.from_name(match["dtype"]), (1, *dims)).dtype
        except DataError as error:
            raise UsageError(f"--field {text!r}: {error.message}") from None
        count = int(levels) if levels else None if row is None else 0
        return match["name"], cls(dtype, dims, count, True)

    def completed(self, seen: "Seen", nested: bool) -> "FieldSpec":
        dtype = self.dtype or dtypes.BY_NAME[seen.dtype or "int64"]
        depth = seen.depth - nested - (dtype.kind == "complex" and seen.dtype is not None)
        return replace(self, dtype=dtype, levels=depth if self.levels is None else self.levels)


class Seen(NamedTuple):
    """What some lines show of a field: how deep its lists go, and what they hold if anything."""

    depth: int = 0
    dtype: str | None = None

    @classmethod
    def of(cls, items: list[Any]) -> "Seen":
        depth = 0
        while items and type(items[0]) is list and depth <= limits.MAX_LEVELS:
            items, depth = _flatten(i for i in items if type(i) is list), depth + 1
        if not items:
            return cls(depth)
        if type(items[0]) is bool:
            return cls(depth, "bool")
        return cls(depth, "float64" if {float, str} & set(map(type, items)) else "int64")

    def then(self, later: "Seen") -> "Seen":
        """Widen where that loses nothing. A conflict is left for the conversion to report."""
        if self.dtype is None:
            return later if later.depth >= self.depth else self
        return later if (self.dtype, later) == ("int64", (self.depth, "float64")) else self


def describe(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if isinstance(value, str):
        return f"the string {value[:20]!r}"
    return "null" if value is None else str(value).lower()


def _refuse(value: Any, wanted: str) -> DataError:
    if value is None:
        return DataError("found null, which a tensor cannot hold")
    if isinstance(value, dict) or (isinstance(value, str) and value not in _NON_FINITE):
        way_out = "--fields picks the keys to keep"
        return DataError(f"found {describe(value)}, which a tensor cannot hold; {way_out}")
    return Misfit(f"found {describe(value)} where {wanted} belongs; --field sets a field's type")


def _flatten(lists: Iterable[list[Any]]) -> list[Any]:
    flat: list[Any] = []
    deque(map(flat.extend, lists), maxlen=0)
    return flat


def unnest(items: Sequence[Any]) -> tuple[list[Any], Ints]:
    """The items of all these lists, and the lists' lengths."""
    try:
        lengths = np.fromiter(map(list.__len__, items), np.int64, len(items))
    except TypeError:
        raise _refuse(next(item for item in items if type(item) is not list), "a list") from None
    return _flatten(items), lengths


def _unnest_exactly(items: list[Any], size: int) -> list[Any]:
    items, lengths = unnest(items)
    if (wrong := lengths[lengths != size]).size:
        raise DataError(f"found a list of {wrong[0]} where {size} belong; see --field")
    return items


def to_array(
    items: list[Any], dtype: DType, declared: bool = True, no_bools: bool = False
) -> Array:
    """Convert numbers. Only a `declared` dtype may round them, or take another kind of number.

    A caller that knows that there are `no_bools` saves a look at each item's type.
    """
    if dtype.kind == "complex":
        half = dtypes.BY_NAME[f"float{dtype.itemsize * 4}"]
        return to_array(_unnest_exactly(items, 2), half).view(dtype.numpy)
    stored = np.dtype(np.float64) if dtype.kind == "float" else dtype.numpy
    # `struct` is the fastest converter, and refuses all that does not fit but for a bool.
    pack, packed = struct.Struct(f"{len(items)}{stored.char}").pack, None
    if dtype.kind != "bool" and (declared or no_bools):
        with suppress(struct.error):
            packed = pack(*items)
    if packed is None:
        if set(map(type, items)) - _NATIVE[dtype.kind]:
            items = [_coerce(item, dtype, declared) for item in items]
        try:
            packed = pack(*items)
        except struct.error:
            bounds = np.iinfo("int64" if dtype.kind == "float" else stored.name)
            raise _too_large(
                next(i for i in items if not bounds.min <= i <= bounds.max), dtype
            ) from None
    values = np.frombuffer(bytearray(packed), stored)
    return _to_floats(items, values, dtype, declared) if dtype.kind == "float" else values


def _too_large(value: float, dtype: DType) -> DataError:
    return DataError(f"{value} does not fit {dtype.name}; --field sets a field's type")


def _coerce(item: Any, dtype: DType, declared: bool) -> Any:
    kind = type(item)
    if dtype.kind == "float":
        if (
            kind in (int, float)
            or (declared and kind is bool)
            or (kind is str and item in _NON_FINITE)
        ):
            return item if kind is int else float(item)
    elif dtype.kind == "bool":
        if kind is bool or (declared and kind is int and item in (0, 1)):
            return item
    elif kind is int or (declared and kind is bool):
        return item
    elif kind is float and abs(item) >= 2**53:
        raise _too_large(item, dtype)
    elif kind is float and declared and item.is_integer():
        return int(item)
    raise _refuse(item, dtype.name)


def _to_floats(items: list[Any], wide: Array, dtype: DType, may_round: bool) -> Array:
    if not may_round:
        for at in np.flatnonzero(np.abs(wide) >= 2**53).tolist():
            item = items[at]
            if type(item) is int and not -(2**63) <= item < 2**63:
                raise _too_large(item, dtypes.BY_NAME["int64"])
            if item != float(item):
                raise _too_large(item, dtype)
    if dtype.itemsize == 8:
        return wide
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype.numpy)
        if not np.isfinite(narrow).all():
            lost = (np.isinf(wide) != np.isinf(narrow)) | (np.isnan(wide) != np.isnan(narrow))
            if lost.any():
                raise _too_large(wide[lost][0], dtype)
    if dtype.name == "float32":
        # Text that is rounded to float64 first can land exactly between two float32s.
        for at in np.flatnonzero(wide.view(np.uint64) & 0x1FFF_FFFF == 0x1000_0000).tolist():
            other = np.nextafter(narrow[at], np.float32(np.copysign(np.inf, wide[at] - narrow[at])))
            if float(str(other)) == wide[at] and not wide[at].is_integer():
                narrow[at] = other
    return narrow


def to_tensor(samples: list[Any], spec: FieldSpec) -> LoDTensor:
    """All these samples as one tensor."""
    assert spec.dtype is not None and spec.levels is not None
    items, levels = samples, []
    for _ in range(spec.levels):
        items, lengths = unnest(items)
        levels.append(to_offsets(lengths))
    height, depth = len(items), Seen.of(items[:1]).depth - (spec.dtype.kind == "complex")
    if spec.row == (1,) and not (spec.declared and depth == 1):
        sizes: Sequence[int] = ()
    else:
        # A row may also come flat, as images often do.
        sizes = [math.prod(spec.row)] if depth == 1 and spec.row and all(spec.row) else spec.row
    for size in sizes:
        items = _unnest_exactly(items, size)
    values = to_array(items, spec.dtype, spec.declared, spec.no_bools)
    return LoDTensor.wrap(values.reshape(height, *spec.row), levels)


def is_exact(value: Any) -> bool:
    """Whether this is a tensor in the form that `scan` prints by default."""
    return isinstance(value, dict) and value.keys() >= {"dtype", "shape", "data"}


def _integers(items: list[Any], key: str, dtype: str) -> Ints:
    try:
        return to_array(items, dtypes.BY_NAME[dtype]).view(np.int64)
    except DataError:
        raise DataError(f'"{key}" must hold integers that are not negative') from None


def _sparse_column(table: dict[str, Any]) -> Column:
    if table.keys() != {"dtype", "shape", "rows", "height", "data"}:
        raise DataError('expected an object of just "dtype", "shape", "rows", "height" and "data"')
    try:
        numbers = [table["height"], *unnest([table["rows"]])[0]]
        integers = to_array(numbers, dtypes.BY_NAME["int64"], declared=False)
    except DataError:
        raise DataError('"rows" and "height" must hold integers that fit int64') from None
    values = exact_column([{key: table[key] for key in ("dtype", "shape", "data")} | {"lod": []}])
    return replace(values, sparse=Sparse(integers[1:], int(integers[0])))


def exact_column(tensors: list[Any]) -> Column:
    """Tensors in `scan`'s default form, which must share a dtype, rank and level count."""
    if len(tensors) == 1 and isinstance(tensors[0], dict) and "rows" in tensors[0]:
        return _sparse_column(tensors[0])
    try:
        names = set(map(itemgetter("dtype"), tensors))
        shapes, lods, datas = (list(map(itemgetter(k), tensors)) for k in ("shape", "lod", "data"))
        if set(map(len, tensors)) != {4}:
            raise KeyError
    except (KeyError, TypeError):
        raise DataError('expected an object of just "dtype", "shape", "lod" and "data"') from None
    (flat_dims, ranks), (all_levels, counts) = unnest(shapes), unnest(lods)
    if len(names) > 1 or np.ptp(ranks) or np.ptp(counts):
        raise DataError("the field's type changes")
    dtype = dtypes.from_name(names.pop())
    dims = _integers(flat_dims, "shape", "uint64").reshape(len(tensors), ranks[0])
    items, sizes = unnest(datas)
    wanted = dims.astype(np.float64).prod(axis=1)
    for at in [0, *np.flatnonzero((wanted != sizes) | (sizes == 0)).tolist()]:
        if make_desc(dtype, dims[at].tolist()).nbytes != sizes[at] * dtype.itemsize:
            raise DataError(f"the shape {shapes[at]} does not match {sizes[at]:,} values")
    levels = []
    for number in range(counts[0]):
        offsets, lengths = unnest(all_levels[number :: counts[0]])
        levels.append(Level(_integers(offsets, "lod", "uint64"), to_offsets(lengths)))
    return Column(dtype, dims, levels, to_array(items, dtype))

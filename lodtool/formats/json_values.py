"""The types of parsed JSON values, and numbers to arrays, losing nothing on the way."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lodtool import limits
from lodtool.errors import DataError, UsageError
from lodtool.model import dtypes
from lodtool.model.arrays import Array
from lodtool.model.dtypes import DType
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
            items, depth = [*chain.from_iterable(i for i in items if type(i) is list)], depth + 1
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


def refuse(value: Any, wanted: str) -> DataError:
    if value is None:
        return DataError("found null, which a tensor cannot hold")
    if isinstance(value, dict) or (isinstance(value, str) and value not in _NON_FINITE):
        way_out = "--fields picks the keys to keep"
        return DataError(f"found {describe(value)}, which a tensor cannot hold; {way_out}")
    return Misfit(f"found {describe(value)} where {wanted} belongs; --field sets a field's type")


def to_array(
    items: list[Any], dtype: DType, declared: bool = True, no_bools: bool = False
) -> Array:
    """Convert numbers. Only a `declared` dtype may round them, or take another kind of number.

    A caller that knows that there are `no_bools` saves a look at each item's type.
    """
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
    raise refuse(item, dtype.name)


def _to_floats(items: list[Any], wide: Array, dtype: DType, may_round: bool) -> Array:
    if not may_round:
        for at in np.flatnonzero(np.abs(wide) >= 2**53).tolist():
            item = items[at]
            if type(item) is int and not -(2**63) <= item < 2**63:
                raise _too_large(item, dtypes.INT64)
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

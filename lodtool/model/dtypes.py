"""Paddle's element types, by id, by name and by NumPy dtype."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from lodtool.errors import DataError

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    id: int
    name: str
    itemsize: int
    kind: Literal["bool", "int", "float", "complex"]

    @property
    def numpy(self) -> np.dtype[Any]:
        return _to_numpy(self.name)


DTYPES = (
    DType(0, "bool", 1, "bool"),
    DType(1, "int16", 2, "int"),
    DType(2, "int32", 4, "int"),
    DType(3, "int64", 8, "int"),
    DType(4, "float16", 2, "float"),
    DType(5, "float32", 4, "float"),
    DType(6, "float64", 8, "float"),
    DType(19, "size_t", 8, "int"),
    DType(20, "uint8", 1, "int"),
    DType(21, "int8", 1, "int"),
    DType(22, "bfloat16", 2, "float"),
    DType(23, "complex64", 8, "complex"),
    DType(24, "complex128", 16, "complex"),
    DType(32, "float8_e4m3fn", 1, "float"),
    DType(33, "float8_e5m2", 1, "float"),
    DType(36, "uint16", 2, "int"),
    DType(37, "uint32", 4, "int"),
    DType(38, "uint64", 8, "int"),
)
BY_ID = {dtype.id: dtype for dtype in DTYPES}
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
INT64, UINT64 = BY_NAME["int64"], BY_NAME["uint64"]


@cache
def _to_numpy(name: str) -> np.dtype[Any]:
    import numpy as np

    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # Slow to import, and few files need it.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype("uint64" if name == "size_t" else name)


def from_name(name: object) -> DType:
    if not isinstance(name, str) or name not in BY_NAME:
        raise DataError(f"{name!r} is not a tensor dtype; Paddle has {', '.join(BY_NAME)}")
    return BY_NAME[name]


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    return from_name(dtype.name)

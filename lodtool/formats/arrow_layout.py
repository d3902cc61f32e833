"""How a field's type maps to an Arrow type and back. docs/tables.md gives the layout to users.

A column's metadata states its tensor type. Most tools drop metadata, and some make fixed-size
lists variable, so whatever could not be inferred after that is repeated in the `_layout` column.
A statement that no longer fits its column is ignored.
"""

import math
from contextlib import suppress
from typing import NamedTuple, Self

import pyarrow as pa

from lodtool import limits
from lodtool.errors import DataError, UsageError
from lodtool.formats.json_values import FieldSpec
from lodtool.model import dtypes
from lodtool.model.dtypes import DType
from lodtool.wire.tensors import make_desc

RECORD, SAMPLE, LAYOUT = "_record", "_sample", "_layout"
TYPE_KEY = b"lodtool.type"
# A JSON list with, for each record that has no samples, the number of rows before it.
EMPTY_KEY = b"lodtool.empty"

_STAND_INS = {"size_t": "uint64", "complex64": "float32", "complex128": "float64"}
_STAND_INS |= dict.fromkeys(["bfloat16", "float8_e4m3fn", "float8_e5m2"], "float32")
_NATIVE = {pa.from_numpy_dtype(d.numpy): d for d in dtypes.DTYPES if d.name not in _STAND_INS}
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


class Kind(NamedTuple):
    """The type of a column. Where a row is a whole record, only the dtype is fixed."""

    dtype: DType
    row: tuple[int, ...] = (1,)
    levels: int = 0
    whole: bool = False
    flat: bool = False
    """Whether a row of any rank is one list, as in Arrow's tensor extension."""

    @property
    def stored(self) -> DType:
        """The dtype of the numbers in the table, which holds every value exactly."""
        return dtypes.BY_NAME[_STAND_INS.get(self.dtype.name, self.dtype.name)]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The lengths of the lists below the LoD levels, outermost first."""
        if self.flat:
            return (math.prod(self.row),)
        return (() if self.row == (1,) else self.row) + (2,) * (self.dtype.kind == "complex")

    @property
    def is_plain(self) -> bool:
        """Whether this is inferred from the column whichever tool has rewritten it."""
        return self.row == (1,) and self.stored == self.dtype and self.dtype.name != "float16"

    def __str__(self) -> str:
        """As `write --field` takes it."""
        shape = f"[{','.join(map(str, self.row))}]/{self.levels}"
        return self.dtype.name + shape * (not self.whole)

    def restated(self, text: object, sizes: list[int | None]) -> Self:
        """The type that `text` states, if that fits this inferred one and its lists' `sizes`."""
        with suppress(UsageError):
            spec = FieldSpec.parse(f"column:{text}")[1]
            assert spec.dtype
            stated = self._replace(dtype=spec.dtype, row=spec.row, levels=spec.levels or 0)
            widened = (stated.dtype.name, self.dtype.name) == ("float16", "float32")
            if stated.stored != self.dtype and not widened:
                stated = stated._replace(dtype=self.dtype)
            below = sizes[stated.levels + self.whole :]
            fits = len(sizes) == self.whole + stated.levels + len(stated.sizes)
            if fits and all(a in (None, b) for a, b in zip(below, stated.sizes, strict=True)):
                return stated
        return self


def is_whole(type: pa.DataType) -> bool:
    """Whether each value is a tensor, as `--rows records` writes it."""
    if not pa.types.is_struct(type) or sorted(f.name for f in type) != ["data", "lod", "shape"]:
        return False
    nestings = [_nesting(type.field(name).type) for name in ("shape", "lod")]
    return all(
        len(sizes) == depth and (pa.types.is_signed_integer(leaf) or pa.types.is_null(leaf))
        for depth, (sizes, leaf) in enumerate(nestings, 1)
    )


def _nesting(type: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """The size of each list in turn, None where it varies, and what the innermost holds."""
    sizes: list[int | None] = []
    while True:
        if isinstance(type, pa.BaseExtensionType):
            type = type.storage_type
        elif pa.types.is_dictionary(type):
            type = type.value_type
        elif isinstance(type, (*_LISTS, pa.FixedSizeListType)):
            sizes.append(getattr(type, "list_size", None))
            type = type.value_type
        else:
            return sizes, type


def column_kind(field: pa.Field, layout: dict[str, object]) -> Kind | None:
    """How to read a column as tensors, if it can be."""
    whole = is_whole(field.type)
    sizes, leaf = _nesting(field.type.field("data").type if whole else field.type)
    # Lists that are all empty have no type of their own.
    dtype = dtypes.INT64 if pa.types.is_null(leaf) else _NATIVE.get(leaf)
    if dtype is None:
        return None
    levels = max((depth for depth, size in enumerate(sizes, 1) if size is None), default=0)
    row = tuple(size or 0 for size in sizes[levels:]) or (1,)
    if isinstance(field.type, pa.FixedShapeTensorType):
        if field.type.permutation and field.type.permutation != sorted(field.type.permutation):
            return None
        return _within_limits(Kind(dtype, tuple(field.type.shape), flat=True))
    kind = Kind(dtype, whole=True) if whole else Kind(dtype, row, levels)
    stated = (field.metadata or {}).get(TYPE_KEY, b"").decode(errors="replace")
    kind = kind.restated(stated or layout.get(field.name), sizes)
    if whole and (kind.row, kind.levels, len(sizes)) != ((1,), 0, 1 + len(kind.sizes)):
        return None
    return _within_limits(kind)


def _within_limits(kind: Kind) -> Kind | None:
    try:
        make_desc(kind.dtype, (1, *kind.row))
    except DataError:
        return None
    return kind if kind.levels <= limits.MAX_LEVELS else None

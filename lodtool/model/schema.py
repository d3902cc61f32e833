"""What the `schema` rule holds constant between records."""

from collections.abc import Sequence
from typing import NamedTuple

from lodtool.errors import plural
from lodtool.model.dtypes import DType


class FieldType(NamedTuple):
    dtype: DType
    rank: int
    levels: int
    sparse: bool = False

    def __str__(self) -> str:
        if self.sparse:
            return f"a SelectedRows of {self.dtype.name} with {plural(self.rank, 'dim')}"
        levels = plural(self.levels, "LoD level")
        return f"{self.dtype.name} with {plural(self.rank, 'dim')} and {levels}"


Schema = tuple[FieldType, ...]
# None stands for a dim that varies.
Shape = list[int | None]


def common_shape(one: Shape, other: Shape) -> Shape:
    return [a if a == b else None for a, b in zip(one, other, strict=True)]


def schema_change(old: Schema, new: Schema, names: Sequence[str]) -> str:
    """Say how a record whose fields have these `names` differs from an earlier one."""
    if len(old) != len(new):
        return f"{plural(len(new), 'field')} in place of {len(old)}"
    name, was, now = next(row for row in zip(names, old, new, strict=True) if row[1] != row[2])
    return f"{name} as {now} in place of {was}"

"""A batch: some consecutive records of one input, as a job sees them.

A job asks for the form that it needs, raw records or columns, and the batch parses or encodes
only then. NumPy is imported no earlier, which keeps the commands that copy chunks quick to start.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

from lodtool.errors import DataError, Finding, UsageError, plural
from lodtool.model.schema import FieldType, schema_change
from lodtool.storage.spans import Place
from lodtool.wire.records import Records

if TYPE_CHECKING:
    from lodtool.model.arrays import Ints
    from lodtool.model.column import Block
    from lodtool.model.selected_rows import Variable

T = TypeVar("T")


def numbered(fields: Iterable[T]) -> dict[str, T]:
    return {f"f{number}": field for number, field in enumerate(fields)}


def is_numbered(names: Collection[str]) -> bool:
    return set(names) == numbered(names).keys()


def fields_change(old: Mapping[str, FieldType], new: Mapping[str, FieldType]) -> str | None:
    """Say why records with the `new` fields cannot follow the `old`. Numbers go with any names."""
    if (was := tuple(old.values())) != (now := tuple(new.values())):
        return schema_change(was, now, list(new))
    if list(old) == list(new) or is_numbered(old) or is_numbered(new):
        return None
    return f"the fields {', '.join(new)} in place of {', '.join(old)}"


class Fields(NamedTuple):
    """What to call the fields, and which to keep."""

    names: Sequence[str] | None = None
    keep: Sequence[str] | None = None

    def apply(self, fields: dict[str, T]) -> dict[str, T]:
        if self.names:
            if len(self.names) != len(fields):
                found = f"a record has {plural(len(fields), 'field')}"
                raise UsageError(f"--names gives {plural(len(self.names), 'name')} but {found}")
            fields = dict(zip(self.names, fields.values(), strict=True))
        if not self.keep:
            return fields
        if missing := [name for name in self.keep if name not in fields]:
            known = ", ".join(list(fields)[:20]) + ", ..." * (len(fields) > 20)
            raise UsageError(f"there is no field {missing[0]}; the fields are {known}")
        return {name: fields[name] for name in self.keep}


@dataclass
class Batch(ABC):
    """Valid only during the job that it is given to. Record numbers count from its start."""

    place: Place
    fields = Fields()
    lasting = False
    """Whether values that are not loaded yet can still be read after the job."""

    def __len__(self) -> int:
        return self.place.count

    @abstractmethod
    def _groups(self) -> tuple[list[Block], Ints]: ...

    @abstractmethod
    def _slice(self, start: int, stop: int) -> Self: ...

    def explain(self, record: int) -> Finding:
        """Say why a record is one of the `broken`."""
        raise NotImplementedError

    @cached_property
    def _parsed(self) -> tuple[list[Block], Ints]:
        groups, broken = self._groups()
        return [replace(g, columns=self.fields.apply(g.columns)) for g in groups], broken

    @property
    def groups(self) -> list[Block]:
        """The readable records by schema, which may interleave. Values are not loaded yet."""
        return self._parsed[0]

    @property
    def broken(self) -> Ints:
        """The records that are not tensors."""
        return self._parsed[1]

    def blocks(self) -> list[Block]:
        """Every record, in order."""
        if len(self.broken):
            raise self.explain(int(self.broken[0])).to_error()
        runs = [run for g in self.groups for run in g.cut(g.index[1:] - g.index[:-1] > 1)]
        return sorted(runs, key=lambda run: int(run.index[0]))

    def kept_blocks(self) -> list[Block]:
        """`blocks` that outlive the job. A model's values stay in their file."""
        blocks = self.blocks()
        for block in () if self.lasting else blocks:
            for column in block.columns.values():
                column.load()
        return blocks

    def runs(self) -> list[Block]:
        """`blocks`, cut wherever the shape of a row changes, so that each can be merged."""
        return [run for block in self.blocks() for run in block.by_row_shape()]

    def records(self) -> Records:
        """Every record as bytes. Building one refuses an invalid LoD."""
        from lodtool.wire.columns import encode_blocks

        blocks = self.blocks()
        for block in blocks:
            block.require_dense("a RecordIO record")
        return encode_blocks(blocks)

    def first_record(self) -> dict[str, Variable]:
        from copy import deepcopy

        block = self.slice(0, 1).blocks()[0]
        return {name: deepcopy(column.tensors()[0]) for name, column in block.columns.items()}

    def first_schema(self) -> dict[str, FieldType] | None:
        """The first record's fields, or None if it is not tensors."""
        if len(self.broken) and not self.broken[0]:
            return None
        return self.groups[0].types

    def slice(self, start: int, stop: int) -> Self:
        part = self._slice(start, stop)
        part.fields = self.fields
        return part


@dataclass
class RecordBatch(Batch):
    """Records that arrive as bytes."""

    data: Records

    @classmethod
    def of(cls, records: Records) -> Self:
        """Records that are in no file, to be parsed."""
        return cls(Place("", 0, len(records)), records)

    def _groups(self) -> tuple[list[Block], Ints]:
        from lodtool.model.column import Block
        from lodtool.wire.lockstep import parse_records

        groups, broken = parse_records(self.data)
        return [Block(numbered(group.columns), group.index) for group in groups], broken

    def _slice(self, start: int, stop: int) -> Self:
        return type(self)(self.place.slice(start, stop), self.data.slice(start, stop))

    def explain(self, record: int) -> Finding:
        from lodtool.wire.tensors import parse_record

        data = self.data[record]
        try:
            parse_record(data, 0, len(data))
        except DataError as error:
            if self.place.dialect in ("go", "elasticdl"):
                error.message += "; if the records are not tensors, `scan --raw` reads them"
            field, names = error.location.field, self.fields.names or ()
            if field and int(field[1:]) < len(names):
                error.location = error.location._replace(field=names[int(field[1:])])
            return error.at(record=record).to_finding()
        raise AssertionError(f"the two parsers disagree on {bytes(data[:200])!r}")

    def records(self) -> Records:
        return super().records() if self.fields.keep else self.data

    def first_record(self) -> dict[str, Variable]:
        from lodtool.wire.values import decode_record

        try:
            return self.fields.apply(numbered(decode_record(self.data[0])))
        except DataError:
            raise self.explain(0).to_error() from None

    def first_schema(self) -> dict[str, FieldType] | None:
        from lodtool.wire.tensors import parse_record

        try:
            layouts = parse_record(self.data[0], 0, len(self.data[0]))
        except DataError:
            return None
        return self.fields.apply(numbered(layout.type for layout in layouts))


@dataclass
class BlockBatch(Batch):
    """Records that arrive as columns: consecutive blocks, whose indexes count through them all."""

    data: list[Block]

    def _groups(self) -> tuple[list[Block], Ints]:
        import numpy as np

        return self.data, np.empty(0, np.int64)

    def _slice(self, start: int, stop: int) -> Self:
        kept = []
        for block in self.data:
            first = int(block.index[0])
            if (low := max(start - first, 0)) < (high := min(stop - first, len(block))):
                part = block.slice(low, high)
                kept.append(replace(part, index=part.index - start))
        return type(self)(self.place.slice(start, stop), kept)


class LastingBatch(BlockBatch):
    """A model. Its sink reads one variable at a time, and so never holds them all."""

    lasting = True

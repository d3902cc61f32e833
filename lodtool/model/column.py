"""The column form: one field across many records, and blocks of such columns.

Every reader produces blocks and every sink consumes them. A column keeps each record's dims and
LoD exactly as stored, valid or not. `Column.merged` turns a valid one into a single LoDTensor of
all its samples, and `Column.from_tensor` cuts such a tensor back into records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, repeat, starmap
from typing import Any, NamedTuple

import numpy as np

from lodtool.errors import DataError, Finding, Location, plural
from lodtool.model import dtypes, lod, selected_rows
from lodtool.model.arrays import Array, Ints
from lodtool.model.dtypes import DType
from lodtool.model.ranges import take_ranges, to_offsets
from lodtool.model.rules import Level, first_faults
from lodtool.model.schema import FieldType, Schema, Shape
from lodtool.model.selected_rows import SelectedRows, Variable
from lodtool.model.tensor import LoDTensor

_NO_SAMPLES = "a SelectedRows has no samples; `convert` exports it as id and vector pairs"


class Sparse(NamedTuple):
    """What a SelectedRows has besides its values."""

    rows: Ints
    height: int


def _pieces(array: Array, bounds: Ints) -> Iterator[Array]:
    return (array[start:stop] for start, stop in pairwise(bounds.tolist()))


@dataclass(eq=False)
class Column:
    """One field of several records, with one dtype, rank and level count."""

    dtype: DType
    dims: Ints
    """One row a record."""
    levels: list[Level]
    source: Array | Callable[[], Array]
    """The values, or what reads them: validation and inspection seldom need them."""
    sparse: Sparse | None = None
    """Set for a SelectedRows. The column then holds one record: the values, capacity included."""
    is_valid: bool = field(default=False, init=False)
    """Set by a parser that has seen every LoD to be valid. A changed copy does not inherit it."""

    @classmethod
    def from_tensors(cls, variables: Sequence[Variable]) -> Column:
        """One record a tensor, or one SelectedRows."""
        if len(variables) == 1 and isinstance(table := variables[0], SelectedRows):
            column = cls.from_tensors([LoDTensor.wrap(table.values, [])])
            return replace(column, sparse=Sparse(table.rows, table.height))
        tensors = [tensor for tensor in variables if isinstance(tensor, LoDTensor)]
        if len(tensors) < len(variables):
            raise DataError("a SelectedRows cannot share a column with other records")
        levels = [
            Level(np.concatenate(level), to_offsets(np.array([len(part) for part in level])))
            for level in zip(*(tensor.lod for tensor in tensors), strict=True)
        ]
        flat = [tensor.data.reshape(-1) for tensor in tensors]
        values = flat[0] if len(flat) == 1 else np.concatenate(flat)
        dims = np.array([tensor.data.shape for tensor in tensors], np.int64)
        return cls(dtypes.from_numpy(values.dtype), dims, levels, values)

    @classmethod
    def from_tensor(cls, tensor: LoDTensor, samples: Ints, dtype: DType | None = None) -> Column:
        """Cut all of a valid tensor into records of `samples[i]` samples."""
        cuts, levels = to_offsets(samples), []
        for offsets in tensor.lod:
            counts = np.diff(cuts) + 1
            own = take_ranges(offsets, cuts[:-1], counts) - np.repeat(offsets[cuts[:-1]], counts)
            levels.append(Level(own, to_offsets(counts)))
            cuts = offsets[cuts]
        dims = np.empty((len(samples), tensor.data.ndim), np.int64, order="F")
        dims[:, 0], dims[:, 1:] = np.diff(cuts), tensor.data.shape[1:]
        dtype = dtype or dtypes.from_numpy(tensor.data.dtype)
        return cls(dtype, dims, levels, tensor.data.reshape(-1))

    def __len__(self) -> int:
        return len(self.dims)

    def load(self) -> Array:
        """Read the values now, while whatever holds them is still there."""
        if callable(self.source):
            self.source = self.source()
        return self.source

    def fetch(self) -> Array:
        """Read the values without keeping them, so that a model passes a variable at a time."""
        return self.source() if callable(self.source) else self.source

    @property
    def values(self) -> Array:
        """Every record's elements, flat and back to back."""
        return self.load()

    @property
    def type(self) -> FieldType:
        return FieldType(self.dtype, self.dims.shape[1], len(self.levels), self.sparse is not None)

    @cached_property
    def bounds(self) -> Ints:
        """Where each record's elements start in `values`, and where the last one's end."""
        return to_offsets(self.dims.prod(axis=1))

    @property
    def shape(self) -> Shape:
        """The dims that all records share."""
        ranges = zip(self.dims.min(axis=0).tolist(), self.dims.max(axis=0).tolist(), strict=True)
        return [low if low == high else None for low, high in ranges]

    @property
    def row(self) -> tuple[int, ...] | None:
        """The dims but the first, if the records have rows and all of one shape."""
        if not self.dims.size or np.count_nonzero(self.dims[:, 1:] != self.dims[0, 1:]):
            return None
        return tuple(self.dims[0, 1:].tolist())

    @property
    def heights(self) -> Ints:
        return self.dims[:, 0] if self.dims.shape[1] else np.full(len(self), lod.NO_ROWS)

    @property
    def samples(self) -> Ints:
        """The number of samples in each record."""
        counts = np.diff(self.levels[0].bounds) - 1 if self.levels else self.heights
        return np.maximum(counts, 0)

    def lod(self, record: int) -> list[Ints]:
        return [offsets[bounds[record] : bounds[record + 1]] for offsets, bounds in self.levels]

    def first_faults(self, absolute: bool = False) -> Array:
        """For each record, the index in `rules.RULES` of the first rule that its LoD breaks."""
        return first_faults([] if self.is_valid else self.levels, self.heights, absolute)

    def lod_fault(self, record: int, absolute: bool = False) -> Finding:
        """Word the first fault of a LoD that `first_faults` has blamed."""
        return lod.faults(self.lod(record), int(self.heights[record]), absolute=absolute)[0]

    def slice(self, start: int, stop: int) -> Column:
        """Records `start:stop`, sharing this column's memory."""
        levels = [
            Level(offsets[bounds[start] : bounds[stop]], bounds[start : stop + 1] - bounds[start])
            for offsets, bounds in self.levels
        ]
        values = self.values[self.bounds[start] : self.bounds[stop]]
        return replace(self, dims=self.dims[start:stop], levels=levels, source=values)

    def tensors(self) -> list[Variable]:
        """One tensor a record, or the one SelectedRows, sharing this column's memory."""
        return list(self.each_tensor())

    def each_tensor(self) -> Iterator[Variable]:
        """`tensors`, made one at a time: thousands at once keep the garbage collector busy."""
        dims, values = self.dims, self.values
        if (row := self.row) is not None:
            rows = to_offsets(self.heights)
            arrays = _pieces(values.reshape(int(rows[-1]), *row), rows)
        else:
            shaped = zip(_pieces(values, self.bounds), dims.tolist(), strict=True)
            arrays = (flat.reshape(shape) for flat, shape in shaped)
        if self.sparse:
            return (SelectedRows.wrap(*self.sparse, array) for array in arrays)
        levels = zip(*starmap(_pieces, self.levels), strict=True) if self.levels else repeat(())
        return map(LoDTensor.wrap, arrays, map(list, levels))

    def ids_and_values(self) -> tuple[Column, Column]:
        """A valid SelectedRows as two plain columns of one height. Values stay unloaded."""
        assert self.sparse
        dims = self.dims.copy()
        dims[0, 0] = len(self.sparse.rows)
        used = Column(self.dtype, dims, [], lambda: self.fetch()[: dims.prod()])
        return Column.from_tensors([LoDTensor.wrap(self.sparse.rows, [])]), used

    def merged_lod(self) -> list[Ints]:
        """The LoD of all the records' samples together. Each record's must be valid."""
        return [
            to_offsets(
                offsets[1::2]  # One sequence a record.
                if len(offsets) == 2 * len(self)
                else np.delete(np.diff(offsets), bounds[1:-1] - 1)
            )
            for offsets, bounds in self.levels
        ]

    def merged(self) -> LoDTensor:
        """All the samples as one tensor. The LoDs must be valid, and the rows of one shape."""
        if self.sparse:
            raise DataError(_NO_SAMPLES, location=Location(record=0))
        if not self.dims.shape[1]:
            raise DataError("a scalar has no samples", location=Location(record=0))
        row = self.dims[0, 1:]
        if (other := np.flatnonzero((self.dims[:, 1:] != row).any(axis=1))).size:
            found = self.dims[other[0], 1:].tolist()
            message = f"the rows have the shape {found}, but earlier ones have {row.tolist()}"
            raise DataError(message, location=Location(record=int(other[0])))
        data = self.values.reshape(int(self.heights.sum()), *row.tolist())
        return LoDTensor.wrap(data, self.merged_lod())


@dataclass(eq=False)
class Block:
    """Records of one schema, as named columns."""

    columns: dict[str, Column]
    index: Ints
    """Each record's position in its batch, ascending. Errors give these as record numbers."""

    @classmethod
    def from_record(cls, record: Mapping[str, Variable]) -> Block:
        columns = {name: Column.from_tensors([tensor]) for name, tensor in record.items()}
        return cls(columns, np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def schema(self) -> Schema:
        return tuple(column.type for column in self.columns.values())

    @property
    def types(self) -> dict[str, FieldType]:
        return dict(zip(self.columns, self.schema, strict=True))

    def slice(self, start: int, stop: int) -> Block:
        if (start, stop) == (0, len(self)):
            return self
        columns = {name: column.slice(start, stop) for name, column in self.columns.items()}
        return Block(columns, self.index[start:stop])

    def cut(self, changes: Array) -> Iterator[Block]:
        """Start a new block at record `i + 1` wherever `changes[i]` is true."""
        edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(self)]
        return (self.slice(start, stop) for start, stop in pairwise(edges))

    def by_row_shape(self) -> Iterator[Block]:
        """Cut into runs of records whose rows have the same shapes, and so can be merged."""
        changes = np.zeros(len(self) - 1, bool)
        for column in self.columns.values():
            changes |= (column.dims[1:, 1:] != column.dims[:-1, 1:]).any(axis=1)
        return self.cut(changes)

    def location(self, record: Any, field: str | None = None) -> Location:
        return Location(record=int(self.index[record]), field=field)

    def require_valid(self) -> None:
        """Raise `DataError` for the first record with an invalid LoD, or too few value rows."""
        faults = []
        for name, column in self.columns.items():
            if column.sparse:
                errors = selected_rows.errors(column.sparse.rows, column.dims[0].tolist())
                faults += [error.within(self.location(0, name)) for error in errors]
            if (bad := np.flatnonzero(column.first_faults())).size:
                faults.append(column.lod_fault(int(bad[0])).within(self.location(bad[0], name)))
        if faults:
            raise min(faults, key=lambda fault: fault.location.record or 0).to_error()

    def require_dense(self, holder: str) -> None:
        """Raise `DataError` for a SelectedRows, which `holder` has no way to store."""
        for name, column in self.columns.items():
            if column.sparse:
                message = f"{holder} cannot hold a SelectedRows; .npz and .safetensors can"
                raise DataError(message, location=self.location(0, name))

    def without_tables(self) -> Block:
        """Each valid SelectedRows as two plain fields, `NAME.rows` and `NAME.values`."""
        columns = {}
        for name, column in self.columns.items():
            if column.sparse:
                Block({name: column}, self.index).require_valid()
                columns[f"{name}.rows"], columns[f"{name}.values"] = column.ids_and_values()
            else:
                columns[name] = column
        return Block(columns, self.index)

    def pairs(self) -> Block:
        """Turn a lone SelectedRows into samples of an `id` and a `vector`, without its capacity.

        A block with no SelectedRows stays as it is.
        """
        name = next((name for name, column in self.columns.items() if column.sparse), None)
        if name is None:
            return self
        if len(self.columns) > 1:
            message = "a SelectedRows becomes id and vector pairs only alone: pick it with --fields"
            raise DataError(message, location=self.location(0, name))
        self.require_valid()
        ids, vectors = self.columns[name].ids_and_values()
        return Block({"id": ids, "vector": vectors}, self.index)

    def samples(self) -> Ints:
        """The number of samples in each record, on which all its fields must agree."""
        if not self.columns:
            return np.zeros(len(self), np.int64)
        first = next(iter(self.columns))
        counts = self.columns[first].samples
        for name, column in self.columns.items():
            if column.sparse:
                raise DataError(_NO_SAMPLES, location=self.location(0, name))
            if not column.type.rank:
                raise DataError("a scalar has no samples", location=self.location(0, name))
            if (other := np.flatnonzero(column.samples != counts)).size:
                at = other[0]
                found = plural(int(column.samples[at]), "sample")
                message = f"it has {found} but field {first} has {counts[at]}"
                raise DataError(message, location=self.location(at, name))
        return counts

    def merged(self) -> dict[str, LoDTensor]:
        """Each field's samples as one tensor. Refuses an invalid LoD, or rows that vary."""
        self.require_valid()
        tensors = {}
        for name, column in self.columns.items():
            try:
                tensors[name] = column.merged()
            except DataError as error:
                error.location = self.location(error.location.record, name)
                raise
        return tensors

    def records(self) -> Iterator[tuple[Variable, ...]]:
        if not self.columns:
            return repeat((), len(self))
        return zip(*(column.each_tensor() for column in self.columns.values()), strict=True)

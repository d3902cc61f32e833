"""Reads a dataset that `arrays_out` has laid out as named plain arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lodtool import limits
from lodtool.errors import DataError, Location
from lodtool.formats.arrays import Incoming, Listing, checksum_spans, needed_offsets
from lodtool.formats.batch import Batch, BlockBatch
from lodtool.formats.reader import EVERYTHING, CountedReader, CountedSpan, Ready, Span
from lodtool.formats.variables import Stretch, elements
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import DType
from lodtool.model.tensor import LoDTensor
from lodtool.storage.sources import Source
from lodtool.storage.spans import Place
from lodtool.wire.shapes import require_shapes


@dataclass
class _Stored:
    """An array that can be read a range at a time."""

    key: str
    values: Array | Stretch
    length: int
    """Along its first dim."""
    width: int

    @classmethod
    def of(cls, array: Incoming) -> "_Stored":
        # A compressed array cannot be entered in the middle, so it is held whole.
        values = array.values if isinstance(array.values, Stretch) else array.values()
        if not array.shape:
            raise array.fault("the array is a scalar")
        return cls(array.key, values, array.shape[0], math.prod(array.shape[1:]))

    def read(self, start: int, stop: int) -> Array:
        part = elements(self.values, start * self.width, stop * self.width)
        return part() if callable(part) else part.copy()

    def offsets(self, start: int, stop: int, into: int | None) -> Ints:
        """Entries `start` to `stop`, inclusive, which cut something of the length `into`."""
        offsets = self.read(start, stop + 1)
        first, last = int(offsets[0]), int(offsets[-1])
        if (offsets[1:] < offsets[:-1]).any():
            fault = "the offsets decrease"
        elif first < 0 or (first and not start):
            fault = f"the offsets start at {first:,}"
        elif into is not None and (last > into or (last < into and stop == self.length - 1)):
            fault = f"the offsets reach {last:,}, but what they cut has {into:,} items"
        else:
            return offsets
        raise DataError(fault, "tensor", Location(field=self.key))


@dataclass
class _StoredField:
    dtype: DType
    row: tuple[int, ...]
    values: _Stored
    cuts: list[_Stored]
    """Where each record's samples start, and then each level of the LoD."""
    ragged: tuple[_Stored, _Stored] | None
    """Each record's dims, and where its elements start."""

    @classmethod
    def of(cls, arrays: Listing, name: str) -> "_StoredField":
        values, ragged = arrays[f"{name}.values"], None
        levels = sum(f"{name}.offsets.{n}" in arrays for n in range(limits.MAX_LEVELS))
        keys = ["records", *(f"offsets.{number}" for number in range(levels))]
        cuts = [needed_offsets(arrays, f"{name}.{key}") for key in keys]
        if empty := next((array for array in cuts if not array.shape[0]), None):
            raise empty.fault("offsets start with a 0, but the array is empty")
        if f"{name}.dims" in arrays:
            dims, starts = (
                needed_offsets(arrays, f"{name}.dims", 2),
                needed_offsets(arrays, f"{name}.starts"),
            )
            if not dims.shape[0] + 1 == starts.shape[0] == cuts[0].shape[0] or values.shape[1:]:
                raise dims.fault("it needs flat values, and a row for each record and each start")
            ragged = _Stored.of(dims), _Stored.of(starts)
        dtype, stored = values.tensor_dtype(), [_Stored.of(array) for array in cuts]
        return cls(dtype, values.shape[1:], _Stored.of(values), stored, ragged)

    def column(self, records: range) -> Column:
        start, stop, levels = records.start, records.stop, []
        # Where rows vary, the offsets are held against the dims instead.
        height = None if self.ragged else self.values.length
        for cuts, below in zip(self.cuts, [*self.cuts[1:], None], strict=True):
            offsets = cuts.offsets(start, stop, below.length - 1 if below else height)
            start, stop = int(offsets[0]), int(offsets[-1])
            levels.append(offsets - start)
        rows = LoDTensor.wrap(np.empty((stop - start, 0), np.uint8), levels[1:])
        column = Column.from_tensor(rows, np.diff(levels[0]), self.dtype)
        if self.ragged:
            return self._reshape(column, records, *self.ragged)
        dims = np.empty((len(records), 1 + len(self.row)), np.int64)
        dims[:, 0], dims[:, 1:] = column.heights, self.row
        return replace(column, dims=dims, source=self.values.read(start, stop))

    def _reshape(self, column: Column, records: range, shapes: _Stored, starts: _Stored) -> Column:
        dims = shapes.read(records.start, records.stop).reshape(len(records), shapes.width)
        bounds = starts.offsets(records.start, records.stop, self.values.length)
        try:
            require_shapes(self.dtype, dims, np.diff(bounds))
        except DataError as error:
            raise DataError(error.message, "tensor", Location(field=shapes.key)) from None
        heights = dims[:, 0] if shapes.width else 0
        if np.any(heights != column.heights):
            message = "the first dims differ from the numbers of rows that the offsets give"
            raise DataError(message, "tensor", Location(field=shapes.key))
        return replace(column, dims=dims, source=self.values.read(int(bounds[0]), int(bounds[-1])))


@dataclass
class _Records:
    path: str
    fields: dict[str, _StoredField]
    records: range
    size: int

    def read(self) -> Iterator[Batch]:
        try:
            columns = {name: one.column(self.records) for name, one in self.fields.items()}
        except DataError as error:
            raise error.at(path=self.path) from None
        place = Place(self.path, self.records.start, len(self.records))
        yield BlockBatch(place, [Block(columns, np.arange(len(self.records)))])


@dataclass
class _Read(Ready):
    records: range = range(0)


class ArraysDataset(CountedReader):
    def __init__(self, source: Source, format: str, arrays: Listing, names: list[str]) -> None:
        super().__init__(source)
        self.format, self._arrays, self._names = format, arrays, names

    @cached_property
    def _fields(self) -> dict[str, _StoredField]:
        try:
            fields = {name: _StoredField.of(self._arrays, name) for name in self._names}
            if len({one.cuts[0].length for one in fields.values()}) > 1:
                raise DataError("the fields disagree on the number of records", "tensor")
        except DataError as error:
            raise error.at(path=self.source.name) from None
        return fields

    def count(self) -> int:
        return next(iter(self._fields.values())).cuts[0].length - 1

    def record(self, number: int) -> Batch:
        return next(_Records(self.source.name, self._fields, range(number, number + 1), 0).read())

    def all_spans(self, size: int) -> Iterator[CountedSpan]:
        count = self.count()
        total = sum(array.nbytes for array in self._arrays.values())
        step, stored = max(size * count // max(total, 1), 1), self.source.measure()
        # Arrays that are held in memory are not sent to the workers again with every span.
        held = not all(isinstance(array.values, Stretch) for array in self._arrays.values())
        for start in range(0, count, step):
            records = range(start, min(start + step, count))
            span = _Records(self.source.name, self._fields, records, stored * len(records) // count)
            yield _Read(list(span.read()), span.size, records) if held else span

    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        yield from super().spans(size, wanted)
        if wanted == EVERYTHING:
            yield from checksum_spans(self._arrays)

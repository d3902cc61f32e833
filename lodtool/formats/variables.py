"""What the readers of models share: a model is one record, whose variables are read on demand."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lodtool.errors import DataError, Finding, Location
from lodtool.formats.batch import Batch, Fields, LastingBatch
from lodtool.formats.reader import EVERYTHING, Reader, Ready, Span
from lodtool.model import dtypes
from lodtool.model.arrays import Array
from lodtool.model.column import Block, Column, Sparse
from lodtool.model.dtypes import DType
from lodtool.model.ranges import as_bytes
from lodtool.model.rules import Level
from lodtool.model.selected_rows import SelectedRows, Variable
from lodtool.storage.sources import Source
from lodtool.storage.spans import Place
from lodtool.wire import foreign
from lodtool.wire.variables import Kind

# Small enough to stay in the processor's cache between being read and being written.
PIECE_BYTES = 1 << 20
# Gives a flat array in memory of its own. It is picklable, and works as long as the input is open.
Load = Callable[[], Array]


@dataclass(frozen=True)
class Stretch:
    """Elements that lie back to back in a source. Calling it reads them."""

    source: Source
    start: int
    dtype: DType
    count: int

    def __call__(self) -> Array:
        data = np.empty(self.count * self.dtype.itemsize, np.uint8)
        with self.source.open() as handle:
            handle.read_into(self.start, data.data)
        return data.view(self.dtype.numpy)

    def part(self, start: int, stop: int) -> "Stretch":
        return replace(self, start=self.start + start * self.dtype.itemsize, count=stop - start)

    def pieces(self) -> Iterator[memoryview]:
        """The bytes, through one buffer that each piece overwrites."""
        size = self.count * self.dtype.itemsize
        step = max(PIECE_BYTES, 16 * self.source.skip_bytes)
        buffer = np.empty(min(size, step), np.uint8).data
        with self.source.open() as handle:
            for at in range(0, size, step):
                handle.read_into(self.start + at, piece := buffer[: size - at])
                yield piece


def elements(values: Array | Load, start: int, stop: int) -> Array | Load:
    """A range of a column's `source`, still unread if it lies in a file as it is."""
    if isinstance(values, Stretch):
        return values.part(start, stop)
    return (values() if callable(values) else values)[start:stop]


def pieces(column: Column) -> Iterator[memoryview]:
    """The bytes of a column's values. Each piece is valid until the next is asked for."""
    if isinstance(column.source, Stretch):
        yield from column.source.pieces()
    else:
        yield as_bytes(column.fetch()).data


def refuse_foreign(source: Source) -> None:
    """Name a file that is of a known, other kind, such as a Git LFS pointer."""
    if name := foreign.name_file(source.peek(0, 256)):
        raise DataError(name, "magic", Location(source.name))


def one_record(dtype: DType, dims: tuple[int, ...], values: Array | Load) -> Column:
    return Column(dtype, np.array([dims], np.int64), [], values)


@dataclass
class Slot:
    """One variable of a model, as its headers describe it."""

    dtype: DType
    dims: tuple[int, ...]
    values: Load
    kind: Kind = "tensor"
    levels: list[Load] = field(default_factory=list)
    rows: Load | None = None
    """A SelectedRows' ids, of which it has `ids`."""
    ids: int = 0
    height: int = 0
    variable: str | None = None
    """Its name in the program, where the file keeps it under another."""
    structured: str | None = None
    """Its key in a state_dict."""

    @classmethod
    def of(cls, variable: Variable) -> "Slot":
        if isinstance(variable, SelectedRows):
            data, rows = variable.values, variable.rows
            slot = cls(dtypes.from_numpy(data.dtype), data.shape, data.flatten, "selected_rows")
            return replace(slot, rows=rows.copy, ids=len(rows), height=variable.height)
        data, levels = variable.data, [level.copy for level in variable.lod]
        return cls(dtypes.from_numpy(data.dtype), data.shape, data.flatten, levels=[*levels])

    def column(self) -> Column:
        column = one_record(self.dtype, self.dims, self.values)
        column.levels = [Level.of(load()) for load in self.levels]
        column.sparse = Sparse(self.rows(), self.height) if self.rows else None
        return column


@dataclass
class Model:
    slots: dict[str, Slot]
    notes: list[str] = field(default_factory=list)
    """What a user should know about the names."""
    warnings: list[Finding] = field(default_factory=list)


def _batch(path: str, slots: dict[str, Slot]) -> Batch:
    columns = {name: slot.column() for name, slot in slots.items()}
    return LastingBatch(Place(path, 0, 1), [Block(columns, np.zeros(1, np.int64))])


@dataclass
class _Whole:
    path: str
    slots: dict[str, Slot]
    size: int

    def read(self) -> Iterator[Batch]:
        yield _batch(self.path, self.slots)


class ModelReader(Reader):
    """An input that is one record of named variables."""

    is_model = True

    @abstractmethod
    def _parse(self) -> Model:
        """Read the headers. This waits for the first use, so that `validate` can report a fault."""

    @cached_property
    def model(self) -> Model:
        try:
            model = self._parse()
        except DataError as error:
            raise error.at(path=self.source.name) from None
        if not model.slots:
            raise DataError("there are no variables", "empty", Location(self.source.name))
        return model

    @property
    def is_read(self) -> bool:
        return "model" in vars(self)

    @property
    def size(self) -> int:
        """The bytes that hold the variables, without the program."""
        return self.source.measure()

    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        if 0 in wanted:
            if self.model.warnings:
                yield Ready([*self.model.warnings])
            yield _Whole(self.source.name, self.model.slots, self.size)

    def count(self) -> int:
        return int(bool(self.model.slots))

    def record(self, number: int) -> Batch:
        return _batch(self.source.name, self.model.slots)

    def tensors(self, number: int, fields: Fields) -> dict[str, Variable]:
        slots = fields.apply(self.model.slots)
        return {name: slot.column().tensors()[0] for name, slot in slots.items()}

"""Lays models and datasets out as named plain arrays, for .npz and safetensors.

Both formats hold each array in one piece, so a dataset waits in a temporary file until all of it
has been seen. docs/models.md describes the layouts.
"""

import math
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, NamedTuple

from lodtool.errors import DataError, Location
from lodtool.formats.batch import Batch, fields_change
from lodtool.formats.reader import Done
from lodtool.formats.sink import Sink
from lodtool.formats.variables import pieces
from lodtool.formats.weights import Note, flatten, gather, keyed
from lodtool.model import dtypes
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import INT64, DType
from lodtool.model.ranges import as_bytes, to_offsets
from lodtool.storage.outputs import Output
from lodtool.storage.paths import blaming
from lodtool.wire.tensors import Buffer


class Outgoing(NamedTuple):
    """An array to write."""

    key: str
    dtype: DType
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Buffer]]
    note: Note

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def noting_dtype(self, stored: DType | None) -> Note:
        """The note, which names the dtype if the format has `stored` in its place."""
        return self.note if stored == self.dtype else self.note | {"dtype": self.dtype.name}


def plain(dtype: DType) -> DType:
    """Only Paddle tells size_t from uint64."""
    return dtypes.from_numpy(dtype.numpy)


class _Spool:
    """Many growing arrays in one temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0
        self._extents: dict[str, list[tuple[int, int]]] = {}

    def append(self, key: str, array: Array) -> None:
        self._extents.setdefault(key, []).append((self._size, array.nbytes))
        self._size += self._file.write(as_bytes(array).data)

    def pieces(self, key: str) -> Iterator[bytes]:
        for start, size in self._extents[key]:
            self._file.seek(start)
            yield self._file.read(size)


@dataclass
class _Field:
    """One field of a dataset, as it grows in the spool."""

    name: str
    spool: _Spool
    dtype: DType
    row: tuple[int, ...] | None
    """The dims but the first, as long as all the records share them."""
    rank: int
    ends: dict[str, int] = field(default_factory=dict)
    """The last offset so far of each array of offsets."""
    counts: dict[str, int] = field(default_factory=dict)
    height: int = 0

    def _continue(self, part: str, offsets: Ints) -> None:
        more = offsets[part in self.ends :] + self.ends.get(part, 0)
        self.spool.append(f"{self.name}.{part}", more)
        self.ends[part] = self.ends.get(part, 0) + int(offsets[-1])
        self.counts[part] = self.counts.get(part, 0) + len(more)

    def add(self, column: Column) -> None:
        if column.row != self.row:
            self.row = None
        self.height += int(column.heights.sum())
        self.spool.append(f"{self.name}.values", column.values)
        self.spool.append(f"{self.name}.dims", column.dims)
        for number, offsets in enumerate(column.merged_lod()):
            self._continue(f"offsets.{number}", offsets)
        self._continue("records", to_offsets(column.samples))
        self._continue("starts", column.bounds)

    def arrays(self) -> Iterator[Outgoing]:
        shapes: dict[str, tuple[int, ...]] = {"values": (self.ends["starts"],)}
        shapes |= {part: (count,) for part, count in self.counts.items()}
        if self.row is not None:
            shapes["values"] = (self.height, *self.row)
            del shapes["starts"]
        else:
            shapes["dims"] = (self.counts["records"] - 1, self.rank)
        for part, shape in shapes.items():
            key, dtype = f"{self.name}.{part}", self.dtype if part == "values" else INT64
            yield Outgoing(key, dtype, shape, partial(self.spool.pieces, key), {})


def _valid_blocks(batch: Batch) -> list[Block]:
    blocks = batch.kept_blocks()
    for block in blocks:
        if any(column.sparse for column in block.columns.values()):
            message = "a dataset cannot hold a SelectedRows; `--keys variables` writes a model"
            raise DataError(message, location=block.location(0))
        block.require_valid()
    return blocks


def _spool_dataset(results: Iterable[Done[list[Block]]], spool: _Spool) -> list[Outgoing]:
    fields: list[_Field] = []
    first = None
    for place, block in ((done.place, block) for done in results for block in done.value):
        if first is None:
            first = block.types
            for name, column in block.columns.items():
                fields.append(_Field(name, spool, column.dtype, column.row, column.type.rank))
        if change := fields_change(first, block.types):
            message = f"arrays hold records of one schema, but this one has {change}"
            raise DataError(message, "schema", place.resolve(block.location(0)))
        for one, column in zip(fields, block.columns.values(), strict=True):
            one.add(column)
    if not fields:
        raise DataError("there are no tensors to write", "empty")
    return [array for one in fields for array in one.arrays()]


class ArraysSink(Sink[list[Block]]):
    options = ("keys",)
    bulky = True

    @abstractmethod
    def write_arrays(self, arrays: list[Outgoing], out: Output) -> None: ...

    def _writes_model(self) -> bool:
        return self.chosen.keys is not None or self.inputs.is_model

    def job(self) -> Callable[[Batch], list[Block]]:
        return Batch.kept_blocks if self._writes_model() else _valid_blocks

    def write(self, results: Iterator[Done[list[Block]]], out: Output) -> None:
        if self._writes_model():
            weights = gather(self.inputs, results)
            flats = flatten(keyed(self.inputs, weights, self.chosen.keys or "variables"))
            arrays = [
                Outgoing(f.key, c.dtype, tuple(c.dims[0].tolist()), partial(pieces, c), f.note)
                for f, c in ((flat, flat.column) for flat in flats)
            ]
            self.write_arrays(arrays, out)
            return
        folder = self.inputs.temp_dir or tempfile.gettempdir()
        with (
            blaming(folder, "spool the arrays (see --temp-dir)"),
            tempfile.TemporaryFile(prefix=".lodtool-", dir=folder) as file,
        ):
            self.write_arrays(_spool_dataset(results, _Spool(file)), out)


def refusal(array: Outgoing, message: str) -> DataError:
    return DataError(message, location=Location(field=array.key))

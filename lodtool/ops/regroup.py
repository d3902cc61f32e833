"""Samples without their records: how they are read, cut, joined and made into records again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from lodtool.errors import DataError, Location
from lodtool.formats.batch import Batch, fields_change
from lodtool.formats.inputs import Inputs
from lodtool.model.arrays import Ints
from lodtool.model.column import Block, Column
from lodtool.model.schema import Schema
from lodtool.model.tensor import LoDTensor
from lodtool.storage.outputs import Output
from lodtool.storage.stored import Stored
from lodtool.wire.columns import encode_columns
from lodtool.wire.records import Records

T = TypeVar("T")
# The most records that one task encodes. However small they are, each costs a row in many arrays.
TASK_RECORDS = 1 << 15


class Kind(NamedTuple):
    """What samples must have in common to share a record."""

    names: tuple[str, ...]
    schema: Schema
    rows: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, run: Block) -> Kind:
        rows = tuple(tuple(column.dims[0, 1:].tolist()) for column in run.columns.values())
        return cls(tuple(run.columns), run.schema, rows)

    def require(self, other: Kind, where: Location, advice: str = "") -> None:
        """Raise `DataError` unless the `other` samples can join these."""
        if other == self:
            return
        old, new = (dict(zip(kind.names, kind.schema, strict=True)) for kind in (self, other))
        reshaped = (
            f"rows of shape {list(now)} in {name}, in place of {list(was)}"
            for name, was, now in zip(other.names, self.rows, other.rows, strict=False)
            if was != now
        )
        if not (change := fields_change(old, new) or next(reshaped, None)):
            return
        message = f"its samples cannot share a record with earlier ones: it has {change}{advice}"
        raise DataError(message, "schema", where)


@dataclass
class Samples:
    """Consecutive samples of one kind, as one tensor a field."""

    kind: Kind
    tensors: list[LoDTensor]

    @classmethod
    def of(cls, run: Block) -> Samples:
        """Refuses an invalid LoD, and fields that disagree on the number of samples."""
        run.require_valid()
        run.samples()
        return cls.unchecked(run)

    @classmethod
    def unchecked(cls, run: Block) -> Samples:
        return cls(Kind.of(run), [column.merged() for column in run.columns.values()])

    @classmethod
    def none(cls, kind: Kind) -> Samples:
        tensors = [
            LoDTensor(np.empty((0, *row), field.dtype.numpy), [[0]] * field.levels)
            for field, row in zip(kind.schema, kind.rows, strict=True)
        ]
        return cls(kind, tensors)

    @classmethod
    def join(cls, parts: list[Samples]) -> Samples:
        if len(parts) == 1:
            return parts[0]
        fields = zip(*(part.tensors for part in parts), strict=True)
        return cls(parts[0].kind, [LoDTensor.join(list(field)) for field in fields])

    def __len__(self) -> int:
        return self.tensors[0].samples if self.tensors else 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for t in self.tensors for array in (t.data, *t.lod))

    def slice(self, start: int, stop: int) -> Samples:
        if (start, stop) == (0, len(self)):
            return self
        return Samples(self.kind, [tensor.slice(start, stop) for tensor in self.tensors])

    def block(self, counts: Ints) -> Block:
        """Cut into records of `counts[i]` samples."""
        fields = zip(self.kind.names, self.kind.schema, self.tensors, strict=True)
        columns = {name: Column.from_tensor(t, counts, field.dtype) for name, field, t in fields}
        return Block(columns, np.arange(len(counts)))

    def encode(self, counts: Ints, first: int) -> Records:
        """Build the output's records from number `first` on, refusing an invalid LoD."""
        columns = self.block(counts).columns
        for name, column in columns.items():
            for level, (_, bounds) in enumerate(column.levels):
                # Cutting a valid LoD can break this one rule only.
                if (short := np.flatnonzero(np.diff(bounds) < 2)).size:
                    raise DataError(
                        f"record {first + short[0]} of the output would hold only empty samples "
                        f"of field {name}, and Paddle refuses a LoD with no sequence at level "
                        f"{level}; use larger batches, or drop them with `rebatch --min-length 1`",
                        "lod-short",
                    )
        return encode_columns(columns.values(), len(counts))


def read_samples(batch: Batch) -> list[tuple[int, Samples]]:
    """Each run of like records: the number of its first, and its samples."""
    return [(int(run.index[0]), Samples.of(run)) for run in batch.runs()]


def write_chunks(
    inputs: Inputs, encode: Callable[[T], list[Stored]], tasks: Iterable[T], out: Output
) -> int:
    """Encode on the workers and write in order. Returns the number of records."""
    records = 0
    with closing(inputs.workers.map(encode, tasks, threads=True)) as results:
        for _, chunks in results:
            for chunk in chunks:
                out.write(chunk.data)
                records += chunk.records
    return records

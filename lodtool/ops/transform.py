"""The changes that `convert` can make to columns on their way to a sink."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lodtool.errors import DataError, Location
from lodtool.formats.batch import Batch, BlockBatch, LastingBatch
from lodtool.model import casts, lod, rules
from lodtool.model.arrays import Array
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import DType
from lodtool.model.rules import Level

Cast = Callable[[Array, DType, DType], tuple[Array, Array]]


def _cast(column: Column, new: DType, cast: Cast) -> Column:
    values, lost = cast(column.values, column.dtype, new)
    if lost.any():
        at = int(lost.argmax())
        record = int(np.searchsorted(column.bounds, at, "right")) - 1
        message = f"--cast would lose the value {column.values[at]}, which {new.name} cannot hold"
        raise DataError(message, location=Location(record=record))
    return replace(column, dtype=new, source=values)


def _cast_later(column: Column, new: DType, cast: Cast, where: Location) -> Array:
    try:
        return _cast(replace(column, source=column.fetch()), new, cast).values
    except DataError as error:
        raise DataError(error.message, location=where) from None


def _from_absolute(column: Column) -> Column:
    if (invalid := np.flatnonzero(column.first_faults(absolute=True))).size:
        raise column.lod_fault(int(invalid[0]), absolute=True).to_error().at(record=int(invalid[0]))
    levels = []
    for level, below in pairwise(column.levels):
        offsets, unclear = rules.to_relative(level, below)
        if unclear.any():
            record = int(np.searchsorted(level.bounds, unclear.argmax(), "right")) - 1
            try:
                lod.to_relative(column.lod(record))  # For its message.
            except DataError as error:
                raise error.at(record=record) from None
        levels.append(Level(offsets, level.bounds))
    return replace(column, levels=[*levels, column.levels[-1]])


@dataclass
class Transform:
    """A job that changes a batch and `then` hands it to another."""

    changes: dict[DType, DType]
    from_abs: bool
    then: Callable[[Batch], Any]
    cast: Cast = casts.cast

    def __call__(self, batch: Batch) -> Any:
        # A GPU may have cast the batch as it decoded it.
        changes = {} if getattr(batch, "is_cast", False) else self.changes
        if changes or self.from_abs:
            blocks = [self._change(batch, block, changes) for block in batch.blocks()]
            batch = (LastingBatch if batch.lasting else BlockBatch)(batch.place, blocks)
        return self.then(batch)

    def _change(self, batch: Batch, block: Block, changes: dict[DType, DType]) -> Block:
        columns = {}
        for name, column in block.columns.items():
            try:
                if self.from_abs and len(column.levels) > 1:
                    column = _from_absolute(column)
                if (new := changes.get(column.dtype)) and batch.lasting:
                    # A model is cast a variable at a time, as its sink reads it.
                    where = Location(batch.place.path, field=name)
                    later = partial(_cast_later, column, new, self.cast, where)
                    column = replace(column, dtype=new, source=later)
                elif new:
                    column = _cast(column, new, self.cast)
            except DataError as error:
                error.location = block.location(error.location.record, name).within(error.location)
                raise
            columns[name] = column
        return Block(columns, block.index)

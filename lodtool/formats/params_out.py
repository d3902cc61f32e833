"""Writes Paddle's own weight files: combined (.pdiparams), state_dict (.pdparams), and a table."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lodtool.errors import DataError, Location, plural
from lodtool.formats.batch import Batch, is_numbered
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import Done
from lodtool.formats.sink import Sink
from lodtool.formats.variables import pieces
from lodtool.formats.weights import Flat, Weight, flatten, gather, keyed, used_values
from lodtool.model.column import Block, Column
from lodtool.model.selected_rows import Shard, merge_ids
from lodtool.storage.outputs import Output
from lodtool.wire import tensors, variables
from lodtool.wire.values import encode_headers

# No tensor starts like this, so a combined file that ends with it is refused.
UNFINISHED = b"\0\0\0\0fail"
# The table that paddle.save adds, by which paddle.load gives tensors their variables' names.
_NAMES_KEY = "StructuredToParameterName@@"


class ModelSink(Sink[list[Block]]):
    """A format that holds one record of named variables."""

    bulky = True

    def job(self) -> Callable[[Batch], list[Block]]:
        return Batch.kept_blocks


def _write_values(column: Column, out: Output) -> None:
    for piece in pieces(column):
        out.write(piece)


class CombinedSink(ModelSink):
    unfinished = UNFINISHED

    def write(self, results: Iterator[Done[list[Block]]], out: Output) -> None:
        weights = gather(self.inputs, results)
        for weight in weights:
            if weight.column.sparse:
                reason = "a combined file cannot hold a SelectedRows"
                raise weight.refusal(f"{reason}; `merge` writes one as a variable file")
        # Numbered fields stand for names that were lost, and keep the order that those had.
        numbered = is_numbered([weight.name for weight in weights])
        for weight in sorted(weights, key=lambda w: (len(w.name) * numbered, w.name)):
            column = weight.column
            if not weight.vocabulary:
                dims = tuple(column.dims[0].tolist())
                out.write(b"".join(encode_headers(column.lod(0), column.dtype, dims)))
            _write_values(column, out)


def merge_tables(inputs: Inputs, mixed_heights: bool, out: Output) -> None:
    """Write every variable of the inputs, as the shards of one table, to a variable file."""
    shards, values = [], []
    for done in inputs.map(Batch.kept_blocks, threads=True):
        for name, column in done.value[0].columns.items():
            weight = Weight(name, column, Location(done.place.path, field=name))
            if not column.sparse:
                raise weight.refusal("this is no SelectedRows, so it is no shard of the table")
            values.append(used_values(weight))
            shards.append(Shard(*column.sparse, column.dtype, column.dims[0].tolist()))
    rows, height = merge_ids(shards, mixed_heights)
    if repeats := len(rows) - len(np.unique(rows)):
        inputs.notify(f"the table has {plural(repeats, 'row')} for an id that came before")
    for piece in variables.encode_rows_header(rows, height):
        out.write(piece)
    out.write(tensors.encode_data_header(shards[0].dtype, (len(rows), *shards[0].dims[1:])))
    for column in values:
        _write_values(column, out)


@dataclass
class _Pickled:
    """Pickles as the array, which is read only then."""

    column: Column

    def __reduce__(self) -> tuple[Any, ...]:
        column = self.column
        dtype = np.dtype("uint16") if column.dtype.name == "bfloat16" else column.dtype.numpy
        state = 1, tuple(column.dims[0].tolist()), dtype, False, column.fetch().tobytes()
        # An array's own pickle names a private module that NumPy 1 does not have.
        return np.ndarray, ((0,), "b"), state


def _state(flat: Flat) -> object:
    name = flat.column.dtype.name
    if name == "uint16" or name.startswith("float8"):
        reason = (
            "Paddle would read uint16 as bfloat16" if name == "uint16" else "NumPy has no float8"
        )
        way_out = f"--cast {name}:{'int32' if name == 'uint16' else 'float16'} keeps the values"
        raise DataError(f"{reason} in a .pdparams; {way_out}", location=flat.where)
    if flat.note.get("vocabulary"):
        return variables.decode_vocabulary(flat.column.fetch().tobytes())
    return _Pickled(flat.column)


class StateDictSink(ModelSink):
    options = ("keys",)

    def write(self, results: Iterator[Done[list[Block]]], out: Output) -> None:
        keys = self.chosen.keys or "structured"
        flats = flatten(keyed(self.inputs, gather(self.inputs, results), keys))
        state = {flat.key: _state(flat) for flat in flats}
        if keys == "structured":
            state[_NAMES_KEY] = {flat.key: flat.note.get("variable", flat.key) for flat in flats}
        pickler = pickle.Pickler(out, protocol=4)
        # The memo would keep every array alive until the end.
        pickler.fast = True
        pickler.dump(state)

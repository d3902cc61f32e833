"""Writes Parquet and Arrow IPC, and offers a dataset as an Arrow stream."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from lodtool.errors import DataError, Location, UsageError, plural
from lodtool.formats import arrow_columns
from lodtool.formats.arrow_columns import numbers
from lodtool.formats.arrow_layout import EMPTY_KEY, LAYOUT, RECORD, SAMPLE, TYPE_KEY, Kind
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs
from lodtool.formats.outlet import Outlet
from lodtool.formats.reader import Done
from lodtool.formats.sink import Sink
from lodtool.model.arrays import Ints
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import BY_NAME
from lodtool.model.ranges import to_offsets
from lodtool.storage.outputs import Output

_BY_RECORD = "--rows records stores a row a record"


@dataclass
class Part:
    """The rows for a run of records of one type."""

    kinds: dict[str, Kind]
    arrays: dict[str, pa.Array]
    rows: Ints
    """How many each record has."""
    record: int
    """The first record's position in its batch."""


def _by_sample(block: Block) -> Part:
    block.require_valid()
    try:
        rows = block.samples()
    except DataError as error:
        error.message += f"; {_BY_RECORD}"
        raise
    kinds, arrays = {}, {}
    for name, column in block.columns.items():
        tensor = column.merged()
        kinds[name] = Kind(column.dtype, tensor.data.shape[1:], len(tensor.lod))
        arrays[name] = arrow_columns.from_samples(tensor, kinds[name])
    return Part(kinds, arrays, rows, int(block.index[0]))


def _by_record(block: Block) -> Part:
    block.require_valid()
    kinds = {name: Kind(column.dtype, whole=True) for name, column in block.columns.items()}
    arrays = {n: arrow_columns.from_records(c, kinds[n]) for n, c in block.columns.items()}
    return Part(kinds, arrays, np.ones(len(block), np.int64), int(block.index[0]))


def to_parts(whole: bool, batch: Batch) -> list[Part]:
    """The job."""
    if whole:
        return [_by_record(block.pairs()) for block in batch.blocks()]
    return [_by_sample(run.pairs()) for run in batch.runs()]


def _misfit(first: dict[str, Kind], part: Part) -> DataError:
    apart = "a table has one set of columns, so convert the parts apart with --records A:B"
    where = Location(record=part.record)
    if first.keys() != part.kinds.keys():
        now, was = (
            f"{plural(len(kinds), 'field')} ({', '.join(list(kinds)[:10])})"
            for kinds in (part.kinds, first)
        )
        return DataError(f"the record has {now} but the first has {was}; {apart}", "schema", where)
    name = next(name for name in first if first[name] != part.kinds[name])
    way_out = _BY_RECORD if first[name].dtype == part.kinds[name].dtype else apart
    message = f"its rows are {part.kinds[name]} but the first record's are {first[name]}; {way_out}"
    return DataError(message, location=where._replace(field=name))


def _alike(results: Iterable[Done[list[Part]]]) -> Iterator[Part]:
    """The parts, which must all have the first one's types."""
    first = None
    for done in results:
        for part in done.value:
            first = part.kinds if first is None else first
            if part.kinds != first:
                error = _misfit(first, part)
                error.location = done.place.resolve(error.location)
                raise error
            yield part


def _fields(part: Part) -> list[pa.Field]:
    return [
        pa.field(name, part.arrays[name].type, metadata={TYPE_KEY: str(kind)})
        for name, kind in part.kinds.items()
    ]


class Group(NamedTuple):
    """Whole records to be written together."""

    table: pa.Table
    empty: list[int]
    """For each record with no samples, the number of the group's rows before it."""


class _Grouper:
    """Adds the columns that restore the records."""

    def __init__(self, first: Part, whole: bool) -> None:
        if taken := first.kinds.keys() & {RECORD, SAMPLE, LAYOUT}:
            raise DataError(
                f"a table keeps the name {min(taken)} for itself; --names gives another"
            )
        self._names, self._whole, self._records = list(first.kinds), whole, 0
        layout = {name: str(kind) for name, kind in first.kinds.items() if not kind.is_plain}
        self._layout = _text(orjson.dumps(layout)) if layout else None
        extras = self._extras(np.empty(0, np.int64))
        self.schema = pa.schema([*_fields(first), *((n, a.type) for n, a in extras.items())])

    def _extras(self, rows: Ints) -> dict[str, pa.Array]:
        records = np.repeat(np.arange(self._records, self._records + len(rows)), rows)
        self._records += len(rows)
        extras = {RECORD: numbers(records)}
        if not self._whole:
            firsts = np.repeat(to_offsets(rows)[:-1], rows)
            extras[SAMPLE] = numbers(np.arange(len(records)) - firsts)
        if self._layout is not None:
            zeros = numbers(np.zeros(len(records), np.int8))
            extras[LAYOUT] = pa.DictionaryArray.from_arrays(zeros, self._layout, safe=False)
        return extras

    def groups(self, parts: Iterable[Part], least: int) -> Iterator[Group]:
        batches: list[pa.RecordBatch] = []
        empty: list[int] = []
        rows = size = 0
        for part in parts:
            arrays = [*map(part.arrays.get, self._names), *self._extras(part.rows).values()]
            batches.append(pa.RecordBatch.from_arrays(arrays, schema=self.schema))
            empty += (rows + np.cumsum(part.rows)[part.rows == 0]).tolist()
            rows += len(batches[-1])
            # An array costs some memory of its own, which counts where the inputs are tiny.
            size += batches[-1].get_total_buffer_size() + 1024 * len(arrays)
            if size >= least:
                yield Group(pa.Table.from_batches(batches), empty)
                batches, empty, rows, size = [], [], 0, 0
        if batches:
            yield Group(pa.Table.from_batches(batches), empty)


def _text(text: bytes) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, len(text)], np.int32))
    return pa.StringArray.from_buffers(1, offsets, pa.py_buffer(text))


class _TableSink(Sink[list[Part]]):
    options = ("rows",)
    unfinished = b"unfinished"
    bulky = True
    group_bytes: int

    def job(self) -> Callable[[Batch], list[Part]]:
        if self.chosen.rows not in (None, "samples", "records"):
            raise UsageError(f"--rows is samples or records, not {self.chosen.rows!r}")
        return partial(to_parts, self.chosen.rows == "records")

    def write(self, results: Iterator[Done[list[Part]]], out: Output) -> None:
        parts = _alike(results)
        first = next(parts, None) or Part({}, {}, np.empty(0, np.int64), 0)
        grouper, outlet = _Grouper(first, self.chosen.rows == "records"), Outlet(out)
        stream = pa.BufferedOutputStream(pa.PythonFile(outlet, "w"), 1 << 18)
        writer = None
        try:
            writer = self._start(stream, grouper.schema, first)
            self._fill(writer, grouper.groups(chain([first], parts), self.group_bytes))
            writer.close()
            stream.close()
        except BaseException:
            # pyarrow's writers add a footer whenever they are closed or collected.
            outlet.out = None
            for opened in filter(None, (writer, stream)):
                with suppress(Exception):
                    opened.close()
            raise

    @abstractmethod
    def _start(self, stream: pa.NativeFile, schema: pa.Schema, first: Part) -> Any: ...

    @abstractmethod
    def _fill(self, writer: Any, groups: Iterator[Group]) -> None: ...


def _repeating(path: str, array: pa.Array) -> Iterator[str]:
    """Parquet's names for those columns of an array that a dictionary may make smaller."""
    if isinstance(array, pa.StructArray):
        for field in array.type:
            yield from _repeating(f"{path}.{field.name}", array.field(field.name))
    elif array.type.num_fields:
        yield from _repeating(f"{path}.list.element", array.values)
    elif not pa.types.is_floating(array.type):
        yield path
    else:
        # Otherwise each row group of measurements builds a large dictionary and gives it up.
        trial = np.sort(arrow_columns.to_numpy(array[:4096]))
        if np.count_nonzero(trial[1:] != trial[:-1]) < 4000:
            yield path


class ParquetSink(_TableSink):
    group_bytes = 24 << 20

    def _start(self, stream: pa.NativeFile, schema: pa.Schema, first: Part) -> Any:
        import pyarrow.parquet as pq

        counters = [name for name in (RECORD, SAMPLE) if name in schema.names]
        repeating = (leaf for item in first.arrays.items() for leaf in _repeating(*item))
        return pq.ParquetWriter(
            stream,
            schema,
            use_dictionary=[*repeating, LAYOUT],
            column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
            # No query can skip rows by the range of a list's items.
            write_statistics=[field.name for field in schema if not field.type.num_fields],
            write_page_checksum=True,
        )

    def _fill(self, writer: Any, groups: Iterator[Group]) -> None:
        rows, empty = 0, []
        for group in groups:
            if len(group.table):
                writer.write_table(group.table)
            empty += [rows + place for place in group.empty]
            rows += len(group.table)
        if empty:
            writer.add_key_value_metadata({EMPTY_KEY: orjson.dumps(empty)})


class ArrowSink(_TableSink):
    group_bytes = 1 << 18

    def _start(self, stream: pa.NativeFile, schema: pa.Schema, first: Part) -> Any:
        return pa.ipc.new_file(stream, schema, options=pa.ipc.IpcWriteOptions(use_threads=False))

    def _fill(self, writer: Any, groups: Iterator[Group]) -> None:
        for table, empty in groups:
            arrays = [
                c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns
            ]
            batch = pa.RecordBatch.from_arrays(arrays, schema=table.schema)
            writer.write_batch(batch, {EMPTY_KEY: orjson.dumps(empty)} if empty else None)


def _stream_parts(batch: Batch) -> list[Part]:
    # DuckDB refuses a whole stream if one column is float16.
    def widened(column: Column) -> Column:
        if column.dtype.name != "float16":
            return column
        return replace(column, dtype=BY_NAME["float32"], source=column.values.astype(np.float32))

    runs = [run.pairs() for run in batch.runs()]
    return [
        _by_sample(
            Block({name: widened(column) for name, column in run.columns.items()}, run.index)
        )
        for run in runs
    ]


def export_stream(inputs: Inputs, requested_schema: object = None) -> object:
    """A capsule of the samples, without the extra columns. Past the first record it is lazy."""

    def parts(records: slice | None) -> Iterator[Part]:
        plan = inputs.plan(records=records)
        return _alike(inputs.map(_stream_parts, plan, threads=True, again=True))

    first = list(parts(slice(1)))
    schema = pa.schema(_fields(first[0]) if first else [])
    batches = (
        pa.RecordBatch.from_arrays([part.arrays[name] for name in schema.names], schema=schema)
        for part in parts(None)
    )
    return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__(requested_schema)

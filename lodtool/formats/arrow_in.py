"""Reads Parquet and Arrow tables, lodtool's own or any other tool's, as records.

The planner reads the rows in order and finds where records start. Workers make the tensors.
Only the rows themselves say where a record starts, so a table may be filtered, sorted or joined.
"""

import re
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from lodtool import limits
from lodtool.errors import DataError, Location, UsageError
from lodtool.formats import arrow_columns, arrow_layout
from lodtool.formats.arrow_columns import Cells
from lodtool.formats.arrow_files import PIECE_BYTES, IpcFile, ParquetFile, Piece, TableFile
from lodtool.formats.arrow_layout import LAYOUT, RECORD, SAMPLE, Kind
from lodtool.formats.batch import Batch, BlockBatch, Fields
from lodtool.formats.reader import EVERYTHING, SMALL_SPAN, Reader, Span, Trimmed, overlap
from lodtool.model.arrays import Ints
from lodtool.model.column import Block
from lodtool.storage.sources import Source
from lodtool.storage.spans import Place
from lodtool.storage.workers import Workers

# What pandas adds to a frame that was filtered or sorted.
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_lock = threading.Lock()


@dataclass
class Rows:
    """Rows that make whole records."""

    path: str
    parts: list[pa.RecordBatch]
    kinds: dict[str, Kind]
    edges: Ints
    """The table's row at which each record starts, and where the last one ends."""
    first_record: int
    offset: int
    size: int

    @property
    def records(self) -> range:
        return range(self.first_record, self.first_record + len(self.edges) - 1)

    def _cells(self, array: pa.Array, name: str, start: int, stop: int) -> Cells:
        low, high = self.edges[[start, stop]].tolist()
        return Cells(array.slice(low - self.edges[0], high - low), name, low)

    def read(self) -> Iterator[Batch]:
        count, samples = len(self.records), np.diff(self.edges)
        arrays = {name: self._column(name) for name in self.kinds}
        changes = np.zeros(count - 1, bool)
        for name in (name for name, kind in self.kinds.items() if kind.whole):
            changes |= arrow_columns.shape_changes(self._cells(arrays[name], name, 0, count))
        blocks = []
        for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), count]):
            columns = {}
            for name, kind in self.kinds.items():
                cells = self._cells(arrays[name], name, start, stop)
                columns[name] = (
                    arrow_columns.to_records(cells, kind)
                    if kind.whole
                    else arrow_columns.to_samples(cells, kind, samples[start:stop])
                )
            blocks.append(Block(columns, np.arange(start, stop)))
        yield BlockBatch(Place(self.path, self.first_record, count), blocks)

    def _column(self, name: str) -> pa.Array:
        try:
            return pa.concat_arrays([part.column(name) for part in self.parts])
        except pa.ArrowException as error:
            message = f"the rows of column {name} from {self.edges[0]} on cannot be joined: {error}"
            raise DataError(message, "tensor") from None


class Mark(NamedTuple):
    """A place from which reading can start: the first row of a record."""

    record: int = 0
    row: int = 0


class _Starts:
    """Finds the rows that start a record, piece after piece."""

    def __init__(self, keys: Sequence[str], batch_size: int) -> None:
        self._keys = keys
        self._batch_size = batch_size
        self._last: dict[str, Ints] = {}

    def find(self, piece: Piece) -> Ints:
        first, stop = piece.first_row, piece.first_row + len(piece.rows)
        if not self._keys or first == stop:
            return np.arange(first + -first % self._batch_size, stop, self._batch_size)
        starts = np.zeros(len(piece.rows), bool)
        starts[0] = not self._last
        for key in self._keys:
            values = Cells(piece.rows.column(key), key, first).integers()
            before = np.concatenate([self._last.get(key, values[:1]), values[:-1]])
            # Where tables were joined, equal record numbers may meet, but the samples start again.
            starts |= values != before if key == RECORD else values <= before
            self._last[key] = values[-1:]
        return first + np.flatnonzero(starts)


class TableReader(Reader):
    survives_fork = False

    def __init__(self, source: Source, format: str) -> None:
        super().__init__(source)
        self.format = format
        self._workers: Workers | None = None
        self._cursor: tuple[Iterator[Rows], range, Batch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cursor": None}

    @cached_property
    def _file(self) -> TableFile:
        return (ParquetFile if self.format == "parquet" else IpcFile)(self.source, self.temp_dir)

    @cached_property
    def _columns(self) -> dict[str, pa.Field]:
        schema = self._file.schema
        if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise self._unfit(f"two columns are named {twice[0]}")
        return {field.name: field for field in schema}

    @cached_property
    def _extras(self) -> list[str]:
        """The columns that lodtool added, told from a user's of the same name by their types."""
        types = {name: field.type for name, field in self._columns.items()}
        keys = [key for key in (RECORD, SAMPLE) if pa.types.is_integer(types.get(key, pa.null()))]
        return keys + [LAYOUT] * ("string" in str(types.get(LAYOUT)))

    @cached_property
    def _whole(self) -> bool:
        whole = any(arrow_layout.is_whole(field.type) for field in self._columns.values())
        if whole and self.batch_size:
            raise UsageError("--batch-size groups samples, but these rows are whole records")
        return whole

    @property
    def _keys(self) -> list[str]:
        if self._whole or self.batch_size or RECORD not in self._extras:
            return []
        return [name for name in self._extras if name != LAYOUT]

    def _unfit(self, message: str) -> DataError:
        return DataError(message, "tensor", Location(self.source.name))

    def _layout(self, fields: Sequence[pa.Field]) -> dict[str, object]:
        stated = all(arrow_layout.TYPE_KEY in (field.metadata or ()) for field in fields)
        if LAYOUT in self._extras and not stated:
            first = next((p.rows for p in self._file.pieces([LAYOUT]) if len(p.rows)), None)
            with suppress(orjson.JSONDecodeError):
                layout = orjson.loads(first.column(0)[0].as_py() if first else "")
                return layout if isinstance(layout, dict) else {}
        return {}

    @cached_property
    def _kinds(self) -> dict[str, Kind]:
        fields = {
            name: field
            for name, field in self._columns.items()
            if name in (self.keep or ()) or not (name in self._extras or _PANDAS_INDEX.match(name))
        }
        fields = Fields(keep=self.keep).apply(fields)
        if len(fields) > limits.MAX_FIELDS:
            raise self._unfit(f"a record cannot have {len(fields):,} fields; --fields picks some")
        layout = self._layout(list(fields.values()))
        found = {name: arrow_layout.column_kind(field, layout) for name, field in fields.items()}
        kinds = {name: kind for name, kind in found.items() if kind}
        if unfit := [f"{name} ({fields[name].type})" for name in fields if name not in kinds]:
            named = ", ".join(unfit[:10]) + ", ..." * (len(unfit) > 10)
            example = f": --fields {','.join(kinds)}" * (0 < len(kinds) <= 10)
            noun = "columns" if len(unfit) > 1 else "column"
            way_out = f"--fields picks the columns to keep{example}"
            raise self._unfit(f"a tensor cannot hold the {noun} {named}; {way_out}")
        return kinds

    def _cut(
        self, kinds: dict[str, Kind], start: Mark, least: int, workers: Workers | None = None
    ) -> Iterator[Rows]:
        """Spans of at least `least` bytes. The last record waits for the row that ends it."""
        keys = self._keys
        starts, record, stop, offset = _Starts(keys, self.batch_size or 1), start.record, 0, 0
        parts: list[pa.RecordBatch] = []
        edges: list[Ints] = []
        empty, size = np.empty(0, np.int64), 0

        def span(bounds: Ints) -> Rows:
            stored = self._file.stored_size(int(bounds[-1] - bounds[0]), size)
            # These rows are in memory already, so the engine must not pile them up as small ones.
            stated = max(stored, min(size, SMALL_SPAN // 2))
            return Rows(self.source.name, parts, kinds, bounds, record, offset, stated)

        for piece in self._file.pieces(list(dict.fromkeys([*kinds, *keys])), start.row, workers):
            stop, offset = piece.first_row + len(piece.rows), piece.offset
            if keys and len(piece.empty):
                empty = np.append(empty, piece.empty[piece.empty > (start.row or -1)])
            if not len(piece.rows):
                parts = parts or [piece.rows]
                continue
            try:
                found = starts.find(piece)
            except DataError as error:
                raise error.at(path=self.source.name) from None
            if due := np.searchsorted(empty, stop):
                found = np.sort(np.append(np.union1d(found, empty[:due]), empty[:due]))
                empty = empty[due:]
            parts.append(piece.rows)
            edges.append(found)
            size += piece.size + 16 * len(found)
            if not len(found) and size > 2 * limits.MAX_RECORD_BYTES:
                raise self._unfit(f"the record at row {stop} is too large; see --batch-size")
            if size >= least and len(found) and len(joined := np.concatenate(edges)) > 1:
                used = int(joined[-1]) - piece.first_row
                parts[-1] = piece.rows[:used]
                yield span(joined)
                record += len(joined) - 1
                parts, edges, size = [piece.rows[used:]], [joined[-1:]], 0
        if len(joined := np.concatenate([*edges, [stop], empty])) > 1:
            yield span(joined)

    @cached_property
    def _marks(self) -> list[Mark]:
        """A mark near the start of each piece, and one past the last record."""
        marks, end = [Mark()], Mark()
        for span in self._cut({}, Mark(), 0):
            # The first record began in an earlier piece.
            for at in (np.flatnonzero(np.diff(span.edges[1:]))[:1] + 1).tolist():
                if row := int(span.edges[at]):
                    marks.append(Mark(span.first_record + at, row))
            end = Mark(span.records.stop, int(span.edges[-1]))
        return [*marks, end]

    def _mark(self, record: int) -> Mark:
        if not record:
            return Mark()
        marks = self._marks
        return marks[bisect_right(marks, record, hi=len(marks) - 1, key=lambda m: m.record) - 1]

    def prepare(self, workers: Workers) -> None:
        self._workers = workers

    def count(self) -> int:
        return self._marks[-1].record

    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        workers = self._workers if wanted.stop == EVERYTHING.stop else None
        for span in self._cut(self._kinds, self._mark(wanted.start), PIECE_BYTES // 2, workers):
            own = overlap(wanted, span.first_record, len(span.records))
            if own:
                yield span if len(own) == len(span.records) else Trimmed(span, wanted)
            if span.records.stop >= wanted.stop:
                return

    def release(self, span: Span) -> None:
        if isinstance(span, Rows):
            self.source.release(span.offset)

    def record(self, number: int) -> Batch:
        with _lock:
            cursor, self._cursor = self._cursor, None
            if not cursor or number not in cursor[1]:
                mark = self._mark(number)
                onward = cursor and mark.record <= cursor[1].stop <= number
                spans = cursor[0] if cursor and onward else self._cut(self._kinds, mark, 0)
                span = next(span for span in spans if number in span.records)
                try:
                    cursor = spans, span.records, next(span.read())
                except DataError as error:
                    raise error.at(path=self.source.name) from None
            _, held, batch = self._cursor = cursor
        return batch.slice(number - held.start, number - held.start + 1)


def open_table(source: Source, format: str) -> Reader:
    return TableReader(source, format)

"""Parquet and Arrow IPC files as rows in order, a bounded number at a time.

pyarrow's own threads are not used: they would call into Python, and outlive a fork badly.
"""

import mmap
import tempfile
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from lodtool.errors import DataError, Location
from lodtool.formats.arrow_layout import EMPTY_KEY
from lodtool.model.arrays import Ints
from lodtool.storage.paths import blaming
from lodtool.storage.sources import Source, SourceFile
from lodtool.storage.workers import Workers

PIECE_BYTES = 4 << 20
# Larger row groups are decoded in steps, and larger IPC batches are kept on disk.
_WHOLE_BYTES = 48 << 20
_MOST_DECODERS = 2
_NONE = np.empty(0, np.int64)


class Piece(NamedTuple):
    rows: pa.RecordBatch
    first_row: int
    empty: Ints = _NONE
    """For each record with no samples that this piece tells of, the table's rows before it."""
    offset: int = 0
    """No byte before this one is needed for later pieces."""
    size: int = 0
    """About how many bytes the rows take in memory."""


class _File(SourceFile):
    def __init__(self, source: Source, temp_dir: str | None) -> None:
        super().__init__(source)
        self._temp_dir = temp_dir

    def read(self, size: int = -1) -> Any:
        start = self._position
        size = max(self._source.reach(start + size) - start, 0)
        self._position += size
        with self._source.open() as handle:
            if size <= _WHOLE_BYTES:
                data = pa.allocate_buffer(size)
                handle.read_into(start, memoryview(data).cast("B"))
                return data
            # pyarrow wants a batch in one buffer. Nobody else can shrink this nameless copy.
            with (
                blaming(self._source.name, "spool a large batch (see --temp-dir)"),
                tempfile.TemporaryFile(dir=self._temp_dir) as copy,
            ):
                for at in range(0, size, PIECE_BYTES):
                    copy.write(handle.read(start + at, min(PIECE_BYTES, size - at)))
                copy.flush()
                return mmap.mmap(copy.fileno(), size, access=mmap.ACCESS_READ)


class TableFile(ABC):
    title: str

    def __init__(self, source: Source, temp_dir: str | None) -> None:
        self.source = source
        self._open = partial(_File, source, temp_dir)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            message = f"the {self.title} is damaged or unfinished: {' '.join(str(error).split())}"
            rule = "checksum" if "checksum" in message else "framing"
            raise DataError(message, rule, Location(self.source.name)) from None

    @cached_property
    def schema(self) -> pa.Schema:
        with self._parsing():
            schema = self._schema()
            str(schema), schema.names
            return schema

    def pieces(
        self, columns: Sequence[str], row: int = 0, workers: Workers | None = None
    ) -> Iterator[Piece]:
        """These columns, from `row` on. `workers` may decode ahead."""
        with self._parsing():
            for rows, first, empty, offset, _ in self._batches(list(columns), row, workers):
                rows = rows.select(columns)
                rows.validate(full=True)
                size = rows.get_total_buffer_size()
                step = _rows_a_piece(len(rows), size)
                yield Piece(rows[:0], max(first, row), empty, offset)
                for at in range(max(row - first, 0), len(rows), step):
                    part = rows.slice(at, step)
                    yield Piece(part, first + at, _NONE, offset, size * len(part) // len(rows))

    def stored_size(self, rows: int, decoded: int) -> int:
        """About how much of the file these rows are, for progress reports."""
        return decoded

    @abstractmethod
    def _schema(self) -> pa.Schema: ...

    @abstractmethod
    def _batches(self, columns: list[str], row: int, workers: Workers | None) -> Iterator[Piece]:
        """Start at `row`, or as little before it as the format allows."""


def _rows_a_piece(rows: int, size: int) -> int:
    """Equal pieces, with room for 16 bytes a row of the planner's own."""
    return max(-(-rows // max(round((size + 16 * rows) / PIECE_BYTES), 1)), 1)


def _empty_records(metadata: Any, rows: int) -> Ints:
    places = orjson.loads((metadata or {}).get(EMPTY_KEY, b"[]"))
    if type(places) is not list or not all(type(n) is int and n >= 0 for n in places):
        raise ValueError("its list of empty records is not a list of row numbers")
    # A tool that has filtered the rows and copied this list leaves it meaningless.
    return np.array(sorted(places), np.int64) if max(places, default=0) <= rows else _NONE


class ParquetFile(TableFile):
    title = "Parquet file"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_footer"}

    def _reader(self, footer: Any = None) -> Any:
        import pyarrow.parquet as pq

        # Without a buffer size, a column chunk is read whole.
        return pq.ParquetFile(
            self._open(),
            metadata=footer,
            buffer_size=1 << 18,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    @cached_property
    def _footer(self) -> Any:
        return self._reader().metadata

    def _schema(self) -> pa.Schema:
        return self._reader(self._footer).schema_arrow

    def stored_size(self, rows: int, decoded: int) -> int:
        return int(self.source.measure() * rows // max(self._footer.num_rows, 1))

    def _decode(self, columns: list[str], number: int) -> Iterable[pa.RecordBatch]:
        """A row group: decoded now if it is small, else as it is iterated."""
        group, reader = self._footer.row_group(number), self._reader(self._footer)
        roots = set(columns)
        leaves = [n for n, path in enumerate(reader.reader.column_paths) if path[0] in roots]
        # Dictionaries and runs make the stored size a poor guide to the decoded one.
        size = sum(
            max(chunk.total_uncompressed_size, chunk.num_values * _width(chunk.physical_type))
            for chunk in map(group.column, leaves)
        )
        step = _rows_a_piece(group.num_rows, size)
        batches = reader.reader.iter_batches(step, [number], leaves, use_threads=False)
        return list(batches) if size <= _WHOLE_BYTES else batches

    def _batches(self, columns: list[str], row: int, workers: Workers | None) -> Iterator[Piece]:
        footer = self._footer
        sizes = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
        firsts = list(accumulate(sizes, initial=0))
        groups = [n for n in range(bisect_right(firsts, row) - 1, len(sizes)) if sizes[n]]
        nothing = pa.record_batch([pa.nulls(0, field.type) for field in self.schema], self.schema)
        yield Piece(nothing, row, _empty_records(footer.metadata, firsts[-1]))
        pool = Workers(min(workers.jobs, _MOST_DECODERS) if workers else 1)
        for number, batches in pool.map(partial(self._decode, columns), groups, threads=True):
            first = firsts[number]
            for batch in batches:
                yield Piece(batch, first)
                first += len(batch)
            if first != firsts[number + 1]:
                raise ValueError(f"row group {number} does not have the rows that it states")


def _width(physical_type: str) -> int:
    return 8 if physical_type in ("INT64", "DOUBLE") else 4


class IpcFile(TableFile):
    """The file form, which has an index of its batches, or the stream form."""

    title = "Arrow file"

    def __init__(self, source: Source, temp_dir: str | None) -> None:
        super().__init__(source, temp_dir)
        self._indexed = source.peek(0, 6) == b"ARROW1"
        self._marks = [(0, 0)]
        """The first row of each batch seen so far, and its number or, in a stream, its offset."""

    def _reader(self, file: _File, fields: list[int] | None = None) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return (pa.ipc.open_file if self._indexed else pa.ipc.open_stream)(file, options=options)

    def _schema(self) -> pa.Schema:
        return self._reader(self._open()).schema

    def _batches(self, columns: list[str], row: int, workers: Workers | None) -> Iterator[Piece]:
        fields = sorted(map(self.schema.get_field_index, columns))
        # Picking fields takes a read for each buffer, which pays only if it leaves most out.
        few = len(fields) <= len(self.schema) // 2
        reader = self._reader(file := self._open(), fields if few else None)
        first, position = self._marks[bisect_right(self._marks, row, key=lambda m: m[0]) - 1]
        if position and not self._indexed:
            file.seek(position)
        while not self._indexed or position < reader.num_record_batches:
            if self._indexed:
                rows, metadata = reader.get_batch_with_custom_metadata(position)
            else:
                try:
                    rows, metadata = reader.read_next_batch_with_custom_metadata()
                except StopIteration:
                    return
            position = position + 1 if self._indexed else file.tell()
            empty = first + _empty_records(metadata, len(rows))
            yield Piece(rows, first, empty, 0 if self._indexed else position)
            first += len(rows)
            # In a stream, a batch may depend on any dictionary before it.
            if first > self._marks[-1][0] and (
                self._indexed or not reader.stats.num_dictionary_batches
            ):
                self._marks.append((first, position))

"""Verifies and copies chunks as they are stored, without inflating them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine

from lodtool.errors import DataError, Finding
from lodtool.storage import index
from lodtool.storage.sources import Source
from lodtool.storage.spans import Run, read_stored
from lodtool.wire import chunks
from lodtool.wire.chunks import HEADER_BYTES, Chunk
from lodtool.wire.window import Window


class Stored(NamedTuple):
    """Bytes for a RecordIO output."""

    data: bytes | bytearray | memoryview
    records: int
    """Of a large chunk's slices, the last carries them all."""


def _read(source: Source, start: int, stop: int, keep: bool) -> memoryview:
    if not keep:
        return read_stored(source, start, stop)
    with source.open() as handle:
        return handle.read(start, stop - start)


@dataclass
class StoredRun:
    """Checks a run's checksums. With `keep`, also hands on its bytes, but for empty chunks."""

    run: Run
    keep: bool

    @property
    def size(self) -> int:
        return self.run.size

    def read(self) -> Iterator[Stored | Finding]:
        source, base = self.run.source, self.run.first.offset
        stored, start, records = _read(source, base, self.run.stop, self.keep), 0, 0
        for chunk, payload in chunks.each_chunk(stored, self.run.first):
            fault = None
            try:
                chunks.verify(chunk, payload)
                if not chunk.records:
                    chunks.read_records(chunk, payload, Window(), set())
            except DataError as error:
                fault = error.to_finding().within(index.locate(source, chunk))
            if fault or not chunk.records:
                if records and self.keep:
                    yield Stored(stored[start : chunk.offset - base], records)
                if fault:
                    yield fault
                start, records = chunk.stop - base, 0
            else:
                records += chunk.records
        if records and self.keep:
            yield Stored(stored[start:], records)


class SliceSum(NamedTuple):
    checksum: int


@dataclass
class Slice:
    """Bytes `start:stop` of a large chunk, header included."""

    source: Source
    chunk: Chunk
    start: int
    stop: int
    keep: bool

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> Iterator[Stored | SliceSum]:
        data = _read(self.source, self.start, self.stop, self.keep)
        yield SliceSum(crc32(data[HEADER_BYTES if self.start == self.chunk.offset else 0 :]))
        if self.keep:
            yield Stored(data, self.chunk.records if self.stop == self.chunk.stop else 0)


def slices(source: Source, chunk: Chunk, size: int, keep: bool) -> Iterator[Slice]:
    for start in range(chunk.offset, chunk.stop, size):
        yield Slice(source, chunk, start, min(start + size, chunk.stop), keep)


class SliceSums:
    """Adds up the checksums of a chunk's slices, which come in order."""

    def __init__(self) -> None:
        self._checksum = 0

    def add(self, piece: Slice, found: SliceSum) -> Finding | None:
        chunk = piece.chunk
        first = piece.start == chunk.offset
        total = crc32_combine(0 if first else self._checksum, found.checksum, piece.size)
        self._checksum = total
        if piece.stop == chunk.stop and total != chunk.checksum:
            try:
                if chunk.adds_up:
                    raise chunks.checksum_fault(chunk, total)
                with piece.source.open() as handle:
                    index.verify_chunk(handle, chunk)
            except DataError as error:
                return error.to_finding().within(index.locate(piece.source, chunk))
        return None

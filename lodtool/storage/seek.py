"""Random access inside one chunk, inflating only the blocks that hold what is wanted."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lodtool.errors import DataError
from lodtool.storage import index
from lodtool.storage.parts import first_position
from lodtool.storage.payload import END, BlockPayload, MemoryPayload, Payload, PlainPayload, batches
from lodtool.storage.sources import Handle, Source
from lodtool.storage.stored import Stored
from lodtool.wire import chunks
from lodtool.wire.chunks import FLUID_SNAPPY, Chunk
from lodtool.wire.records import Records, framing_fault
from lodtool.wire.window import Window


class Seeker:
    """Learns where a chunk's records start, only as far as it is asked.

    Fluid's Snappy blocks vouch for themselves. Any other chunk is verified whole on first use.
    """

    def __init__(self, source: Source, chunk: Chunk) -> None:
        self.source = source
        self.chunk = chunk
        self._starts = array("q", [0])
        self._payload: Payload | None = None

    @contextmanager
    def _open(self) -> Iterator[tuple[Handle, Payload]]:
        try:
            with self.source.open() as handle:
                self._payload = self._payload or self._load(handle)
                yield handle, self._payload
        except DataError as error:
            error.location = error.location.within(index.locate(self.source, self.chunk))
            raise

    def _load(self, handle: Handle) -> Payload:
        chunk = self.chunk
        if chunk.layout == FLUID_SNAPPY:
            return BlockPayload(first_position(chunk).block, chunk.stop)
        if chunk.layout.codec == "none":
            index.verify_chunk(handle, chunk)
            return PlainPayload(chunk.layout, chunk.start, chunk.stop)
        window = Window()
        chunks.read_records(chunk, handle.read(chunk.start, chunk.size), window, set())
        return MemoryPayload(chunk.layout, bytes(window.data[: window.fill]))

    def forget_payload(self) -> None:
        """Free a chunk that had to be inflated whole."""
        if isinstance(self._payload, MemoryPayload):
            self._payload = None

    def _find(self, handle: Handle, payload: Payload, start: int, stop: int) -> "array[int]":
        """The starts of these records. If they end the chunk, they must end its payload too."""
        starts, stated = self._starts, self.chunk.records
        payload.follow(handle, starts, stop if stop < stated else END)
        if (
            stop == stated
            or len(starts) <= stop
            or payload.reach(handle, starts[stop]) < starts[stop]
        ):
            size = payload.reach(handle, END)
            if (len(starts) - 1, starts[-1]) != (stated, size):
                found = len(starts) - 1 - (starts[-1] > size)
                raise framing_fault(stated, found, overrun=starts[-1] != size)
        return starts[start : stop + 1]

    def records(self, start: int, stop: int) -> Iterator[Records]:
        """Records `start:stop` of the chunk, a few MiB at a time, in memory of their own."""
        with self._open() as (handle, payload):
            for starts in batches(self._find(handle, payload, start, stop)):
                yield payload.records(handle, starts)

    def dice(self) -> list["Splice"]:
        """The chunk as chunks of a few MiB."""
        with self._open() as (handle, payload):
            if self.chunk.layout == FLUID_SNAPPY:
                index.verify_chunk(handle, self.chunk)
            found = self._find(handle, payload, 0, self.chunk.records)
        parts = list(batches(found))
        return [Splice(self, starts, self.chunk.size // len(parts)) for starts in parts]

    def splice(self, starts: "array[int]") -> Stored:
        with self._open() as (handle, payload):
            return payload.chunk(handle, starts)


@dataclass
class Splice:
    """A span that makes some records of a large chunk a chunk of their own."""

    seeker: Seeker
    starts: "array[int]"
    size: int

    def read(self) -> Iterator[Stored]:
        yield self.seeker.splice(self.starts)

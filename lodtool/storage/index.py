"""Walks a RecordIO file's chunk headers, and finds the way back after damage."""

from collections.abc import Iterator
from contextlib import suppress

from lodtool.errors import DataError, Finding, Location, plural
from lodtool.storage.sources import Handle, Source
from lodtool.wire import chunks, foreign
from lodtool.wire.blocks import find_each
from lodtool.wire.chunks import HEADER_BYTES, MAGIC, PEEK_BYTES, Chunk
from lodtool.wire.window import thread_window

READ_BYTES = 1 << 20


def locate(source: Source, chunk: Chunk) -> Location:
    return Location(source.name, chunk.number, chunk.offset)


def walk(source: Source) -> Iterator[Chunk | Finding]:
    """Yield each chunk that lies wholly in the file, and a finding for whatever else is there."""
    offset = number = record = 0
    base, ahead, last_size = 0, memoryview(b""), source.skip_bytes
    with source.open() as handle:
        search = ChunkSearch(source, handle)
        while True:
            if offset + PEEK_BYTES > base + len(ahead):
                # Among small chunks, one read brings many headers.
                wanted = 64 * source.skip_bytes if last_size < source.skip_bytes else PEEK_BYTES
                base, ahead = offset, handle.read(offset, source.reach(offset + wanted) - offset)
                if not len(ahead):
                    return
            at = offset - base
            if ahead[at : at + 4] != MAGIC or len(ahead) - at < HEADER_BYTES:
                following = search.after(offset + 1)
                yield _stray_bytes(source, offset, following)
                offset = following
                continue
            place = number, offset
            try:
                chunk = chunks.parse_header(ahead, at, offset, number, record)
            except DataError as error:
                yield error.to_finding().within(Location(source.name, *place))
                offset, number = search.after(offset + 1), number + 1
                continue
            offset, last_size = offset + HEADER_BYTES + chunk.size, chunk.size
            number, record = number + 1, record + chunk.records
            if offset <= base + len(ahead) or source.reach(offset) == offset:
                yield chunk
            else:
                yield _cut_short(source, chunk)
                offset = search.after(chunk.start)


def sound_chunks(source: Source) -> Iterator[Chunk]:
    """`walk`, for callers that cannot go on past a fault."""
    for item in walk(source):
        if isinstance(item, Finding):
            raise item.to_error()
        yield item


class CutShort(Finding):
    """A chunk whose payload is not all there. It still counts the records that it states."""

    records = 0


def _cut_short(source: Source, chunk: Chunk) -> Finding:
    found = plural(source.reach(chunk.stop) - chunk.start, "byte")
    message = f"the header states a payload of {chunk.size:,} bytes but the file ends after {found}"
    finding = CutShort("truncated", message, locate(source, chunk))
    finding.records = chunk.records
    return finding


def _stray_bytes(source: Source, start: int, stop: int) -> Finding:
    head = source.peek(start, min(stop - start, 256))
    where, size = Location(source.name, offset=start), plural(stop - start, "byte")
    last = source.reach(stop + 1) == stop
    if last and head == chunks.UNFINISHED:
        return Finding(
            "truncated", "the data is unfinished: the command that wrote it failed", where
        )
    if last and len(head) < HEADER_BYTES and MAGIC.startswith(head[:4]):
        return Finding("truncated", f"the file ends {size} into a chunk's header", where)
    if not start and (name := foreign.name_file(head)):
        return Finding("magic", name, where)
    found = f"expected the magic {MAGIC.hex(' ')} but found {head[:4].hex(' ')}"
    if last:
        extent = "the file is not RecordIO" if not start else f"the file ends with {size} of this"
    else:
        extent = f"the next chunk is {size} further on"
    return Finding("magic", f"{found}; {extent}", where)


def checksum_range(handle: Handle, start: int, stop: int, dialect: str, kind: int = 0) -> int:
    """One of the dialect's checksums of any amount of a file, in little memory."""
    window, value, running = thread_window("checksum"), 0, chunks.checksums(dialect)[kind]
    window.reserve(READ_BYTES)
    for at in range(start, stop, READ_BYTES):
        piece = window.data[: min(READ_BYTES, stop - at)]
        handle.read_into(at, piece)
        value = running(piece, value)
    return value


def verify_chunk(handle: Handle, chunk: Chunk) -> None:
    """`chunks.verify`, for a chunk of any size."""
    dialect, found = chunk.layout.dialect, []
    for kind in range(len(chunks.checksums(dialect))):
        found.append(checksum_range(handle, chunk.start, chunk.stop, dialect, kind))
        if found[-1] == chunk.checksum:
            return
    raise chunks.checksum_fault(chunk, found[0])


def find_all(
    source: Source, handle: Handle, needles: tuple[bytes, ...], start: int
) -> Iterator[int]:
    """Every position of one of the `needles` from `start` on."""
    step = 1 << 14
    while (size := source.reach(start + step + max(map(len, needles))) - start) > 0:
        data = bytes(handle.read(start, size))
        found = sorted(at for needle in needles for at in find_each(data, needle) if at < step)
        yield from (start + at for at in found)
        start, step = start + step, min(2 * step, READ_BYTES)


class ChunkSearch:
    """Finds the next chunk after damage."""

    def __init__(self, source: Source, handle: Handle) -> None:
        self.source = source
        self.handle = handle
        self._wasted = 0

    def peek(self, offset: int, size: int = PEEK_BYTES) -> memoryview:
        return self.handle.read(offset, max(self.source.reach(offset + size) - offset, 0))

    def after(self, start: int) -> int:
        """The first offset from `start` on where a chunk begins, or the file's size."""
        for offset in find_all(self.source, self.handle, (MAGIC,), start):
            if self.is_chunk(offset):
                return offset
        return self.source.measure()

    def is_chunk(self, offset: int) -> bool:
        """Whether the header here fits the file, and its checksum or its successor confirms it."""
        chunk = self.header(offset)
        if chunk is None or not chunk.records or self.source.reach(chunk.stop) < chunk.stop:
            return False
        return bytes(self.peek(chunk.stop, 4)) in (MAGIC, b"") or self.is_sound(chunk)

    def header(self, offset: int) -> Chunk | None:
        """The 20 bytes at `offset` as a header, whatever their magic, if they can be one."""
        head = self.peek(offset)
        with suppress(DataError):
            if len(head) >= HEADER_BYTES:
                return chunks.parse_header(head, 0, offset, 0, 0)
        return None

    def is_sound(self, chunk: Chunk) -> bool:
        # A file full of false headers must not cost a pass over it for each one.
        if self._wasted > 4 * self.source.reach(chunk.stop) + (64 << 20):
            return False
        try:
            verify_chunk(self.handle, chunk)
        except DataError:
            self._wasted += chunk.size
            return False
        return True

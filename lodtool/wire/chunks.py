"""RecordIO chunks in their three dialects: headers, checksums and codecs."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cramjam
from fastcrc.crc32 import iscsi as crc32c
from isal import isal_zlib
from isal.igzip_lib import IsalError

from lodtool.errors import DataError, UsageError
from lodtool.limits import MAX_INFLATED_BYTES
from lodtool.wire import blocks
from lodtool.wire.blocks import STREAM_MAGIC
from lodtool.wire.records import Records, frame_exactly
from lodtool.wire.window import Window

MAGIC = b"\x04\x03\x02\x01"
# Ends a pipe after a failure, so that its reader fails too.
UNFINISHED = MAGIC + b"fail"
HEADER = struct.Struct("<4s4I")
HEADER_BYTES = HEADER.size
# Telling the dialects apart takes the first bytes of the payload too.
PEEK_BYTES = HEADER_BYTES + len(STREAM_MAGIC)
CHUNK_RECORDS = 1000
CHUNK_BYTES = 4 << 20
CODEC_IDS = {
    "fluid": {"none": 0, "snappy": 1},
    "go": {"none": 0, "snappy": 1, "gzip": 2},
    "elasticdl": {"none": 1, "snappy": 2, "gzip": 3},
}
_GZIP = 31  # zlib's code for the gzip wrapper.


class Layout(NamedTuple):
    """How chunks are stored."""

    dialect: str = "fluid"
    codec: str = "snappy"

    @classmethod
    def choose(cls, dialect: str | None, codec: str | None, like: "Layout | None") -> "Layout":
        """The layout that the user asked for, with the gaps filled from `like`."""
        like = like or cls()
        dialect = dialect or like.dialect
        if dialect not in CODEC_IDS:
            raise UsageError(f"{dialect!r} is not a dialect: choose {', '.join(CODEC_IDS)}")
        codecs = CODEC_IDS[dialect]
        codec = codec or (like.codec if like.codec in codecs else "snappy")
        if codec not in codecs:
            raise UsageError(f"the {dialect} dialect has {' and '.join(codecs)}, but no {codec}")
        return cls(dialect, codec)


FLUID_SNAPPY = Layout()
LAYOUTS = {
    (dialect, number): Layout(dialect, codec)
    for dialect, codecs in CODEC_IDS.items()
    for codec, number in codecs.items()
}


class Chunk(NamedTuple):
    """A chunk's header, and its place in the file."""

    offset: int
    size: int
    """Of the stored payload."""
    records: int
    checksum: int
    layout: Layout
    number: int
    first_record: int

    @property
    def start(self) -> int:
        """Where the payload starts."""
        return self.offset + HEADER_BYTES

    @property
    def stop(self) -> int:
        return self.offset + HEADER_BYTES + self.size

    @property
    def adds_up(self) -> bool:
        """Whether its checksum can only be CRC-32, which follows from those of its pieces."""
        return len(checksums(self.layout.dialect)) == 1


def parse_header(data: bytes | memoryview, at: int, offset: int, number: int, first: int) -> Chunk:
    """Read the header at `data[at]`, whatever its magic. An unknown codec raises `DataError`."""
    _, records, checksum, codec, size = HEADER.unpack_from(data, at)
    if codec > 3:
        dialect = "go"
        checksum, codec, size, records = records, checksum, codec, size
    elif not codec or (codec == 1 and data[at + HEADER_BYTES : at + PEEK_BYTES] == STREAM_MAGIC):
        dialect = "fluid"
    else:
        dialect = "elasticdl"
    layout = LAYOUTS.get((dialect, codec))
    if layout is None:
        raise DataError("the chunk's header names no known codec", "compression")
    return Chunk(offset, size, records, checksum, layout, number, first)


def checksums(dialect: str) -> tuple[Callable[[bytes | memoryview, int], int], ...]:
    """The running checksums that a chunk of this dialect may carry, today's first."""
    return (crc32c, isal_zlib.crc32) if dialect == "elasticdl" else (isal_zlib.crc32,)


def checksum_fault(chunk: Chunk, found: int, detail: str = "") -> DataError:
    message = f"the chunk's checksum is {found:08x} but its header states {chunk.checksum:08x}"
    return DataError(f"{message}: {detail}" if detail else message, "checksum")


def verify(chunk: Chunk, payload: bytes | memoryview) -> None:
    for checksum in checksums(chunk.layout.dialect):
        if checksum(payload, 0) == chunk.checksum:
            return
    raise checksum_fault(chunk, checksums(chunk.layout.dialect)[0](payload, 0))


def inflate(chunk: Chunk, payload: memoryview, window: Window, quirks: set[str]) -> None:
    """Append a chunk's whole payload to `window`, decompressed."""
    dialect, codec = chunk.layout
    if codec == "none":
        window.append(payload)
    elif dialect == "fluid":
        at, stop = len(STREAM_MAGIC), len(payload)
        try:
            while at < stop:
                enough = window.fill + min(stop, 1 << 20)
                at = blocks.inflate_blocks(payload, at, stop, window, enough, quirks)
        except blocks.BlockError as error:
            raise blocks.block_fault(error, chunk.start) from None
    else:
        try:
            _inflate_foreign(chunk.layout, payload, window)
        except (cramjam.DecompressionError, IsalError, EOFError) as error:  # type: ignore[misc]
            rule = "checksum" if "checksum" in str(error).lower() else "compression"
            raise DataError(f"the {codec} payload does not inflate: {error}", rule) from None


def _inflate_foreign(layout: Layout, payload: memoryview, window: Window) -> None:
    limit = window.fill + MAX_INFLATED_BYTES

    def make_room(size: int) -> None:
        if window.fill + size > limit:
            message = f"the chunk inflates to more than the limit of {MAX_INFLATED_BYTES:,} bytes"
            raise DataError(message, "compression")
        window.reserve(size)

    if layout.codec == "gzip":
        stream, rest = isal_zlib.decompressobj(_GZIP), payload
        while not stream.eof:
            piece = stream.decompress(rest[: 1 << 16])
            make_room(len(piece))
            window.append(piece)
            if len(rest) <= 1 << 16 and not stream.eof:
                raise EOFError("it ends early")
            rest = rest[1 << 16 :]
        if len(rest) or stream.unused_data:
            raise EOFError("bytes follow its end")
    elif layout.dialect == "go":
        # The framing format states no total, but each of its frames holds at most 64 KiB.
        make_room(sum(snappy_frame_sizes(payload)))
        window.fill += cramjam.snappy.decompress_into(payload, window.data[window.fill :])
    else:
        size = cramjam.snappy.decompress_raw_len(payload)
        if size > len(payload) * blocks.MAX_RATIO:
            raise EOFError(f"it is too short for the {size:,} bytes that it states")
        make_room(size)
        window.fill += cramjam.snappy.decompress_raw_into(payload, window.data[window.fill :])


def snappy_frame_sizes(payload: memoryview) -> Iterator[int]:
    """The inflated size that each data frame of Snappy's framing format states."""
    at = 0
    while at + 8 < len(payload):
        kind, size = payload[at], int.from_bytes(payload[at + 1 : at + 4], "little")
        if kind == 0:
            stated = cramjam.snappy.decompress_raw_len(payload[at + 8 : at + 13])
            yield min(stated, size * blocks.MAX_RATIO)
        elif kind == 1:
            yield min(size, len(payload) - at)
        at += 4 + size


def read_records(chunk: Chunk, payload: memoryview, window: Window, quirks: set[str]) -> list[int]:
    """Verify a chunk and append its records to `window`. Returns where each one ends."""
    verify(chunk, payload)
    start = window.fill
    inflate(chunk, payload, window, quirks)
    return frame_exactly(window.data, start, window.fill, chunk.records)


def each_chunk(data: memoryview, first: Chunk | None = None) -> Iterator[tuple[Chunk, memoryview]]:
    """The header and payload of each of some whole chunks, numbered on from the `first`."""
    base, number, record = (first.offset, first.number, first.first_record) if first else (0, 0, 0)
    at = 0
    while at < len(data):
        chunk = parse_header(data, at, base + at, number, record)
        start = at + HEADER_BYTES
        at, number, record = start + chunk.size, number + 1, record + chunk.records
        yield chunk, data[start:at]


def decode_chunks(data: bytes | bytearray | memoryview) -> Records:
    """The records of some whole chunks."""
    window, bounds = Window(), [0]
    for chunk, payload in each_chunk(memoryview(data)):
        bounds += read_records(chunk, payload, window, set())
    return Records(window.data, bounds)


def seal(layout: Layout, records: int, pieces: list[bytes | memoryview]) -> bytearray:
    """Put a header before the pieces of a stored payload."""
    data = bytearray().join([bytes(HEADER_BYTES), *pieces])
    checksum = checksums(layout.dialect)[0](memoryview(data)[HEADER_BYTES:], 0)
    size, codec = len(data) - HEADER_BYTES, CODEC_IDS[layout.dialect][layout.codec]
    is_go = layout.dialect == "go"
    fields = (checksum, codec, size, records) if is_go else (records, checksum, codec, size)
    HEADER.pack_into(data, 0, MAGIC, *fields)
    return data


def encode_chunk(records: Records, layout: Layout) -> bytearray:
    payload = records.payload
    pieces: list[bytes | memoryview]
    if layout.codec == "none":
        pieces = [payload]
    elif layout.dialect == "fluid":
        pieces = [STREAM_MAGIC, *blocks.deflate_blocks(payload)]
    elif len(payload) > MAX_INFLATED_BYTES:
        raise DataError(f"a record of over {MAX_INFLATED_BYTES:,} bytes needs --dialect fluid")
    elif layout.codec == "gzip":
        pieces = [isal_zlib.compress(payload, wbits=_GZIP)]
    else:
        import snappy

        framed = layout.dialect == "go"
        compress = snappy.StreamCompressor().compress if framed else snappy.compress
        pieces = [compress(bytes(payload))]
    return seal(layout, len(records), pieces)


def chunk_cuts(records: Records) -> Iterator[Records]:
    """Divide records among new chunks, closing each at 1,000 records or a few MiB."""
    start = 0
    while start < len(records):
        count = min(max(records.count_within(start, CHUNK_BYTES), 1), CHUNK_RECORDS)
        yield records.slice(start, start + count)
        start += count

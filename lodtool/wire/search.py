"""Finds things that look like blocks and records in bytes whose structure is lost."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
from cramjam import DecompressionError, snappy

from lodtool import limits
from lodtool.errors import DataError
from lodtool.wire import blocks, tensors
from lodtool.wire.blocks import BLOCK_BYTES, BLOCK_HEADER, STREAM_MAGIC
from lodtool.wire.records import U32

# A length, a tensor count, a version and a level count.
OPENING_BYTES = 20
SMALLEST_RECORD = U32.size + tensors.SMALLEST_TENSOR
FRAMED_MAGIC = b"\xff\x06\x00\x00sNaPpY"


def record_openings(data: bytes) -> list[int]:
    """The positions where a framed record of tensors could start."""
    count = len(data) - OPENING_BYTES + 1
    if count <= 0 or bytes(7) not in data:
        return []

    def field(dtype: str, offset: int) -> np.ndarray:
        return np.ndarray((count,), dtype, data, offset, (1,))

    at = np.flatnonzero(field("<u4", 4) - np.uint32(1) < limits.MAX_FIELDS)
    at = at[(field("<u4", 8)[at] == 0) & (field("<u8", 12)[at] <= limits.MAX_LEVELS)]
    least = field("<u4", 4)[at] * tensors.SMALLEST_TENSOR + U32.size
    found: list[int] = at[field("<u4", 0)[at] >= least].tolist()
    return found


def parse_framed(data: bytes) -> list[tensors.TensorLayout] | None:
    """The tensors of the framed record that `data` starts with, or None if it is not one.

    If `data` ends before the record does, the list is empty, provided all is sound that far.
    """
    if len(data) < U32.size:
        return []
    stop = U32.size + U32.unpack_from(data)[0]
    if stop < U32.size + SMALLEST_RECORD:
        return None
    try:
        layouts = tensors.parse_record(data, U32.size, stop)
    except struct.error:
        return []
    except DataError as error:
        return [] if stop > len(data) and "TensorDesc ends" in error.message else None
    return layouts if stop <= len(data) else []


def is_sound_block(data: bytes | memoryview) -> bool:
    """Whether `data` starts with a block that holds something and matches its checksum."""
    body = inflate_unchecked(data)
    return bool(body) and blocks.masked_crc32c(body or b"") == BLOCK_HEADER.unpack_from(data)[2]


def inflate_unchecked(data: bytes | memoryview) -> bytes | None:
    """What the block that `data` starts with holds, whatever its checksum says."""
    sizes = blocks.measure_block(data[:12])
    if sizes is None or sizes[0] > len(data):
        return None
    body = data[BLOCK_HEADER.size : sizes[0]]
    try:
        return bytes(snappy.decompress_raw(body) if data[0] == 1 else body)
    except DecompressionError:
        return None


def block_openings(data: bytes, is_last: bool) -> list[int]:
    """Where a block could start: a full one, the first of a stream, or one that ends `data`."""
    found = set(blocks.full_block_openings(data))
    found.update(at + len(STREAM_MAGIC) for at in blocks.find_each(data, STREAM_MAGIC))
    if is_last and len(data) > BLOCK_HEADER.size:
        first = max(len(data) - BLOCK_HEADER.size - BLOCK_BYTES, 0)
        at = np.arange(first, len(data) - BLOCK_HEADER.size)
        sizes = np.ndarray((len(at),), ">u2", data, first + 1, (1,))
        found.update(at[at + BLOCK_HEADER.size + sizes == len(data)].tolist())
    return sorted(found)


def _unpack_frame(data: bytes, at: int) -> tuple[bytes, bool]:
    """What the frame at `at` seems to hold, and whether its checksum agrees."""
    size = int.from_bytes(data[at + 1 : at + 4], "little")
    body = data[at + 8 : at + 4 + min(size, 1 << 17)]
    plain = body[: 1 << 16] if data[at] else b""
    with suppress(DecompressionError):
        if not data[at] and snappy.decompress_raw_len(body) <= 1 << 16:
            plain = bytes(snappy.decompress_raw(body))
    return plain, bool(plain) and U32.pack(blocks.masked_crc32c(plain)) == data[at + 4 : at + 8]


def holds_frames(data: bytes) -> bool:
    """Whether the start of Snappy's framing format, or a sound, full frame, is in `data`."""
    packed = (at - 8 for at in blocks.find_each(data, b"\x80\x80\x04") if at >= 8)
    starts = chain(packed, blocks.find_each(data, b"\x01\x04\x00\x01"))
    return FRAMED_MAGIC in data or any(_unpack_frame(data, at)[1] for at in starts)


def _frames(payload: bytes) -> Iterator[bytes]:
    at = len(FRAMED_MAGIC)
    while at + 8 < len(payload):
        size = int.from_bytes(payload[at + 1 : at + 4], "little")
        plain, is_sound = _unpack_frame(payload, at)
        if is_sound:
            yield from map(bytes, blocks.deflate_blocks(plain))
        else:
            # Pass on what it seems to hold, under checksums that cannot match.
            for start in range(0, len(plain) or 1 << 16, BLOCK_BYTES):
                part = plain[start : start + BLOCK_BYTES] or b"\xff" * BLOCK_BYTES
                yield BLOCK_HEADER.pack(0, len(part), blocks.masked_crc32c(part) ^ 1) + part
            if payload[at] > 1 or not 4 < size <= 1 << 17:
                return
        at += 4 + size


def frames_to_blocks(payload: bytes) -> bytes:
    """Recast Snappy's framing format as Fluid's blocks, so that one salvage serves both."""
    pieces, size = [], 0
    for piece in _frames(payload):
        size += len(piece)
        if size > 4 * len(payload) + (1 << 20):
            break
        pieces.append(piece)
    return b"".join(pieces)

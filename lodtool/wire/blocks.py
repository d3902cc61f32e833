"""Fluid's Snappy stream: `snappy\\0`, then blocks that each stand alone and carry a checksum."""

import struct
from collections.abc import Iterator

from cramjam import DecompressionError, snappy
from fastcrc.crc32 import iscsi as crc32c

from lodtool.errors import DataError
from lodtool.wire.window import Window

STREAM_MAGIC = b"snappy\0"
BLOCK_HEADER = struct.Struct(">BHI")  # Whether the body is compressed, its size, the checksum.
BLOCK_BYTES = 32_768
# Snappy's densest element turns 3 bytes into 64.
MAX_RATIO = 22
MAX_STORED = BLOCK_HEADER.size + 0xFFFF


class BlockError(DataError):
    """A fault in the block that starts `at` that position of the bytes given."""

    position = 0


def masked_crc32c(data: bytes | memoryview) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def deflate_blocks(data: bytes | memoryview) -> list[bytes | memoryview]:
    """Encode `data` as Fluid does. Returns pieces to join, without the stream's magic."""
    pieces: list[bytes | memoryview] = []
    view = memoryview(data)
    for start in range(0, len(view), BLOCK_BYTES):
        block = view[start : start + BLOCK_BYTES]
        packed = memoryview(snappy.compress_raw(block))
        pays = len(packed) < len(block) - len(block) // 8
        body = packed if pays else block
        pieces += BLOCK_HEADER.pack(pays, len(body), masked_crc32c(block)), body
    return pieces


def inflate_blocks(
    stored: memoryview, at: int, stop: int, window: Window, enough: int, quirks: set[str]
) -> int:
    """Append the blocks that start in `stored[at:stop]` to `window`, verifying each.

    Stops early once the window holds `enough` bytes, and returns where the next block starts.
    Adds to `quirks` whatever is sound but would make Fluid's own reader fail.
    """
    window.reserve(max(enough - window.fill, 0) + MAX_STORED * MAX_RATIO)
    out, fill, end = window.data, window.fill, len(stored)
    unpack, inflate = BLOCK_HEADER.unpack_from, snappy.decompress_raw_into
    try:
        while at < stop and fill < enough:
            packed, size, checksum = unpack(stored, at)
            after = at + 7 + size
            if packed > 1 or after > end or not 0 < size <= BLOCK_BYTES:
                if stored[at : at + 7] == STREAM_MAGIC:
                    if stored[at + 7 : at + 14] == STREAM_MAGIC or at + 7 == end:
                        quirks.add("a Snappy stream repeats its magic with no block after it")
                    at += 7
                    continue
                if packed > 1 or after > end:
                    raise _fault(at, "compression", "has a bad header")
                quirks.add(f"a Snappy block has a body of no bytes or over {BLOCK_BYTES:,}")
            if packed:
                size = inflate(stored[at + 7 : after], out[fill:])
                if not size:
                    quirks.add("a Snappy block inflates to nothing")
            else:
                out[fill : fill + size] = stored[at + 7 : after]
            if masked_crc32c(out[fill : fill + size]) != checksum:
                raise _fault(at, "checksum", "does not match its checksum")
            fill += size
            at = after
    except struct.error:
        raise _fault(at, "compression", "is cut off inside its header") from None
    except DecompressionError:
        raise _fault(at, "compression", "does not inflate") from None
    finally:
        window.fill = fill
    return at


def _fault(at: int, rule: str, what: str) -> BlockError:
    error = BlockError(what, rule)
    error.position = at
    return error


def block_fault(error: BlockError, base: int) -> DataError:
    """Word a block's fault for a buffer that starts at byte `base` of the file."""
    return DataError(
        f"the Snappy block at byte {base + error.position} {error.message}", error.rule
    )


def measure_block(head: bytes | memoryview) -> tuple[int, int] | None:
    """The stored and inflated size that a block's first 12 bytes state; None if it is no block."""
    if head[:7] == STREAM_MAGIC:
        return 7, 0
    if len(head) < 7 or head[0] > 1:
        return None
    size = head[1] << 8 | head[2]
    if not head[0]:
        return 7 + size, size
    try:
        inflated = snappy.decompress_raw_len(head[7:12])
    except DecompressionError:
        return None
    return (7 + size, inflated) if inflated <= size * MAX_RATIO else None


def find_each(data: bytes, needle: bytes) -> Iterator[int]:
    at = data.find(needle)
    while at >= 0:
        yield at
        at = data.find(needle, at + 1)


def full_block_openings(data: bytes) -> list[int]:
    """Where a block of the usual size could start, ascending."""
    # A block kept as it is gives its size in the header, and a compressed one in its varint.
    packed = (at - BLOCK_HEADER.size for at in find_each(data, b"\x80\x80\x02"))
    return sorted([*find_each(data, b"\x00\x80\x00"), *(at for at in packed if at >= 0)])


def guess_block(stored: memoryview, stop: int) -> int | None:
    """Where a full-sized block seems to start, near the front of `stored` and before `stop`."""
    for start in full_block_openings(bytes(stored[: BLOCK_BYTES + 20])):
        at = start
        for _ in range(4):
            sizes = measure_block(stored[at : at + 12])
            if sizes is None or (at == start and sizes[1] != BLOCK_BYTES):
                break
            at += sizes[0]
            if at >= stop:
                return start if start < stop else None
        else:
            return start
    return None

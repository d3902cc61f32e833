"""Stored chunks to records on the device: checksums, Snappy and framing.

A chunk is either *clean*, which means that `wire.chunks.read_records` would accept it with no
remark and give the same records, or *flagged*. Nothing here says why.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from lodtool.device.gpu import CRC_PIECE, DeviceArray, Gpu
from lodtool.model.arrays import Array, Ints
from lodtool.model.ranges import to_offsets
from lodtool.wire.chunks import FLUID_SNAPPY, Chunk, Layout
from lodtool.wire.records import U32

# The polynomials, with their bits reflected.
CRC32 = 0xEDB88320
CRC32C = 0x82F63B78
_BLOCK_ROWS = 6


@cache
def _crc_table(gpu: Gpu, polynomial: int) -> DeviceArray:
    """What the `checksum` kernel calls its table."""

    def times_x(value: int) -> int:
        return value >> 1 ^ polynomial * (value & 1)

    first = list(range(256))
    for _ in range(8):
        first = list(map(times_x, first))
    table = first.copy()
    for at in range(7 * 256):
        table.append(table[at] >> 8 ^ first[table[at] & 0xFF])
    power = 1 << 31 - 8
    for _ in range(64):
        table.append(power)
        square, term = 0, power
        for bit in reversed(range(32)):
            square, term = square ^ term * (power >> bit & 1), times_x(term)
        power = square
    return gpu.upload(np.array(table, np.uint32))


def checksums(
    gpu: Gpu, polynomial: int, data: DeviceArray, starts: DeviceArray, sizes: DeviceArray
) -> DeviceArray:
    """The CRC of each range of `data`."""
    firsts = gpu.offsets((sizes + (CRC_PIECE - 1)) // CRC_PIECE)
    table, sums = _crc_table(gpu, polynomial), gpu.xp.zeros(len(starts), np.uint32)
    ranges = starts, sizes, firsts, len(starts)
    gpu.launch("checksum", int(firsts[-1]), data, data.size, *ranges, table, sums)
    return sums


def verify(gpu: Gpu, stored: DeviceArray, chunks: Sequence[Chunk], starts: Ints) -> Array:
    """Flag the chunks that `wire.chunks.verify` refuses. Their payloads are at `starts`."""
    sizes = np.array([chunk.size for chunk in chunks], np.int64)
    stated = np.array([chunk.checksum for chunk in chunks], np.uint32)
    either = np.array([chunk.layout.dialect == "elasticdl" for chunk in chunks], bool)
    flagged = np.ones(len(chunks), bool)
    for polynomial, allowed in ((CRC32C, either), (CRC32, True)):
        if len(own := np.flatnonzero(flagged & allowed)):
            ranges = gpu.upload(starts[own]), gpu.upload(sizes[own])
            flagged[own] = checksums(gpu, polynomial, stored, *ranges).get() != stated[own]
    return flagged


def can_unpack(layout: Layout) -> bool:
    return layout == FLUID_SNAPPY or layout.codec == "none"


@dataclass
class Unpacked:
    """The records of some chunks. What belongs to a flagged chunk means nothing."""

    flagged: Array
    """For each chunk, on the host."""
    first_records: Ints
    """Chunk `i` has the records `first_records[i]:first_records[i + 1]`. On the host."""
    first_blocks: Ints
    data: DeviceArray
    starts: DeviceArray
    """Where each record's length is in `data`."""
    stops: DeviceArray
    block_starts: DeviceArray
    """In the stored bytes."""
    block_stops: DeviceArray
    """In `data`."""


def unpack(gpu: Gpu, stored: DeviceArray, chunks: Sequence[Chunk], starts: Ints) -> Unpacked:
    """Verify, inflate and frame chunks whose layouts pass `can_unpack`."""
    stated = np.array([chunk.records for chunk in chunks], np.int64)
    sizes = np.array([chunk.size for chunk in chunks], np.int64)
    snappy = np.array([chunk.layout == FLUID_SNAPPY for chunk in chunks], np.int64)
    flagged = verify(gpu, stored, chunks, starts) | (stated == 0)

    def find_blocks(firsts: Ints, places: Ints) -> tuple[DeviceArray, Array]:
        table = gpu.empty((_BLOCK_ROWS, int(firsts[-1])), np.int64)
        found = gpu.empty((2, len(chunks)), np.int64)
        given = gpu.upload(np.array([starts, sizes * ~flagged, snappy, firsts[:-1], places[:-1]]))
        outputs = table, table.shape[1], *found
        gpu.launch("find_blocks", len(chunks), stored, stored.size, *given, *outputs)
        return table, found.get()

    nowhere = np.zeros(len(chunks) + 1, np.int64)
    counts, totals = find_blocks(nowhere, nowhere)[1]
    # The count has no checksum, so nothing is allocated for more records than there is room for.
    flagged |= (counts < 0) | (stated * U32.size > totals)
    first_blocks, places, first_records = (
        to_offsets(sizes * ~flagged) for sizes in (counts, totals, stated)
    )
    table = find_blocks(first_blocks, places)[0]
    block_starts, _, _, block_places, inflated, stated_sums = table

    data, broken = gpu.empty(int(places[-1])), gpu.empty(table.shape[1])
    gpu.launch("inflate", len(broken), stored, stored.size, table, data, data.size, broken)
    has_sum = stated_sums >= 0
    sums = checksums(gpu, CRC32C, data, block_places, inflated * has_sum)
    broken = (broken != 0) | (has_sum & (sums != stated_sums))
    flagged |= gpu.any_within(broken, gpu.upload(first_blocks)).get()

    records, unframed = int(first_records[-1]), gpu.empty(len(chunks))
    firsts, stops = gpu.xp.zeros((2, records), np.int64)
    given = gpu.upload(np.array([places, first_records]))
    gpu.launch("frame", len(chunks), data, data.size, *given, firsts, stops, records, unframed)
    flagged |= unframed.get() != 0
    blocks = block_starts, block_places + inflated
    return Unpacked(flagged, first_records, first_blocks, data, firsts, stops, *blocks)

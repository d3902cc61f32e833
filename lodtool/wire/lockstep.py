"""The tensor stream, many records at a time.

Each record is a *lane*. All lanes read the same header field in one NumPy call, then step forward
together. A lane that breaks a rule drops out as broken. One whose schema differs from the first
lane's waits for another round. What is too rare to be worth a round goes to the plain parser.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from lodtool import limits
from lodtool.errors import DataError
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Column
from lodtool.model.dtypes import DType
from lodtool.model.ranges import gather, to_offsets, windows
from lodtool.model.rules import Level
from lodtool.model.schema import Schema
from lodtool.wire import tensors
from lodtool.wire.records import Records
from lodtool.wire.stencils import stencil_for
from lodtool.wire.tensors import DIM_TAG, DTYPE_TAG, SMALLEST_TENSOR, TensorLayout
from lodtool.wire.window import SLACK

# A round costs about as much as the plain parser on this many records.
_FEWEST_LANES = 12
# A level in each lane: where it starts and its size, or from a stencil its one sequence's length.
_Offsets = tuple[Ints, Ints] | Ints


@dataclass
class Group:
    """The records of one schema. Its columns read their values from the buffer on first use."""

    index: Ints
    columns: list[Column]


class Parsed(NamedTuple):
    groups: list[Group]
    """In the order of their first records."""
    broken: Ints
    """The records that `tensors.parse_record` refuses, ascending."""


@dataclass
class _Field:
    """Where one field lies in each of the lanes `index`."""

    index: Ints
    dtype: DType
    dims: Ints
    levels: list[_Offsets]
    starts: Ints
    sizes: Ints

    def keep(self, index: Ints) -> "_Field":
        if len(index) == len(self.index):
            return self
        at = np.searchsorted(self.index, index)
        levels = [(o[0][at], o[1][at]) if isinstance(o, tuple) else o[at] for o in self.levels]
        return _Field(index, self.dtype, self.dims[at], levels, self.starts[at], self.sizes[at])

    def to_column(self, data: Array) -> Column:
        levels = [_to_level(data, offsets) for offsets in self.levels]
        column = Column(self.dtype, self.dims, levels, partial(self._read_values, data))
        column.is_valid = not any(isinstance(offsets, tuple) for offsets in self.levels)
        return column

    def _read_values(self, data: Array) -> Array:
        return gather(data, self.starts, self.sizes).view(self.dtype.numpy)


def _to_level(data: Array, offsets: _Offsets) -> Level:
    if isinstance(offsets, tuple):
        return Level(gather(data, *offsets).view(np.int64), to_offsets(offsets[1] >> 3))
    flat = np.zeros(2 * len(offsets), np.int64)
    flat[1::2] = offsets
    return Level(flat, np.arange(0, len(flat) + 1, 2))


class _Dropped(Exception):
    """Some lanes have left; the others read the field again."""


class _Round:
    """One pass over the lanes `index`, keeping those that share the first one's schema."""

    def __init__(self, data: Array, index: Ints, bounds: Ints) -> None:
        self.data = data
        self.pairs = windows(data, 16)
        self.index = index
        self.at = bounds[index] + 4
        self.stop = bounds[index + 1]
        self.broken: list[Ints] = []
        self.waiting: list[Ints] = []

    def run(self) -> list[_Field]:
        count: int | None = None
        fields: list[_Field] = []
        while len(self.index):
            try:
                if count is None:
                    count = self._read_count()
                elif len(fields) < count:
                    fields.append(self._read_field())
                else:
                    self._require(self.at == self.stop, self.broken)
                    return [field.keep(self.index) for field in fields]
            except _Dropped:
                continue
        return []

    def _require(self, holds: Array, others: list[Ints]) -> None:
        if np.count_nonzero(holds) < len(holds):
            others.append(self.index[~holds])
            self.index, self.at, self.stop = self.index[holds], self.at[holds], self.stop[holds]
            raise _Dropped

    def _words(self, at: Ints) -> tuple[Ints, Ints]:
        """The two 64-bit words at each position, which is at most a few bytes past its record."""
        words = self.pairs[at].view(np.int64)
        return words[0::2], words[1::2]

    def _read_count(self) -> int:
        counts = self._words(self.at)[0] & 0xFFFF_FFFF
        most = np.minimum((self.stop - self.at - 4) // SMALLEST_TENSOR, limits.MAX_FIELDS)
        self._require(counts <= most, self.broken)
        self._require(counts == counts[0], self.waiting)
        self.at += 4
        return int(counts[0])

    def _read_field(self) -> _Field:
        return self._stencilled_field() or self._any_field()

    def _stencilled_field(self) -> _Field | None:
        try:
            example = tensors.parse_tensor(self.data.data, int(self.at[0]), int(self.stop[0]))
        except DataError:
            return None
        stencil = stencil_for(example)
        if stencil is None or (heights := stencil.match(self.data, self.at)) is None:
            return None
        starts, after = self.at + stencil.headers.itemsize, self.at + stencil.sizes.take(heights)
        self._require(after <= self.stop, self.broken)
        self.at = after
        dims = np.empty((len(heights), stencil.type.rank), np.int64, order="F")
        dims[:, 0], dims[:, 1:] = heights, stencil.row
        levels: list[_Offsets] = [heights] * stencil.type.levels
        return _Field(self.index, stencil.type.dtype, dims, levels, starts, after - starts)

    def _any_field(self) -> _Field:
        # The first word ends in the version.
        versions, counts = self._words(self.at - 4)
        versions, count = versions >> 32, int(counts[0])
        if not 0 <= count <= limits.MAX_LEVELS or np.count_nonzero(versions | (counts ^ count)):
            sound = (versions == 0) & (counts >= 0) & (counts <= limits.MAX_LEVELS)
            self._require(sound, self.broken)
            self._require(counts == count, self.waiting)
        at, levels = self.at + 12, list[_Offsets]()
        for _ in range(count):
            sizes, starts = self._words(at)[0].copy(), at + 8
            at = starts + sizes
            # The mask passes only multiples of 8 below 2**32, which cannot overflow.
            self._require((sizes & ~0xFFFF_FFF8 == 0) & (at <= self.stop), self.broken)
            levels.append((starts, sizes))
        header, word = self._words(at)
        at += 8
        desc_sizes = header >> 32
        starts = at + desc_sizes
        # This mask passes only version 0 and a size that is not negative.
        self._require((header & ~0x7FFF_FFFF_0000_0000 == 0) & (starts <= self.stop), self.broken)
        dtype, dims, sizes = self._usual_descs(at, starts, word) or self._any_descs(at, starts)
        after = starts + sizes
        self._require(after <= self.stop, self.broken)
        self.at = after
        return _Field(self.index, dtype, dims, levels, starts, sizes)

    def _usual_descs(self, at: Ints, stop: Ints, word: Ints) -> tuple[DType, Ints, Ints] | None:
        """Decode TensorDescs as Paddle writes them, if all have one dtype and rank."""
        try:
            dtype, first, _ = tensors.decode_desc(self.data[at[0] : stop[0]].tobytes())
        except DataError:
            return None
        dims = np.empty((len(first), len(at)), np.int64)
        if len(first) <= 3 and not np.count_nonzero(stop - at != 2 + 2 * len(first)):
            # Each dim can only be one byte, so one word holds them all, at the same places.
            mask, tags = _short_pattern(dtype.id, len(first))
            if np.count_nonzero(word & mask != tags):
                return None
            sizes = np.full(len(at), dtype.itemsize)
            for number, dim in enumerate(dims):
                dim[:] = word[:, None].view(np.uint8)[:, 3 + 2 * number]
                sizes *= dim
            return dtype, dims.T, sizes
        if np.count_nonzero(word & 0xFFFF != DTYPE_TAG | dtype.id << 8):
            return None
        at, bits = at + 2, 0  # The dims so far multiply to less than 2**bits.
        for dim in dims:
            word = self._words(np.minimum(at, stop))[0]
            if np.count_nonzero(word & 0xFF != DIM_TAG):
                return None
            dim[:], going, at = 0, np.ones(len(at), np.int64), at + 1
            for shift in range(0, 35, 7):
                word = word >> 8
                dim |= (word & 0x7F) * going << shift
                at += going
                going &= word >> 7
                bits += 7
                if not np.count_nonzero(going):
                    break
            else:
                return None
        if bits > 56 or np.count_nonzero(at != stop):
            return None
        sizes = dims.prod(axis=0) * dtype.itemsize
        if 1 << bits > limits.MAX_EMPTY_ELEMENTS and not sizes.all():
            return None
        return dtype, dims.T, sizes

    def _any_descs(self, at: Ints, stop: Ints) -> tuple[DType, Ints, Ints]:
        """Decode each distinct TensorDesc with the plain parser."""
        view, seen = self.data.data, dict[bytes, int]()
        self._require(stop - at <= limits.MAX_DESC_BYTES, self.broken)
        spans = zip(at.tolist(), stop.tolist(), strict=True)
        which = np.array([seen.setdefault(bytes(view[a:b]), len(seen)) for a, b in spans])
        descs = [desc for desc in map(_decode_or_none, seen) if desc]
        if len(descs) < len(seen):
            sound = np.array([_decode_or_none(text) is not None for text in seen])
            self._require(sound[which], self.broken)
        dtype, first, _ = descs[0]
        alike = np.array([(desc.dtype, len(desc.dims)) == (dtype, len(first)) for desc in descs])
        self._require(alike[which], self.waiting)
        dims = np.array([desc.dims for desc in descs], np.int64)
        return dtype, dims[which], np.array([desc.nbytes for desc in descs])[which]


@cache
def _short_pattern(dtype: int, rank: int) -> tuple[np.int64, np.int64]:
    """Which bits of a TensorDesc with one-byte dims are fixed, and their values."""
    fixed = b"\xff\xff" + b"\xff\x80" * rank, bytes([DTYPE_TAG, dtype, *[DIM_TAG, 0] * rank])
    mask, tags = (np.frombuffer(text.ljust(8, b"\0"), np.int64)[0] for text in fixed)
    return mask, tags


def _decode_or_none(text: bytes) -> tensors.Desc | None:
    try:
        desc = tensors.decode_desc(text)
    except DataError:
        return None
    return desc if desc.nbytes < 1 << 32 else None


def _as_arrays(records: Records) -> tuple[Array, Ints]:
    data = np.frombuffer(records.data, np.uint8)
    if len(data) < records.bounds[-1] + SLACK:
        data = np.concatenate([data, np.zeros(SLACK, np.uint8)])
    return data, np.frombuffer(
        struct.Struct(f"{len(records) + 1}q").pack(*records.bounds), np.int64
    )


def stencilled_schema(records: Records) -> Schema | None:
    """The schema of records that all fit the first one's stencils, and so are valid."""
    try:
        examples = tensors.parse_record(records[0], 0, len(records[0]))
    except DataError:
        return None
    stencils = [stencil for stencil in map(stencil_for, examples) if stencil]
    if len(stencils) < len(examples):
        return None
    data, bounds = _as_arrays(records)
    if np.count_nonzero(windows(data, 4)[4:][bounds[:-1]].view("<u4") != len(stencils)):
        return None
    at = bounds[:-1] + 8
    for stencil in stencils:
        if (heights := stencil.match(data, at)) is None:
            return None
        at += stencil.sizes.take(heights)
    # A lane that has run past its record's end cannot come back to it.
    return None if np.count_nonzero(at != bounds[1:]) else tuple(one.type for one in stencils)


def parse_records(records: Records) -> Parsed:
    """Sort records into groups by schema, and name the ones that are not tensors."""
    data, bounds = _as_arrays(records)
    pending = np.arange(len(records))
    found: list[tuple[Ints, list[_Field]]] = []
    broken = [pending[:0]]
    while len(pending) >= _FEWEST_LANES:
        lanes = _Round(data, pending, bounds)
        fields = lanes.run()
        if len(lanes.index):
            found.append((lanes.index, fields))
        broken += lanes.broken
        before, pending = len(pending), np.sort(np.concatenate([pending[:0], *lanes.waiting]))
        if before - len(pending) < before // 128:
            break
    if len(pending):
        found += _parse_plainly(records, pending, broken)
        found.sort(key=lambda group: int(group[0][0]))
    groups = [Group(index, [field.to_column(data) for field in fields]) for index, fields in found]
    return Parsed(groups, np.sort(np.concatenate(broken)))


def _parse_plainly(
    records: Records, index: Ints, broken: list[Ints]
) -> list[tuple[Ints, list[_Field]]]:
    by_schema: dict[object, dict[int, list[TensorLayout]]] = defaultdict(dict)
    refused = []
    for record in index.tolist():
        start, stop = records.bounds[record : record + 2]
        try:
            layouts = tensors.parse_record(records.data, start + 4, stop)
        except DataError:
            refused.append(record)
        else:
            by_schema[tuple(layout.type for layout in layouts)][record] = layouts
    broken.append(np.array(refused, np.int64))
    groups = []
    for members in by_schema.values():
        own = np.array(list(members))
        groups.append((own, [_stack(own, one) for one in zip(*members.values(), strict=True)]))
    return groups


def _stack(index: Ints, layouts: tuple[TensorLayout, ...]) -> _Field:
    levels = np.array([t.levels for t in layouts], np.int64).reshape(len(layouts), -1, 2)
    return _Field(
        index,
        layouts[0].desc.dtype,
        np.array([t.desc.dims for t in layouts], np.int64),
        [(level[:, 0], level[:, 1]) for level in levels.swapaxes(0, 1)],
        np.array([t.start for t in layouts]),
        np.array([t.desc.nbytes for t in layouts]),
    )

"""Finds the records in the sound stretches of a damaged Snappy stream.

Checksums vouch for bytes, not for boundaries, and a tensor may hold what looks like whole records.
So after a gap a record counts only if the lengths lead to it from before the gap, or if it could
not be the tail of a lost record. Any other is *doubtful*, and never reaches the main output.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lodtool.storage.payload import END, Payload, batches
from lodtool.storage.sources import Handle
from lodtool.wire import search
from lodtool.wire.blocks import BLOCK_BYTES, BLOCK_HEADER, MAX_RATIO
from lodtool.wire.lockstep import parse_records
from lodtool.wire.records import U32, frame
from lodtool.wire.search import OPENING_BYTES, SMALLEST_RECORD
from lodtool.wire.tensors import TensorLayout

_SEARCH_BYTES = 1 << 14
# How much of a record is parsed to judge it. Its later headers, if any, are taken on trust.
_JUDGED_BYTES = 16 << 20


@dataclass
class Gap:
    """Bytes `start:stop` of the file, in which no block is sound."""

    start: int
    stop: int
    hint: bytes | None = None
    """What its blocks inflate to, if they do. It is wrong somewhere, but seldom in a length."""

    def likely_sizes(self) -> range:
        """Fluid fills every block but the last."""
        stored = self.stop - self.start
        fewest = max(-(-stored // (BLOCK_BYTES + BLOCK_HEADER.size)), 1)
        most = fewest + min(stored * MAX_RATIO // BLOCK_BYTES, 64)
        return range(fewest * BLOCK_BYTES, (most + 1) * BLOCK_BYTES, BLOCK_BYTES)


@dataclass
class Stretch:
    """Sound blocks in a row, and the records that lie wholly in them."""

    payload: Payload
    size: int
    gap: Gap | None
    """What comes before it; None at the start of the stream."""
    is_last: bool = False
    """Whether it is known to end the stream."""
    starts: "array[int]" = field(default_factory=lambda: array("q"))
    doubtful: "array[int]" = field(default_factory=lambda: array("q"))
    searched: bool = False
    next_start: int | None = None
    """Where the first record after its own starts."""

    @property
    def count(self) -> int:
        return max(len(self.starts) - 1, 0)

    def doubt(self, count: int) -> None:
        """Withdraw that many of its first records."""
        if count:
            self.doubtful = self.doubtful[:-1] + self.starts[: count + 1]
            self.starts = self.starts[count:]


def judge(handle: Handle, payload: Payload, start: int) -> list[TensorLayout] | None:
    """`search.parse_framed` for the record at `start`, reading little if it is not one."""
    head = payload.read(handle, start, start + 512)
    found = search.parse_framed(head)
    if found == [] and len(head) == 512:
        size = min(U32.size + U32.unpack_from(head)[0], _JUDGED_BYTES)
        return search.parse_framed(payload.read(handle, start, start + size))
    return found


def openings(handle: Handle, payload: Payload, start: int, stop: int) -> Iterator[int]:
    """Where, in `start:stop`, a record of tensors starts, or the sound beginning of one."""
    step = _SEARCH_BYTES
    while start < stop:
        data = payload.read(handle, start, min(start + step, stop) + OPENING_BYTES - 1)
        for at in search.record_openings(data):
            plausible = search.parse_framed(data[at : at + 512]) is not None
            if plausible and judge(handle, payload, start + at) is not None:
                yield start + at
        start, step = start + step, min(2 * step, 1 << 20)


def count_sound(handle: Handle, payload: Payload, starts: "array[int]") -> int:
    """How many of these records, from the first on, are whole and hold tensors."""
    count = 0
    for part in batches(starts[:-1] if payload.reach(handle, starts[-1]) < starts[-1] else starts):
        short = np.flatnonzero(np.diff(part) < U32.size + SMALLEST_RECORD)
        broken = parse_records(payload.records(handle, part)).broken
        own = int(min([len(part) - 1, *short[:1], *broken[:1]]))
        count += own
        if own < len(part) - 1:
            break
    return count


class Rejoiner:
    def __init__(self, handle: Handle, stretches: list[Stretch], stated: int | None) -> None:
        self.handle = handle
        self.stretches = stretches
        self.stated = stated
        self._counted: int | None = 0
        """How many records have started so far, lost ones too, while that is known."""

    def run(self) -> None:
        """Fill in every stretch's records."""
        before = None
        for stretch in self.stretches:
            if stretch.gap is None:
                self._adopt(stretch, self._chain(stretch, 0))
            elif not self._land(before, stretch, stretch.gap):
                self._counted = None
                self._search(before, stretch, stretch.gap)
            before = stretch
        searched = [stretch for stretch in self.stretches if stretch.searched]
        if searched:
            self._doubt_tails(searched)
        # Each search followed the loss of at least one record, so this many cannot all be real.
        found = sum(stretch.count for stretch in self.stretches)
        if self.stated is not None and found + bool(searched) > self.stated:
            for stretch in searched:
                stretch.doubt(stretch.count)

    def _chain(self, stretch: Stretch, start: int) -> "array[int]":
        starts = array("q", [start])
        stretch.payload.follow(self.handle, starts)
        return starts

    def _adopt(self, stretch: Stretch, starts: "array[int]") -> None:
        stretch.next_start = starts[-1]
        stretch.starts = starts[:-1] if starts[-1] > stretch.size else starts
        if self._counted is not None:
            self._counted += len(starts) - 1

    def _holds_tensors(self, stretch: Stretch, starts: "array[int]") -> bool:
        """Whether a chain of lengths is one of tensor records, from end to end."""
        if stretch.is_last and starts[-1] != stretch.size:
            return False
        if (np.diff(starts) < U32.size + SMALLEST_RECORD).any():
            return False
        ends = {*starts[:-1][:2], *starts[:-1][-1:]}
        return all(judge(self.handle, stretch.payload, start) is not None for start in ends)

    def _land(self, before: Stretch | None, stretch: Stretch, gap: Gap) -> bool:
        """Follow the lengths across the gap, if they lead somewhere that the bytes confirm."""
        if before and before.next_start is None:
            return False
        over = before.next_start - before.size if before and before.next_start else 0
        landings: list[tuple[int, int | None]] = []
        if gap.hint is not None:
            hint, at = gap.hint, over
            if before and over < 0:
                hint, at = before.payload.read(self.handle, before.size + over, END) + hint, 0
            size = len(hint)
            hint += stretch.payload.read(self.handle, 0, U32.size - 1)
            ends = [at, *frame(hint, at, size)]
            if ends[-1] < size and ends[-1] + U32.size <= len(hint):
                ends.append(ends[-1] + U32.size + U32.unpack_from(hint, ends[-1])[0])
            if size <= ends[-1] and (ends[-1] - size <= stretch.size or len(ends) == 1):
                landings.append((ends[-1] - size, len(ends) - 1))
        landings += [(over - size, 0) for size in gap.likely_sizes() if size <= over]
        for start, skipped in landings:
            starts = self._chain(stretch, start)
            counted = None if self._counted is None else self._counted + (skipped or 0)
            adds_up = counted is not None and counted + len(starts) - 1 == self.stated
            exact = adds_up and stretch.is_last and starts[-1] == stretch.size
            # A length that leads past every record is believed only if it was itself verified.
            seen = len(starts) > 1 or not skipped
            if exact or (seen and self._holds_tensors(stretch, starts)):
                self._counted = counted
                self._adopt(stretch, starts)
                return True
        return False

    def _search(self, before: Stretch | None, stretch: Stretch, gap: Gap) -> None:
        start, tries = 0, 0
        if before and before.next_start is not None:
            start = max(before.next_start - before.size - gap.likely_sizes()[0], 0)
        for at in openings(self.handle, stretch.payload, start, stretch.size):
            if at < start:
                continue
            starts = self._chain(stretch, at)
            if self._holds_tensors(stretch, starts):
                stretch.searched = True
                return self._adopt(stretch, starts)
            # These records lead nowhere, so they are data inside another. Go on after them.
            start = max(starts[count_sound(self.handle, stretch.payload, starts)], at + 1)
            tries += 1
            if tries > 1000:
                return None
        return None

    def _ends_in_record(self, stretch: Stretch, record: int, last: TensorLayout) -> bool:
        stop = stretch.starts[record + 1]
        start = stop - min(last.desc.nbytes, _SEARCH_BYTES)
        return any(
            judge(self.handle, stretch.payload, at)
            for at in openings(self.handle, stretch.payload, start, stop)
        )

    def _doubt_tails(self, searched: list[Stretch]) -> None:
        """Withdraw the first records for as long as they could be a lost record's last tensor."""
        longest = last_tensor = 0
        nests = False
        schemas = set()
        for stretch in (stretch for stretch in self.stretches if stretch.count):
            # The longest record shows best how much a last tensor can hold.
            sizes = np.diff(stretch.starts)
            for record in {int(sizes.argmax()), stretch.count - 1}:
                if layouts := judge(self.handle, stretch.payload, stretch.starts[record]):
                    longest = max(longest, int(sizes[record]))
                    last_tensor = max(last_tensor, layouts[-1].desc.nbytes)
                    schemas.add(tuple(layout.type for layout in layouts))
                    nests = nests or self._ends_in_record(stretch, record, layouts[-1])
        if nests:
            # Where records do end in others, allow for a lost one far larger than any that is seen.
            longest, last_tensor = 4 * longest, 4 * last_tensor
        for stretch in searched:
            count = 0
            for start, stop in pairwise(stretch.starts):
                layouts = judge(self.handle, stretch.payload, start) or []
                fits = stop - stretch.starts[0] <= last_tensor and stop <= longest
                if not fits and tuple(layout.type for layout in layouts) in schemas:
                    break
                count += 1
            stretch.doubt(count)

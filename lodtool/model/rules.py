"""CheckLoD and CheckAbsLoD on many LoDs at once.

This says only which rule each LoD breaks first; `model.faults` says how. `first_faults` takes
NumPy's arrays or CuPy's, so it makes each new one like a given one, with calls that both have.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lodtool.model.arrays import Array, Ints
from lodtool.model.ranges import take_ranges, to_offsets

RULES = ("", "lod-short", "lod-start", "lod-order", "lod-levels", "lod-height")
_SHORT, _START, _ORDER, _LEVELS, _HEIGHT = range(1, 6)


class Level(NamedTuple):
    """One level of many LoDs, as stored: LoD `i` has `offsets[bounds[i]:bounds[i + 1]]`."""

    offsets: Ints
    bounds: Ints

    @classmethod
    def of(cls, offsets: Ints) -> "Level":
        """The level of a single LoD."""
        return cls(offsets, np.array([0, len(offsets)]))

    def dealt(self, depth: int) -> "list[Level]":
        """The levels of LoDs of that depth, from one that holds each LoD's levels in turn."""
        if depth == 1:
            return [self]
        starts, lengths = self.bounds[:-1], np.diff(self.bounds)
        parts = ((starts[level::depth], lengths[level::depth]) for level in range(depth))
        return [Level(take_ranges(self.offsets, *part), to_offsets(part[1])) for part in parts]


def first_faults(levels: list[Level], heights: Ints, absolute: bool = False) -> Array:
    """For each LoD, the index in `RULES` of the first rule that it breaks: 0 if it is valid."""
    verdicts = np.zeros_like(heights, dtype=np.uint8)

    def blame(broken: Array, rule: int) -> None:
        if np.count_nonzero(broken):
            verdicts[broken & (verdicts == 0)] = rule

    ends, sequences = [], []
    for offsets, bounds in levels:
        firsts, lasts = bounds[:-1], bounds[1:] - 1
        sequences.append(lasts - firsts)
        blame(sequences[-1] < 1, _SHORT)
        if not len(offsets):
            return verdicts
        # Only a LoD that is already blamed can have a first past the end, or a last of -1.
        blame(offsets.take(np.minimum(firsts, len(offsets) - 1)) != 0, _START)
        ends.append(offsets.take(lasts))
        falls = np.zeros_like(offsets, dtype=bool, shape=(len(offsets) + 1,))
        falls[1:-1] = offsets[1:] < offsets[:-1]
        falls[firsts] = False
        if np.count_nonzero(falls):
            total = np.cumsum(falls)
            blame(total[bounds[1:]] > total[firsts], _ORDER)
    if absolute:
        for end in ends:
            blame(end != heights, _HEIGHT)
        for level, below in pairwise(levels):
            blame(_not_nested(level, below, heights), _LEVELS)
    elif levels:
        for end, count in zip(ends, sequences[1:], strict=False):
            blame(end != count, _LEVELS)
        blame(ends[-1] != heights, _HEIGHT)
    return verdicts


def to_relative(level: Level, below: Level) -> tuple[Ints, Array]:
    """Make a level of valid absolute LoDs count the sequences of the level below.

    Also returns which offsets have an empty sequence on them, which could belong to either side.
    """
    heights = below.offsets[below.bounds[1:] - 1]
    bases, counts = to_offsets(heights + 1)[:-1], np.diff(level.bounds)
    wanted = level.offsets + np.repeat(bases, counts)
    keys = below.offsets + np.repeat(bases, np.diff(below.bounds))
    found, lasts = np.searchsorted(keys, wanted), level.bounds[1:] - 1
    unclear = np.searchsorted(keys, wanted, "right") - found > 1
    unclear[level.bounds[:-1]] = unclear[lasts] = False
    found[lasts] = below.bounds[1:] - 1
    return found - np.repeat(below.bounds[:-1], counts), unclear


def _not_nested(level: Level, below: Level, heights: Ints) -> Array:
    # Give each LoD its own stretch of the number line, so that one search serves them all.
    tops = np.maximum(heights, 0)
    bases = np.cumsum(tops + 1) - tops - 1

    def spread(offsets: Ints, bounds: Ints) -> tuple[Array, Array]:
        positions = np.cumsum(np.ones_like(offsets)) - 1
        owners = np.searchsorted(bounds, positions, "right") - 1
        return owners, bases[owners] + np.clip(offsets, 0, tops[owners])

    owners, wanted = spread(*level)
    broken = np.zeros_like(heights, dtype=bool)
    broken[owners[~np.isin(wanted, spread(*below)[1])]] = True
    return broken

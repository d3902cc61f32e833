"""One LoD: its rules and its algebra.

A LoD is a list of offset lists, outermost first. The last level cuts a tensor's rows into
sequences; each level above cuts the sequences of the level below. That is the *relative* form,
which files hold. In the *absolute* form every level counts rows.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from lodtool.errors import DataError, Finding, Location, UsageError, plural
from lodtool.model import rules
from lodtool.model.arrays import Array, Ints
from lodtool.model.faults import NO_ROWS as NO_ROWS
from lodtool.model.faults import each_fault
from lodtool.model.ranges import to_offsets
from lodtool.model.rules import Level

Levels = Sequence[Sequence[int] | Array]
# From this many offsets on, the bulk rules are the faster for a single LoD too.
_LONG_LEVEL = 1000


def as_levels(levels: Levels) -> list[Ints]:
    """Return one int64 array a level, refusing anything that is not a list of integer lists."""
    arrays = []
    for level in levels:
        try:
            array = np.asarray(level)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise DataError("a LoD is a list of lists of integers, such as [[0, 2, 5]]")
        arrays.append(array.astype(np.int64, copy=False))
    return arrays


def check(levels: Levels, height: int | None = None) -> bool:
    """Paddle's CheckLoD: whether this is a valid relative LoD for a tensor of `height` rows."""
    return _is_valid(as_levels(levels), height, False)


def check_abs(levels: Levels, height: int | None = None) -> bool:
    """Paddle's CheckAbsLoD: whether this is a valid absolute LoD."""
    return _is_valid(as_levels(levels), height, True)


def faults(levels: Levels, height: int | None = None, *, absolute: bool = False) -> list[Finding]:
    """Say which rules the LoD breaks, most basic first. A valid LoD gives an empty list."""
    arrays = as_levels(levels)
    if _is_valid(arrays, height, absolute):
        return []
    lists = [level.tolist() for level in arrays]
    found = list(each_fault(lists, height, absolute))
    if found and (hint := _hint(lists, height, absolute)):
        found[0] = Finding(found[0].rule, f"{found[0].message}; {hint}", found[0].location)
    return found


def require(levels: Levels, height: int | None = None, *, absolute: bool = False) -> None:
    """Raise the first of the LoD's faults, if it has any."""
    if found := faults(levels, height, absolute=absolute):
        raise found[0].to_error()


def _is_valid(levels: list[Ints], height: int | None, absolute: bool) -> bool:
    if not levels or len(levels[-1]) < _LONG_LEVEL:
        return (
            next(each_fault([level.tolist() for level in levels], height, absolute), None) is None
        )
    heights = levels[-1][-1:] if height is None else np.array([height])
    return not rules.first_faults(list(map(Level.of, levels)), heights, absolute)[0]


def _hint(levels: list[list[int]], height: int | None, absolute: bool) -> str | None:
    if any(min(level, default=0) < -(2**62) for level in levels):
        return "a stored offset of 2**63 or more reads as negative"
    if next(each_fault(levels, height, not absolute), None) is None:
        if absolute:
            return "it is a valid relative LoD, which passes without --abs"
        return "it is a valid absolute LoD, which passes with --abs"
    offsets = [[0, *accumulate(level)] for level in levels]
    if height is not None and next(each_fault(offsets, height, False), None) is None:
        return f"it looks like lengths, and the matching offsets are {abbreviate(offsets)}"
    return None


def abbreviate(levels: Levels) -> str:
    """The LoD as text, without the middle of its long levels."""
    shown = (level if len(level) <= 10 else [*level[:6], "...", *level[-2:]] for level in levels)
    return "[" + ", ".join("[" + ", ".join(map(str, level)) + "]" for level in shown) + "]"


def to_lengths(levels: Levels) -> list[Ints]:
    """Offsets to sequence lengths: `[[0, 2, 5]]` gives `[[2, 3]]`."""
    return [np.diff(level) for level in as_levels(levels)]


def from_lengths(lengths: Levels) -> list[Ints]:
    """Sequence lengths to offsets: `[[2, 3]]` gives `[[0, 2, 5]]`."""
    return [to_offsets(level) for level in as_levels(lengths)]


def to_absolute(levels: Levels) -> list[Ints]:
    """Make every level count rows."""
    require(levels)
    result = [level.copy() for level in as_levels(levels)]
    for number in reversed(range(len(result) - 1)):
        result[number] = result[number + 1][result[number]]
    return result


def to_relative(levels: Levels) -> list[Ints]:
    """Make every level of an absolute LoD count the sequences of the next.

    The absolute form does not say which side of a boundary an empty sequence lies on, so a LoD
    with one there is refused.
    """
    require(levels, absolute=True)
    arrays = as_levels(levels)
    result = []
    for number, (level, below) in enumerate(pairwise(arrays)):
        relative, unclear = rules.to_relative(Level.of(level), Level.of(below))
        if unclear.any():
            raise DataError(
                f"LoD level {number + 1} has an empty sequence at row {level[unclear][0]}, "
                "and absolute offsets do not say which sequence above it belongs to",
                location=Location(level=number + 1),
            )
        result.append(relative)
    return result + [level.copy() for level in arrays[-1:]]


def sub_lod(
    levels: Levels, start: int, stop: int, level: int = 0
) -> tuple[list[Ints], tuple[int, int]]:
    """Return the lengths of sequences `start:stop` of `level`, and the rows that they cover."""
    arrays = as_levels(levels)
    if not 0 <= level < len(arrays):
        raise UsageError(f"there is no level {level} in a LoD of {plural(len(arrays), 'level')}")
    if not 0 <= start <= stop < len(arrays[level]):
        found = plural(len(arrays[level]) - 1, "sequence")
        raise UsageError(f"sequences {start}:{stop} are outside level {level}, which has {found}")
    lengths = []
    for offsets in arrays[level:]:
        if not 0 <= start <= stop < len(offsets):
            require(arrays)
        lengths.append(np.diff(offsets[start : stop + 1]))
        start, stop = int(offsets[start]), int(offsets[stop])
    return lengths, (start, stop)


def append(levels: Levels, lengths: Levels) -> list[Ints]:
    """Return the LoD with more sequences, given as lengths, at its end."""
    added = from_lengths(lengths)
    if not len(levels):
        return added
    if len(levels) != len(added):
        raise DataError(f"cannot append {plural(len(added), 'level')} to a LoD of {len(levels)}")
    pairs = zip(as_levels(levels), added, strict=True)
    return [np.concatenate([old, new[1:] + old[-1]]) if len(old) else new for old, new in pairs]

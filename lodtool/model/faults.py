"""The plain definition of CheckLoD and CheckAbsLoD, on lists. It words every LoD fault.

`model.rules` applies the same rules to many LoDs at once.
"""

from collections.abc import Iterator
from itertools import pairwise

from lodtool.errors import Finding, Location, plural

# Stands for the height of a scalar, which no LoD fits.
NO_ROWS = -1


def _fault(rule: str, number: int, message: str) -> Finding:
    return Finding(rule, message, Location(level=number))


def each_fault(levels: list[list[int]], height: int | None, absolute: bool) -> Iterator[Finding]:
    for number, level in enumerate(levels):
        if len(level) < 2:
            found = plural(len(level), "offset")
            yield _fault("lod-short", number, f"LoD level {number} has {found} but needs 2 or more")
            return
        if level[0] != 0:
            yield _fault("lod-start", number, f"LoD level {number} starts at {level[0]}, not at 0")
        if level != sorted(level):
            at = next(i for i, (a, b) in enumerate(pairwise(level), 1) if b < a)
            change = f"falls from {level[at - 1]} to {level[at]} at position {at}"
            yield _fault("lod-order", number, f"LoD level {number} {change}")
    if not levels:
        return
    last = len(levels) - 1
    if last and not absolute:
        for number, (level, below) in enumerate(pairwise(levels)):
            if level[-1] != len(below) - 1:
                found = f"level {number + 1} has {plural(len(below) - 1, 'sequence')}"
                message = f"LoD level {number} ends at {level[-1]} but {found}"
                yield _fault("lod-levels", number, message)
    end = levels[last][-1]
    if height == NO_ROWS:
        yield _fault("lod-height", last, "the tensor is a scalar, so it has no rows for its LoD")
    elif height is not None and end != height:
        message = f"the LoD ends at {end} but the tensor has {plural(height, 'row')}"
        yield _fault("lod-height", last, message)
    if absolute:
        for number, level in enumerate(levels):
            if level[-1] != end:
                message = f"LoD level {number} ends at {level[-1]} but the last level at {end}"
                yield _fault("lod-height", number, message)
        for number, (level, below) in enumerate(pairwise(levels)):
            if missing := set(level).difference(below):
                message = f"offset {min(missing)} of LoD level {number} is not in the next level"
                yield _fault("lod-levels", number, message)

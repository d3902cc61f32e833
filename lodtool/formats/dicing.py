"""Finds the records of the large chunks that a copy has to cut, ahead of the copy."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from lodtool.errors import DataError
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import Ready, Span
from lodtool.storage.seek import Seeker
from lodtool.storage.sources import Source
from lodtool.storage.spans import Grouped
from lodtool.wire.chunks import Chunk

# Runs and large chunks, of which only the headers are held.
_AHEAD = 4096


def dice_ahead(
    inputs: Inputs, source: Source, is_cut: Callable[[Chunk], bool], items: Iterator[Grouped]
) -> Iterator[Grouped | list[Span]]:
    """Replace each large chunk that `is_cut` with the spans that make small chunks of it."""
    # Looking ahead in a pipe would spool it.
    ahead = 0 if source.is_stream or inputs.workers.jobs == 1 else _AHEAD
    for first in items:
        row = [first, *islice(items, ahead if isinstance(first, Chunk) else 0)]
        cut = {at: one for at, one in enumerate(row) if isinstance(one, Chunk) and is_cut(one)}
        diced = inputs.work(_dice, [Seeker(source, chunk) for chunk in cut.values()])
        # Dicing holds the GIL, so start now, while the copy has no threads to rule out forking.
        diced = chain(list(islice(diced, 1)), diced)
        for at, item in enumerate(row):
            yield next(diced)[1] if at in cut else item


def _dice(seeker: Seeker) -> list[Span]:
    try:
        return [*seeker.dice()]
    except DataError as error:
        return [Ready([error])]  # It waits its turn behind any earlier fault.

"""Ragged copies: many ranges of one array moved at once, with no Python step for each.

Throughout lodtool, *lengths* (or sizes) count items, *offsets* (or bounds) are their running total
from 0 and have one more entry, and *starts* are any positions.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from lodtool.model.arrays import Array, Ints

# One vectorised copy costs about as much as this many slice assignments.
_SLICES_A_CALL = 24
# Up to this many bytes, copying too much is cheaper than sorting ranges by size.
_SHORT_RANGE = 96


def to_offsets(lengths: Array) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def on_host(array: Array) -> Array:
    """The array itself, or a copy of it if it is on a GPU."""
    on_device = hasattr(type(array), "__cuda_array_interface__")
    return array.get() if on_device else array  # type: ignore[attr-defined]


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(on_host(array)).reshape(-1).view(np.uint8)


def same_bytes(a: Array, b: Array) -> bool:
    """Whether two arrays hold the same bytes. Unlike `==` on `bytes`, this frees the GIL."""
    a, b = as_bytes(a), as_bytes(b)
    if len(a) != len(b):
        return False
    whole = len(a) & ~7
    words = a[:whole].view(np.uint64) != b[:whole].view(np.uint64)
    return not words.any() and a[whole:].tobytes() == b[whole:].tobytes()


@cache
def _opaque(width: int) -> np.dtype[Any]:
    return np.dtype((np.void, width))


def windows(data: Array, width: int) -> Array:
    """View bytes as one item of `width` bytes at every byte position, aligned or not."""
    return np.ndarray((len(data) - width + 1,), _opaque(width), data, 0, (1,))


def _padded_windows(data: Array, starts: Ints, width: int) -> Array:
    if starts.max() + width > len(data):
        data = np.concatenate([data, np.zeros(width, np.uint8)])
    return windows(data, width)


def copy_ranges(source: Array, starts: Ints, target: Array, places: Ints, sizes: Ints) -> None:
    """Copy `sizes[i]` bytes from `source[starts[i]]` to `target[places[i]]`, for every i."""
    if len(sizes) > _SLICES_A_CALL and sizes.max() < 1 << 16:
        # Ranges of one size are items of one dtype, which NumPy moves in a single call.
        small = sizes.astype(np.uint16)
        order = np.argsort(small, kind="stable")
        small = small[order]
        edges = [0, *(np.flatnonzero(small[1:] != small[:-1]) + 1).tolist(), len(order)]
        if (len(edges) - 1) * _SLICES_A_CALL <= len(order):
            starts, places = starts[order], places[order]
            for a, b in pairwise(edges):
                if size := int(small[a]):
                    windows(target, size)[places[a:b]] = windows(source, size)[starts[a:b]]
            return
    into, out_of = target.data, source.data
    for start, place, size in zip(starts.tolist(), places.tolist(), sizes.tolist(), strict=True):
        into[place : place + size] = out_of[start : start + size]


def gather(source: Array, starts: Ints, sizes: Ints) -> Array:
    """Join ranges of the bytes `source` in a new, aligned array."""
    if len(sizes) and 0 < (size := int(sizes[0])) < 1 << 16 and not np.count_nonzero(sizes != size):
        joined: Array = windows(source, size)[starts].view(np.uint8)
        return joined
    if len(sizes) > _SLICES_A_CALL and 0 < (widest := int(sizes.max())) <= _SHORT_RANGE:
        unit = int(np.bitwise_or.reduce(sizes) | 8)
        unit &= -unit
        if widest <= 4 * unit:
            # Take the widest range's bytes for each, then drop what is too much.
            items = _padded_windows(source, starts, widest)[starts].view(f"u{unit}")
            masks = np.arange(0, widest, unit) < np.arange(widest + 1)[:, None]
            joined = items.compress(masks.take(sizes, axis=0).ravel()).view(np.uint8)
            return joined
    places = to_offsets(sizes)
    joined = np.empty(places[-1], np.uint8)
    copy_ranges(source, starts, joined, places[:-1], sizes)
    return joined


def take_ranges(array: Array, starts: Ints, lengths: Ints) -> Array:
    """Join ranges of the rows of `array`."""
    row = array[:1].nbytes
    taken = gather(as_bytes(array), starts * row, lengths * row)
    return taken.view(array.dtype).reshape(int(lengths.sum()), *array.shape[1:])


def interleave(columns: list[tuple[Array, Ints, Ints] | bytes], count: int) -> tuple[Array, Ints]:
    """Build `count` byte strings, each from one range of every column in turn.

    A column is `(bytes, starts, sizes)`, or bytes that every string shares. Returns the strings
    back to back, and their offsets.
    """
    totals = np.zeros(count, np.int64)
    for column in columns:
        totals += len(column) if isinstance(column, bytes) else column[2]
    offsets = to_offsets(totals)
    joined = np.empty(offsets[-1], np.uint8)
    places = offsets[:-1].copy()
    if not count:
        return joined, offsets
    least = [len(c) if isinstance(c, bytes) else int(c[2].min()) for c in columns]
    following = sum(least)
    for column, shortest in zip(columns, least, strict=True):
        following -= shortest
        if isinstance(column, bytes):
            if column:
                windows(joined, len(column))[places] = np.void(column)
                places += len(column)
            continue
        source, starts, sizes = column
        widest = int(sizes.max())
        # Bytes copied past a range's end do no harm if the columns after it will cover them.
        if 0 < widest <= min(shortest + min(following, _SHORT_RANGE), 1 << 12):
            windows(joined, widest)[places] = _padded_windows(source, starts, widest)[starts]
        else:
            copy_ranges(source, starts, joined, places, sizes)
        places += sizes
    return joined, offsets

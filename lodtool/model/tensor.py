"""LoDTensor: an array whose rows are cut into nested sequences."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt

from lodtool.errors import DataError, UsageError, plural
from lodtool.model import dtypes, lod
from lodtool.model.arrays import Array, Ints
from lodtool.model.lod import Levels, as_levels
from lodtool.model.ranges import as_bytes, take_ranges, to_offsets


class Padded(NamedTuple):
    """Sequences as one dense array."""

    data: Array
    """The samples, then the longest sequence of each level, then the dims of a row."""
    lengths: Ints | tuple[Ints, ...]
    """Those of a sole level. Otherwise a tuple with each level's, themselves padded with 0."""


class LoDTensor:
    """A NumPy array, `data`, and its `lod`: one int64 array of offsets a level.

    Its *samples* are its top-level sequences, or its rows where it has no LoD. The LoD may be
    invalid, so that a bad record can be looked at; operations that depend on it refuse one.
    """

    __slots__ = ("data", "lod")
    data: Array
    lod: list[Ints]

    def __init__(self, data: npt.ArrayLike, lod: Levels = ()) -> None:
        if isinstance(data, LoDTensor):
            # Read as an array, it would lose its LoD without a word.
            lod, data = as_levels(lod) or data.lod, data.data
        on_gpu = hasattr(type(data), "__cuda_array_interface__") and hasattr(data, "get")
        try:
            self.data = cast(Array, data) if on_gpu else np.asarray(data)
        except ValueError as error:
            message = "the data is ragged: give it flat, with LoDTensor.from_lengths"
            raise DataError(message) from error
        if not self.data.dtype.isnative:
            self.data = self.data.astype(self.data.dtype.newbyteorder("="))
        dtypes.from_numpy(self.data.dtype)
        self.lod = as_levels(lod)

    @classmethod
    def from_lengths(cls, data: npt.ArrayLike, lengths: Levels) -> LoDTensor:
        """Build a tensor from sequence lengths, which must fit the data."""
        tensor = cls(data, lod.from_lengths(lengths))
        tensor.require_valid()
        return tensor

    @classmethod
    def wrap(cls, data: Array, levels: list[Ints]) -> LoDTensor:
        """Build a tensor from parts that already have the right types, with no checks."""
        tensor = cls.__new__(cls)
        tensor.data = data
        tensor.lod = levels
        return tensor

    @property
    def height(self) -> int:
        """The number of rows."""
        return len(self.data) if self.data.ndim else 0

    @property
    def samples(self) -> int:
        return max(len(self.lod[0]) - 1, 0) if self.lod else self.height

    def require_valid(self) -> None:
        """Raise `DataError` unless the LoD passes CheckLoD for this tensor."""
        if self.lod:
            lod.require(self.lod, self.height if self.data.ndim else lod.NO_ROWS)

    def slice(self, start: int, stop: int, level: int = 0) -> LoDTensor:
        """Return samples `start:stop`, or those sequences of a deeper level. Data is shared."""
        if self.lod or level:
            lengths, (first, last) = lod.sub_lod(self.lod, start, stop, level)
            if not 0 <= first <= last <= self.height or any((n < 0).any() for n in lengths):
                self.require_valid()
            return self.wrap(self.data[first:last], [to_offsets(level) for level in lengths])
        if not self.data.ndim or not 0 <= start <= stop <= self.height:
            found = plural(self.height, "row")
            raise UsageError(f"rows {start}:{stop} are outside a tensor of {found}")
        return self.wrap(self.data[start:stop], [])

    def take_ranges(self, starts: Ints, lengths: Ints) -> LoDTensor:
        """Copy out ranges of samples, in the given order. The LoD and ranges must be valid."""
        levels = []
        for offsets in self.lod:
            levels.append(to_offsets(take_ranges(np.diff(offsets), starts, lengths)))
            starts, lengths = offsets[starts], offsets[starts + lengths] - offsets[starts]
        return self.wrap(take_ranges(self.data, starts, lengths), levels)

    def split(self, parts: int) -> list[LoDTensor]:
        """Cut into `min(parts, samples)` equal tensors, the last taking the remainder."""
        if parts < 1:
            raise UsageError(f"cannot split a tensor into {parts} parts")
        self.require_valid()
        if not self.samples:
            raise DataError("a tensor with no samples cannot be split")
        parts = min(parts, self.samples)
        step = self.samples // parts
        cuts = [*range(0, parts * step, step), self.samples]
        return [self.slice(start, stop) for start, stop in pairwise(cuts)]

    @classmethod
    def merge(cls, tensors: Iterable[LoDTensor]) -> LoDTensor:
        """Join tensors of one dtype, level count and row shape: the inverse of `split`."""
        tensors = list(tensors)
        if not tensors:
            raise UsageError("there are no tensors to merge")
        for tensor in tensors:
            tensor.require_valid()
        return cls.join(tensors)

    @classmethod
    def join(cls, tensors: list[LoDTensor]) -> LoDTensor:
        """`merge`, for tensors whose LoDs are known to be valid."""
        kinds = list(dict.fromkeys(tensor._describe_rows() for tensor in tensors))
        if len(kinds) > 1:
            raise DataError(f"cannot merge {kinds[0]} with {kinds[1]}")
        levels = [
            to_offsets(np.concatenate([np.diff(offsets) for offsets in level]))
            for level in zip(*(tensor.lod for tensor in tensors), strict=True)
        ]
        return cls.wrap(np.concatenate([tensor.data for tensor in tensors]), levels)

    def _describe_rows(self) -> str:
        if not self.data.ndim:
            raise DataError("a scalar has no samples to merge")
        dims = ", ".join(["n", *map(str, self.data.shape[1:])])
        return f"{self.data.dtype} [{dims}] with {plural(len(self.lod), 'LoD level')}"

    def expand(self, levels: Levels, level: int = 0) -> LoDTensor:
        """Repeat row `i` to fill sequence `i` of `levels[level]`, and take on that LoD."""
        arrays = as_levels(levels)
        if not 0 <= level < len(arrays):
            raise UsageError(f"there is no level {level} in a LoD of {len(arrays)}")
        repeats = np.diff(lod.to_absolute(arrays)[level])
        if len(repeats) != self.height:
            found = f"{plural(self.height, 'row')} by {plural(len(repeats), 'sequence')}"
            raise DataError(f"cannot expand {found}: each row needs one sequence")
        return self.wrap(np.repeat(self.data, repeats, axis=0), [a.copy() for a in arrays])

    def to_padded(self, fill: Any = 0) -> Padded:
        """Pad each level's sequences with `fill` to its longest. Returns that and the lengths."""
        # A slice of only empty sequences has none at all in the levels below.
        self.wrap(self.data, [a for a in self.lod if self.height or len(a) != 1]).require_valid()
        if not self.lod:
            return Padded(self.data, ())
        if self.data.dtype.kind in "iu":
            bounds = np.iinfo(self.data.dtype)
            if not bounds.min <= fill <= bounds.max or fill % 1:
                raise UsageError(f"{self.data.dtype} cannot hold the fill value {fill}")
        shape, places, lengths = [self.samples], np.arange(self.samples), []
        for offsets in self.lod:
            counts = np.diff(offsets)
            lengths.append(np.zeros(shape, np.int64))
            lengths[-1].reshape(-1)[places] = counts
            shape.append(int(counts.max(initial=0)))
            places = np.repeat(places * shape[-1] - offsets[:-1], counts) + np.arange(offsets[-1])
        row = self.data.shape[1:]
        data = np.full_like(self.data, fill, order="C", shape=(math.prod(shape), *row))
        data[places] = self.data
        return Padded(data.reshape(*shape, *row), tuple(lengths) if lengths[1:] else lengths[0])

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        """The rows, without the LoD."""
        return np.array(self.data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """Share the rows with PyTorch, Paddle, JAX or CuPy."""
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()

    def __eq__(self, other: object) -> bool:
        """Tensors are equal when they would be stored as the same bytes."""
        if not isinstance(other, LoDTensor):
            return NotImplemented
        return (
            (self.data.dtype, self.data.shape, len(self.lod))
            == (other.data.dtype, other.data.shape, len(other.lod))
            and all(map(np.array_equal, self.lod, other.lod))
            and np.array_equal(as_bytes(self.data), as_bytes(other.data))
        )

    def __repr__(self) -> str:
        values = ", ".join(map(str, self.data.flat[:8])) + ", ..." * (self.data.size > 8)
        levels = f", lod={lod.abbreviate(self.lod)}" if self.lod else ""
        return f"LoDTensor({self.data.dtype}{list(self.data.shape)}{levels}, data=[{values}])"

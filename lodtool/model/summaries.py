"""Summaries of values and of sequence lengths. They are small, and they merge exactly."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from decimal import Context
from fractions import Fraction
from itertools import accumulate

import numpy as np

from lodtool.model.arrays import Array
from lodtool.model.dtypes import DType
from lodtool.model.rules import Level

# As float64, this many values stay in a core's cache between passes.
_STEP = 1 << 16
# Below 2**400 and above its inverse, squares and their sums neither overflow nor vanish.
_SAFE_EXPONENT = 400


def computable(values: Array, dtype: DType) -> Array:
    """The same numbers in a dtype for which NumPy has fast arithmetic."""
    if dtype.kind == "bool":
        return values.astype(np.uint8)
    return values.astype(np.float32) if dtype.kind == "float" and dtype.itemsize < 4 else values


def tally(numbers: Array) -> Counter[int]:
    """How often each integer occurs."""
    if len(numbers) and numbers.min() >= 0 and numbers.max() < 4 * len(numbers) + 1024:
        counts = np.bincount(numbers.astype(np.intp, copy=False))
        found = np.flatnonzero(counts)
        counts = counts[found]
    else:
        found, counts = np.unique(numbers, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


@dataclass
class Values:
    """Range, mean and std are those of the finite values; for complex ones, of their magnitudes.

    A stretch of values is summed in float64 as distances from a point among them, so that a large
    offset costs no digits. The stretches then add up as fractions, with no rounding or overflow.
    """

    count: int = 0
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    min: float | None = None
    max: float | None = None
    total: Fraction = Fraction()
    squares: Fraction = Fraction()

    @classmethod
    def of(cls, values: Array, dtype: DType) -> Values:
        summary = cls(len(values))
        for start in range(0, len(values), _STEP):
            part = computable(values[start : start + _STEP], dtype)
            summary._add(np.abs(part.astype(np.complex128)) if dtype.kind == "complex" else part)
        return summary

    def _add(self, values: Array) -> None:
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += int(np.count_nonzero(np.isnan(values)))
            self.inf += int(np.count_nonzero(np.isinf(values)))
            if len(finite := values[np.isfinite(values)]):
                self._add(finite)
            return
        self._widen(low, high)
        if low <= 0 <= high:
            self.zeros += int(np.count_nonzero(values == 0))
        distances, exponent = values.astype(np.float64), math.frexp(max(-low, high))[1]
        scaled = abs(exponent) > _SAFE_EXPONENT
        if scaled:
            np.ldexp(distances, -exponent, out=distances)
        few = distances[:: len(values) // 64 + 1]
        # A mean of equal values may round away from them.
        centre = float(few[0] if low == high else few.sum() / len(few))
        distances -= centre
        origin, first = Fraction(centre), Fraction(float(distances.sum()))
        # Unlike a BLAS product, this starts no threads, whose number would change the rounding.
        second = Fraction(float(np.einsum("i,i->", distances, distances)))
        total = first + origin * len(values)
        squares = second + origin * (first + total)
        if scaled:
            total, squares = total * Fraction(2) ** exponent, squares * Fraction(4) ** exponent
        self.total += total
        self.squares += squares

    def _widen(self, low: float, high: float) -> None:
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)

    def merge(self, other: Values) -> None:
        self.count += other.count
        self.zeros += other.zeros
        self.nan += other.nan
        self.inf += other.inf
        self.total += other.total
        self.squares += other.squares
        if other.min is not None and other.max is not None:
            self._widen(other.min, other.max)

    @property
    def finite(self) -> int:
        return self.count - self.nan - self.inf

    @property
    def mean(self) -> float | None:
        return float(self.total / self.finite) if self.finite else None

    @property
    def std(self) -> float | None:
        """Of the population, as NumPy's by default."""
        if self.min is None or self.max is None:
            return None
        variance = self.squares / self.finite - (self.total / self.finite) ** 2
        # The variance may be beyond float64 where its root is not.
        wide = Context(prec=30)
        root = wide.sqrt(wide.divide(max(variance.numerator, 0), variance.denominator))
        return min(float(root), max(-float(self.min), float(self.max)))


@dataclass
class Lengths:
    """The sequences of one LoD level."""

    counts: Counter[int] = field(default_factory=Counter)
    """How many sequences have each length."""
    padded: int = 0
    """The total length, were each sequence as long as the longest of its record."""

    @classmethod
    def of(cls, level: Level) -> Lengths:
        """The LoDs must be valid."""
        offsets, bounds = level
        if len(offsets) == 2 * (len(bounds) - 1):
            return cls(tally(offsets[1::2]), int(offsets[1::2].sum()))
        # The step from one record's last offset to the next one's 0 is never the longest.
        steps = np.diff(offsets)
        padded = np.maximum.reduceat(steps, bounds[:-1]) * (np.diff(bounds) - 1)
        return cls(tally(np.delete(steps, bounds[1:-1] - 1)), int(padded.sum()))

    def merge(self, other: Lengths) -> None:
        self.counts.update(other.counts)
        self.padded += other.padded

    @property
    def sequences(self) -> int:
        return self.counts.total()

    @property
    def total(self) -> int:
        return sum(length * count for length, count in self.counts.items())

    @property
    def padding_waste(self) -> float:
        """The share of padded batches that would be padding."""
        return 1 - self.total / self.padded if self.padded else 0.0

    def percentile(self, rank: float) -> float:
        """Exact, with NumPy's default interpolation."""
        lengths = sorted(self.counts)
        ends = list(accumulate(self.counts[length] for length in lengths))
        at = rank * (ends[-1] - 1) / 100
        low, high = (lengths[bisect_right(ends, near(at))] for near in (math.floor, math.ceil))
        return low + (high - low) * (at % 1)

    def histogram(self, most: int) -> list[tuple[int, int, int]]:
        """Up to `most` bins, as first length, last length and count.

        The bins have one round width, but a long, thin tail shares the last.
        """
        low, high = min(self.counts), max(self.counts)
        bulk = int(self.percentile(99))
        has_tail = high - low >= most and high - low > 2 * (bulk - low)
        top, room = (bulk, most - 1) if has_tail else (high, most)
        widths = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
        width = next(width for width in widths if top // width - low // width < room)
        edges = [low, *range((low // width + 1) * width, top + 1, width)]
        if (tail := (top // width + 1) * width) <= high:
            edges.append(tail)
        counts = [0] * len(edges)
        for length, count in self.counts.items():
            counts[bisect_right(edges, length) - 1] += count
        lasts = [*(edge - 1 for edge in edges[1:]), high]
        return list(zip(edges, lasts, counts, strict=True))

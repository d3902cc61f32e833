"""Records to columns on the device, and the checks on them.

The kernel takes only the records that have one given schema, encoded exactly as Paddle would.
`wire.tensors` accepts all of those, and encoding their columns gives back their bytes.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from lodtool.device import values
from lodtool.device.gpu import DeviceArray, Gpu
from lodtool.model import lod
from lodtool.model.column import Column
from lodtool.model.dtypes import DType
from lodtool.model.rules import Level, first_faults
from lodtool.model.schema import Schema


@dataclass
class Field:
    """Where one field of many records lies in `data`. It is gathered only when asked for."""

    gpu: Gpu
    data: DeviceArray
    dtype: DType
    level_ranges: list[tuple[DeviceArray, DeviceArray]]
    dims: list[DeviceArray]
    starts: DeviceArray
    sizes: DeviceArray

    @cached_property
    def levels(self) -> list[Level]:
        levels = []
        for starts, sizes in self.level_ranges:
            offsets = self.gpu.offsets(sizes)
            joined = self.gpu.gather(self.data, starts, offsets)
            levels.append(Level(joined.view(np.int64), offsets >> 3))
        return levels

    def elements(self) -> DeviceArray:
        """As bytes, since CuPy lacks some dtypes."""
        return self.gpu.gather(self.data, self.starts, self.gpu.offsets(self.sizes))

    def records_with(self, mask: DeviceArray) -> DeviceArray:
        """For each record, whether `mask` is true of any of its elements."""
        return self.gpu.any_within(mask, self.gpu.offsets(self.sizes // self.dtype.itemsize))

    def lod_faults(self, absolute: bool) -> DeviceArray:
        heights = self.dims[0] if self.dims else self.gpu.xp.full_like(self.sizes, lod.NO_ROWS)
        return first_faults(self.levels, heights, absolute)

    def non_finite(self) -> DeviceArray:
        return self.records_with(values.non_finite(self.elements(), self.dtype))

    def to_column(self, dtype: DType, elements: DeviceArray) -> Column:
        """A column whose dims and LoD are on the host. Its values are `elements` as integers."""
        dims = np.empty((len(self.sizes), len(self.dims)), np.int64)
        for axis, dim in enumerate(self.dims):
            dims[:, axis] = dim.get()
        levels = [Level(*(part.get() for part in level)) for level in self.levels]  # type: ignore[attr-defined]
        return Column(dtype, dims, levels, elements.view(carrier(dtype)))


def carrier(dtype: DType) -> str:
    """A dtype of that size which CuPy has, and copies bit for bit."""
    return "complex128" if dtype.itemsize == 16 else f"u{dtype.itemsize}"


def _parse(
    gpu: Gpu, data: DeviceArray, starts: DeviceArray, stops: DeviceArray, schema: Schema, rows: int
) -> tuple[DeviceArray, DeviceArray]:
    types = [(t.dtype.id, t.dtype.itemsize, t.rank, t.levels) for t in schema]
    given = starts, stops, gpu.upload(np.array(types, np.int64)), len(schema)
    table, flagged = gpu.empty((rows, len(starts)), np.int64), gpu.empty(len(starts))
    gpu.launch("parse", len(starts), data, data.size, *given, table, rows, flagged)
    return table, flagged != 0


def misfits(
    gpu: Gpu, data: DeviceArray, starts: DeviceArray, stops: DeviceArray, schema: Schema
) -> DeviceArray:
    """Which of the records `data[starts[i]:stops[i]]` the kernel does not take."""
    return _parse(gpu, data, starts, stops, schema, 0)[1]


def find_fields(
    gpu: Gpu, data: DeviceArray, starts: DeviceArray, stops: DeviceArray, schema: Schema
) -> list[Field]:
    """The fields of records that are no `misfits`, which bounds the memory that this takes."""
    count = sum(2 * kind.levels + kind.rank + 2 for kind in schema)
    rows = iter(_parse(gpu, data, starts, stops, schema, count)[0])
    fields = []
    for kind in schema:
        levels = [(next(rows), next(rows)) for _ in range(kind.levels)]
        dims = list(islice(rows, kind.rank))
        fields.append(Field(gpu, data, kind.dtype, levels, dims, next(rows), next(rows)))
    return fields

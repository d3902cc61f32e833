"""Elements on the device: `--finite` and `--cast`, to the CPU's last bit.

CuPy flushes float32's subnormals to zero, changes the payloads of NaNs and lacks some dtypes. So
floats are classed by their bits, and the few that it would convert differently go to the CPU.
"""

from typing import Any

import numpy as np

from lodtool.device.gpu import DeviceArray, Gpu
from lodtool.model import casts
from lodtool.model.arrays import Array
from lodtool.model.dtypes import DType

# With its sign dropped, a float whose bits are at least this is Inf or NaN.
_NOT_FINITE = {
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7C,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0 << 48,
}
# The bits of float32's smallest normal number, 2**-126, in each dtype.
_TINY = {"float16": 1, "bfloat16": 0x80, "float32": 0x80_0000, "float64": 0x381 << 52}
_PIECE_BYTES = 32 << 20


def _magnitudes(data: DeviceArray, size: int) -> DeviceArray:
    bits = np.dtype(f"i{size}")
    return data.view(bits) & bits.type(np.iinfo(bits).max)


def non_finite(data: DeviceArray, dtype: DType) -> DeviceArray:
    """Which elements of these bytes, of a float or complex dtype, are Inf or NaN."""
    if dtype.kind == "float":
        return _magnitudes(data, dtype.itemsize) >= _NOT_FINITE[dtype.name]
    parts = _magnitudes(data, dtype.itemsize // 2) >= _NOT_FINITE[f"float{dtype.itemsize * 4}"]
    return parts[0::2] | parts[1::2]


def can_cast(old: DType, new: DType) -> bool:
    """Whether the device is sure to convert between these dtypes as the CPU does."""
    if not all(dtype.kind == "int" or dtype.name in _TINY for dtype in (old, new)):
        return False
    # To reach a 16-bit float from a wider type than float32 may round once or twice.
    return not (new.kind == "float" and new.itemsize == 2) or (
        old.kind == "float" and old.itemsize <= 4
    )


def cast(gpu: Gpu, data: DeviceArray, old: DType, new: DType) -> tuple[DeviceArray, DeviceArray]:
    """`casts.cast`, from bytes and to bytes, for dtypes that pass `can_cast`."""
    result, lost = casts.cast(data.view(old.numpy), old, new)
    bits: Any = result.view(f"u{new.itemsize}")
    if old.kind == "float":
        sizes = _magnitudes(data, old.itemsize)
        delicate = (sizes > _NOT_FINITE[old.name]) | ((sizes > 0) & (sizes < _TINY[old.name]))
        if len(at := gpu.xp.flatnonzero(delicate)):
            own = data.view(f"u{old.itemsize}")[at].get().view(old.numpy)
            exact, exactly_lost = casts.cast(own, old, new)
            bits[at], lost[at] = gpu.upload(exact.view(bits.dtype)), gpu.upload(exactly_lost)
    return bits.view(np.uint8), lost


def cast_from_host(gpu: Gpu, values: Array, old: DType, new: DType) -> tuple[Array, Array]:
    """`casts.cast`, by way of the device where that can do it."""
    if not can_cast(old, new):
        return casts.cast(values, old, new)
    result, lost = np.empty(len(values), new.numpy), np.empty(len(values), bool)
    step = _PIECE_BYTES // old.itemsize
    with gpu.active():
        for start in range(0, len(values), step):
            own = slice(start, start + step)
            piece = gpu.upload(np.ascontiguousarray(values[own]).view(np.uint8))
            changed, piece_lost = cast(gpu, piece, old, new)
            result[own], lost[own] = changed.get().view(new.numpy), piece_lost.get()
    return result, lost

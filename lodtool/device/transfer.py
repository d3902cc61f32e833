"""Moves variables between places. Only values go to a GPU: LoD, rows and height do not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np

from lodtool.device.gpu import DeviceArray, Gpu
from lodtool.device.places import open_place
from lodtool.errors import UsageError
from lodtool.model.arrays import Array
from lodtool.model.ranges import to_offsets
from lodtool.model.selected_rows import SelectedRows
from lodtool.model.tensor import LoDTensor

Key = TypeVar("Key")
V = TypeVar("V", bound=LoDTensor | SelectedRows)
# What CUDA's allocator gives, and so what other libraries' kernels may count on.
ALIGNMENT = 256


def device_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.name.startswith("float8"):
        raise UsageError(f"CuPy has no {dtype.name}, so such a tensor cannot go to a GPU")
    return dtype


def _array(variable: object) -> DeviceArray:
    if isinstance(variable, LoDTensor):
        return variable.data
    if isinstance(variable, SelectedRows):
        return variable.values
    raise UsageError(f"expected a LoDTensor or a SelectedRows, not {type(variable).__name__}")


def _with_array(variable: V, array: DeviceArray) -> V:
    copy: Any
    if isinstance(variable, SelectedRows):
        copy = SelectedRows.wrap(variable.rows.copy(), variable.height, array)
    else:
        copy = LoDTensor.wrap(array, [level.copy() for level in variable.lod])
    return copy  # type: ignore[no-any-return]


def _home(array: DeviceArray) -> Gpu | None:
    return None if isinstance(array, np.ndarray) else open_place(f"cuda:{array.device.id}")


def _starts(arrays: list[DeviceArray]) -> list[int]:
    sizes = np.array([array.nbytes for array in arrays], np.int64)
    return list(to_offsets(sizes + -sizes % ALIGNMENT).tolist())


def _pack(arrays: list[DeviceArray], gpu: Gpu | None) -> DeviceArray:
    """Copy arrays that are all in that place into one buffer of bytes there."""
    xp, starts = gpu.xp if gpu else np, _starts(arrays)
    with gpu.active() if gpu else nullcontext():
        buffer = xp.zeros(starts[-1], np.uint8)
        for array, start in zip(arrays, starts, strict=False):
            flat = xp.ascontiguousarray(array).reshape(-1)
            buffer[start : start + array.nbytes] = flat.view(np.uint8)
        if gpu:
            gpu.finish()
    return buffer


def _unpack(buffer: DeviceArray, like: list[DeviceArray]) -> list[DeviceArray]:
    return [
        buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        for array, start in zip(like, _starts(like), strict=False)
    ]


def _send(buffer: DeviceArray, home: Gpu | None, gpu: Gpu | None) -> DeviceArray:
    """One transfer."""
    if gpu:
        with gpu.active():
            # CuPy's `copy` makes its result on the current device, wherever the original is.
            sent = buffer.copy() if home else gpu.upload(buffer)
            gpu.finish()
            return sent
    with home.active() if home else nullcontext():
        return buffer.get() if home else buffer.copy()


def _fuse(arrays: list[DeviceArray]) -> tuple[DeviceArray, Gpu | None]:
    """One buffer, in the place where all the arrays are, or else on the host."""
    by_home: dict[Gpu | None, list[int]] = defaultdict(list)
    for number, array in enumerate(arrays):
        by_home[_home(array)].append(number)
    if len(by_home) == 1:
        (home,) = by_home
        return _pack(arrays, home), home
    arrays = arrays.copy()
    for home, numbers in by_home.items():
        if home:
            own = [arrays[number] for number in numbers]
            fetched = _unpack(_send(_pack(own, home), home, None), own)
            for number, array in zip(numbers, fetched, strict=True):
                arrays[number] = array
    return _pack(arrays, None), None


def broadcast(variables: Mapping[Key, V], places: Iterable[str]) -> list[dict[Key, V]]:
    """Copy variables to each place, such as `"cpu"` or `"cuda:0"`, with one transfer a place.

    Returns one dict a place. No copy shares memory with an original or with another copy.
    """
    if isinstance(places, str) or not isinstance(variables, Mapping):
        raise UsageError('broadcast takes a dict of variables and a list such as ["cpu", "cuda:0"]')
    gpus = [open_place(place) for place in places]
    arrays = [_array(variable) for variable in variables.values()]
    if any(gpus):
        for array in arrays:
            device_dtype(array.dtype)
    buffer, home = _fuse(arrays)
    # The fused buffer is itself a copy, which serves its own place once.
    keeper = gpus.index(home) if home in gpus else None
    copies = []
    for number, gpu in enumerate(gpus):
        own = _unpack(buffer if number == keeper else _send(buffer, home, gpu), arrays)
        pairs = zip(variables.items(), own, strict=True)
        copies.append({name: _with_array(variable, array) for (name, variable), array in pairs})
    return copies


def to(value: V, place: str) -> V:
    """A copy of a LoDTensor or SelectedRows in that place: `"cpu"`, `"cuda"` or `"cuda:N"`."""
    return broadcast({None: value}, [place])[0][None]


def ensure_at(values: Array, place: str) -> Array:
    """A column's values in that place, which are copied only if they are elsewhere."""
    gpu, home = open_place(place), _home(values)
    if gpu is home:
        return values
    sent = _send(_pack([values], home), home, gpu)[: values.nbytes]
    typed: Array = sent.view(device_dtype(values.dtype))
    return typed

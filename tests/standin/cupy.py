"""As much of CuPy as lodtool uses, on NumPy, with CuPy's refusals and its known oddities.

It refuses what CuPy refuses: host arrays as operands, implicit conversion to NumPy, float8, and
any function or argument that is not spelled out here. It also refuses what CuPy lets pass and a GPU
punishes: unaligned views, indexes out of range, mistyped kernel arguments, and work on an array of
another device. Like a GPU it flushes float32's subnormals, drops the payloads of NaNs and saturates
casts to integers, and a copy on another stream arrives only once that stream is waited for.
"""

import operator
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np

DEVICES = 2
# Set by the tests: what builds kernel source, the largest allocation, and what has happened.
build = None
memory = 1 << 34
counts = Counter()
_thread = threading.local()


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, device):
        self.id = device

    def __enter__(self):
        if self.id >= DEVICES:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        self._before, _thread.device = _current(), self.id

    def __exit__(self, *exception):
        _thread.device = self._before


def _current():
    return getattr(_thread, "device", 0)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.device, self.pending = _current(), []

    def synchronize(self):
        for target, source in self.pending:
            target[...] = source
        self.pending.clear()


def _supported(dtype):
    if dtype.name.startswith("float8") or dtype.kind in "OSU":
        raise ValueError(f"Unsupported dtype {dtype}")


def _flushed(array):
    if getattr(array, "dtype", None) != np.float32:
        return array
    return np.where(np.abs(array) < np.finfo(np.float32).tiny, np.copysign(0, array), array)


def _operand(value):
    if isinstance(value, ndarray):
        assert value.device.id == _current(), "the array is on another device than the current one"
        return value._array
    if isinstance(value, np.ndarray | list):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _new(array):
    array = np.asarray(array)
    if array.nbytes > memory:
        raise OutOfMemoryError(f"Out of memory allocating {array.nbytes:,} bytes")
    return ndarray(array, _current())


def _elementwise(function):
    return lambda *operands: _new(function(*(_flushed(_operand(one)) for one in operands)))


def _in_place(function):
    def apply(self, other):
        function(_operand(self), _operand(other))
        return self

    return apply


class ndarray:
    __hash__ = None

    def __init__(self, array, device):
        _supported(array.dtype)
        assert array.flags.aligned, "a kernel that reads this unaligned view would fault"
        self._array, self.device = array, Device(device)

    dtype, shape, size, ndim, nbytes, itemsize, flags = (
        property(operator.attrgetter(f"_array.{name}"))
        for name in ("dtype", "shape", "size", "ndim", "nbytes", "itemsize", "flags")
    )

    @property
    def __cuda_array_interface__(self):
        return {"shape": self.shape, "typestr": self.dtype.str, "version": 3}

    @property
    def flat(self):
        return self.reshape(-1)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_function__(self, function, types, arguments, options):
        if function.__name__ not in globals() or set(types) != {ndarray}:
            return NotImplemented
        return globals()[function.__name__](*arguments, **options)

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        return NotImplemented if method != "__call__" or options else _elementwise(ufunc)(*operands)

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        return bool(self._array)

    def __int__(self):
        return int(self._array)

    def __str__(self):
        return str(self._array)

    def _view(self, array):
        return ndarray(array, self.device.id)

    def __getitem__(self, index):
        if isinstance(index, ndarray):
            return _new(_operand(self)[_operand(index)])
        return self._view(self._array[_operand(index), ...])

    def __setitem__(self, index, value):
        _operand(self)[_operand(index)] = _operand(value)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def view(self, dtype):
        return self._view(self._array.view(dtype))

    def reshape(self, *shape):
        return self._view(self._array.reshape(*shape))

    def take(self, indices, axis=None):
        return _new(_operand(self).take(_operand(indices), axis))

    def sum(self):
        return _new(_operand(self).sum())

    def fill(self, value):
        _operand(self).fill(value)

    def astype(self, dtype):
        old, dtype = _flushed(_operand(self)), np.dtype(dtype)
        if old.dtype.kind in "iub":
            return _new(old.astype(dtype))
        if dtype.kind not in "iu":
            return _new(_flushed(np.where(np.isnan(old), np.nan, old).astype(dtype)))
        bounds, result = np.iinfo(dtype), old.astype(dtype)
        result[old >= float(bounds.max)] = bounds.max
        result[old <= float(bounds.min)] = bounds.min
        result[np.isnan(old)] = 0
        return _new(result)

    def copy(self):
        counts["copy"] += 1
        return _new(self._array.copy())

    def get(self):
        counts["download"] += 1
        return self._array.copy()

    def tolist(self):
        return self.get().tolist()

    def set(self, arr, stream):
        assert (type(arr), arr.dtype, arr.shape) == (np.ndarray, self.dtype, self.shape)
        assert stream.device == self.device.id and self.flags.c_contiguous
        stream.pending.append((self._array, arr))


for _name in "lt le gt ge eq ne add sub mul floordiv and or rshift invert".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _elementwise(getattr(operator, f"__{_name}__")))
ndarray.__ior__ = _in_place(operator.ior)


def _allocate(shape, dtype, byte):
    # The pool rounds up and aligns; here a size is refused before NumPy tries to provide it.
    if (size := int(np.prod(shape)) * np.dtype(dtype).itemsize) > memory:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    return _new(np.full(size, byte, np.uint8).view(dtype).reshape(shape))


def empty(shape, dtype):
    return _allocate(shape, dtype, 0x5B)


def zeros(shape, dtype):
    return _allocate(shape, dtype, 0)


def zeros_like(a, dtype=None, shape=None):
    return zeros(_operand(a).shape if shape is None else shape, dtype or a.dtype)


def full_like(a, fill_value):
    return _new(np.full_like(_operand(a), fill_value))


def ones_like(a):
    return full_like(a, 1)


def arange(stop):
    return _new(np.arange(stop))


def asarray(a, order, *, blocking):
    counts["upload"] += 1
    return _new(np.array(a, order=order))


def ascontiguousarray(a):
    return _new(np.ascontiguousarray(_operand(a)))


def searchsorted(a, v, side="left"):
    return _new(np.searchsorted(_operand(a), _operand(v), side))


cumsum, count_nonzero, flatnonzero, isin, maximum, clip = map(
    _elementwise, (np.cumsum, np.count_nonzero, np.flatnonzero, np.isin, np.maximum, np.clip)
)


class RawModule:
    def __init__(self, *, code):
        self._program = build(code)

    def get_function(self, name):
        def launch(grid, block, args):
            assert type(args) is tuple and grid[0] > 0 and 0 < block[0] <= 1024
            counts[name] += 1
            self._program.run(name, *grid, *block, [_operand(argument) for argument in args])

        assert name in self._program.signatures
        return launch


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: Stream(),
    alloc_pinned_memory=bytearray,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    driver=SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {})),
    compiler=SimpleNamespace(CompileException=type("CompileException", (Exception,), {})),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: DEVICES,
        memGetInfo=lambda: (1 << 34, 1 << 34),
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        getDeviceProperties=lambda device: {
            "name": b"stand-in",
            "major": 9,
            "minor": 0,
            "totalGlobalMem": 1 << 34,
        },
    ),
)

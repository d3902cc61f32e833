"""One GPU: its kernels, its memory, and copies to and from it. Only this module imports CuPy."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np

from lodtool.errors import UsageError, plural
from lodtool.limits import MAX_EMPTY_ELEMENTS
from lodtool.model.arrays import Array
from lodtool.wire.blocks import BLOCK_BYTES, MAX_RATIO

DeviceArray = Any
# The bytes that one thread takes.
CRC_PIECE = 2048
GATHER_PIECE = 16
# Threads a block. The threads of a warp take turns wherever they branch apart, so the kernels that
# follow the data's own structure get few.
_THREADS = {"checksum": 128, "gather": 256, "find_blocks": 1, "inflate": 4, "frame": 1, "parse": 64}


def kernel_source() -> str:
    constants = {
        "BLOCK_BYTES": BLOCK_BYTES,
        "MAX_RATIO": MAX_RATIO,
        "MAX_EMPTY_ELEMENTS": MAX_EMPTY_ELEMENTS,
        "CRC_PIECE": CRC_PIECE,
        "GATHER_PIECE": GATHER_PIECE,
    }
    defines = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return defines + (files("lodtool.device") / "kernels.cu").read_text()


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class OutOfDeviceMemory(UsageError):
    pass


class Gpu:
    """Call its methods, and compute with its arrays, inside `with gpu.active()`."""

    poison = False
    """Whether `empty` fills arrays with a pattern, which exposes what a kernel leaves unwritten."""

    def __init__(self, number: int) -> None:
        self.name = f"cuda:{number}"
        self.number = number
        self._lanes: list[tuple[Any, Array]] = []
        self._lock = threading.Lock()
        try:
            import cupy

            self.xp = cupy
            if number >= (count := cupy.cuda.runtime.getDeviceCount()):
                raise LookupError(f"this machine has {plural(count, 'GPU')}")
            with cupy.cuda.Device(number):
                module = cupy.RawModule(code=kernel_source())
                self._kernels = {name: module.get_function(name) for name in _THREADS}
                # CuPy's own kernels need the toolkit's headers, which ours do not.
                cupy.arange(2).sum().get()
        except Exception as error:  # The loader, the driver and the compiler each have their own.
            advice = "`lodtool doctor` says more"
            raise UsageError(f"cannot use {self.name}: {_reason(error)}; {advice}") from error

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's device, and turn CUDA's errors into lodtool's."""
        cuda = self.xp.cuda
        failures = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError
        try:
            with cuda.Device(self.number):
                yield
        except cuda.memory.OutOfMemoryError as error:
            raise OutOfDeviceMemory(f"{self.name}: {_reason(error)}") from error
        except (*failures, cuda.compiler.CompileException) as error:
            raise UsageError(f"{self.name} failed: {_reason(error)}") from error

    def free_bytes(self) -> int:
        held: int = self.xp.get_default_memory_pool().free_bytes()
        return held + int(self.xp.cuda.runtime.memGetInfo()[0])

    def empty(self, shape: int | tuple[int, ...], dtype: Any = np.uint8) -> DeviceArray:
        array = self.xp.empty(shape, dtype)
        if self.poison:
            array.view(np.uint8).fill(0xA5)
        return array

    def upload(self, array: Array) -> DeviceArray:
        return self.xp.asarray(array, order="C", blocking=True)

    def finish(self) -> None:
        """Wait for the work that this thread has queued."""
        self.xp.cuda.get_current_stream().synchronize()

    def launch(self, name: str, threads: int, *arguments: DeviceArray | int) -> None:
        """Arrays must be contiguous, and of the types that the kernel declares."""
        if threads:
            typed = (np.int64(a) if isinstance(a, int) else a for a in (threads, *arguments))
            block = _THREADS[name]
            self._kernels[name]((-(-threads // block),), (block,), tuple(typed))

    @contextmanager
    def staged(self, target: DeviceArray) -> Iterator[Array]:
        """Lend pinned memory to fill, and then copy it to the bytes `target`.

        Each copy has a stream of its own, so it overlaps other threads' reading and any kernels.
        Nothing that is queued may still use the memory of `target`: see `finish`.
        """
        with self._lock:
            stream, pinned = self._lanes.pop() if self._lanes else (None, np.empty(0, np.uint8))
        stream = stream or self.xp.cuda.Stream(non_blocking=True)
        if len(pinned) < target.size:
            size = 1 << (target.size - 1).bit_length()
            pinned = np.frombuffer(self.xp.cuda.alloc_pinned_memory(size), np.uint8, size)
        yield pinned[: target.size]
        target.set(pinned[: target.size], stream)
        stream.synchronize()
        with self._lock:
            self._lanes.append((stream, pinned))

    def offsets(self, sizes: DeviceArray) -> DeviceArray:
        offsets = self.xp.zeros(len(sizes) + 1, np.int64)
        if len(sizes):
            offsets[1:] = self.xp.cumsum(sizes)
        return offsets

    def any_within(self, mask: DeviceArray, bounds: DeviceArray) -> DeviceArray:
        """For each `i`, whether any of `mask[bounds[i]:bounds[i + 1]]` is true."""
        found = self.xp.zeros(len(bounds) - 1, bool)
        if self.xp.count_nonzero(mask):
            found[self.xp.searchsorted(bounds, self.xp.flatnonzero(mask), "right") - 1] = True
        return found

    def gather(self, data: DeviceArray, starts: DeviceArray, offsets: DeviceArray) -> DeviceArray:
        """`ranges.gather`, given the offsets of the result's ranges in place of their sizes."""
        out = self.empty(int(offsets[-1]))
        threads = -(-out.size // GATHER_PIECE)
        self.launch("gather", threads, data, data.size, starts, offsets, len(starts), out, out.size)
        return out


@dataclass
class Card:
    place: str
    name: str
    capability: str
    memory: int


@dataclass
class Survey:
    """What CuPy can see. Versions read like `13.0`."""

    driver: str | None = None
    """The newest CUDA that the driver supports."""
    runtime: str | None = None
    cards: list[Card] = field(default_factory=list)
    problem: str | None = None


def survey() -> Survey:
    found = Survey()
    try:
        import cupy

        runtime = cupy.cuda.runtime
        found.driver = _version(runtime.driverGetVersion())
        if not found.driver:
            raise LookupError("no NVIDIA driver is loaded")
        found.runtime = _version(runtime.runtimeGetVersion())
        for number in range(runtime.getDeviceCount()):
            card = runtime.getDeviceProperties(number)
            name, capability = card["name"].decode(), f"{card['major']}.{card['minor']}"
            found.cards.append(Card(f"cuda:{number}", name, capability, card["totalGlobalMem"]))
    except Exception as error:  # Whatever it is, the user needs to hear it.
        found.problem = _reason(error)
    return found


def _version(number: int) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None

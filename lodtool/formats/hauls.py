"""Brings the stored bytes of a plan's spans to a GPU, reading one haul ahead of the work on it."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from lodtool.device.chunks import can_unpack
from lodtool.device.gpu import DeviceArray, Gpu, OutOfDeviceMemory
from lodtool.errors import DataError
from lodtool.formats.inputs import Plan
from lodtool.formats.reader import Reader, Span
from lodtool.storage.parts import Part
from lodtool.storage.spans import Run
from lodtool.storage.stored import Slice, StoredRun
from lodtool.wire.chunks import Chunk, each_chunk

# Each reading thread holds one span in pinned memory.
MOST_READERS = 16


@dataclass(eq=False)
class Unit:
    """What is clean or flagged as a whole: a run of chunks, or all the spans of a large chunk."""

    reader: Reader
    spans: list[Span]
    pieces: list[Run | Part | Slice]
    """What to upload for each span. Empty if this is nothing that the device reads."""
    chunks: list[Chunk] = field(default_factory=list)
    shift: int = 0
    """Added to an offset in the file, this gives the position in the haul."""
    outcome: list[Span] | None = None
    """What takes the place of `spans` once the device has found them clean."""

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass
class Haul:
    units: list[Unit]
    stored: DeviceArray = None
    """None if nothing was uploaded."""
    loads: list[Future[None]] = field(default_factory=list)


def _start(piece: Run | Part | Slice) -> int:
    return piece.first.offset if isinstance(piece, Run) else piece.start


def _units(plan: Plan) -> Iterator[Unit]:
    unit = None
    for reader, span in plan:
        if isinstance(span, Part | Slice):
            unit = unit or Unit(reader, [], [], [span.chunk])
            unit.spans.append(span)
            unit.pieces.append(span)
            if span.stop == span.chunk.stop:
                yield unit
                unit = None
        elif isinstance(span, StoredRun) and span.run.records:
            yield Unit(reader, [span], [span.run])
        elif isinstance(span, Run) and span.records and can_unpack(span.first.layout):
            yield Unit(reader, [span], [span])
        else:
            yield Unit(reader, [span], [])


def _gather(plan: Plan, limit: int) -> Iterator[list[Unit] | DataError]:
    """Put units together. The planner's error comes in its turn, after all that it planned."""
    units: list[Unit] = []
    size, errors = 0, []
    try:
        for unit in _units(plan):
            units.append(unit)
            size += unit.size + 4096
            if size >= limit or not units[0].pieces:
                yield units
                units, size = [], 0
    except DataError as error:
        errors.append(error)
    yield units
    yield from errors


def _load(gpu: Gpu, stored: DeviceArray, unit: Unit, piece: Run | Part | Slice) -> None:
    target = stored[_start(piece) + unit.shift : piece.stop + unit.shift]
    with gpu.active(), gpu.staged(target) as pinned, piece.source.open() as handle:
        handle.read_into(_start(piece), pinned.data)
        if isinstance(piece, Run):
            unit.chunks = [chunk for chunk, _ in each_chunk(pinned.data, piece.first)]


def _begin(gpu: Gpu, pool: ThreadPoolExecutor, units: list[Unit]) -> Haul:
    haul, size = Haul(units), 0
    taken = [unit for unit in units if unit.pieces]
    for unit in taken:
        unit.shift = size - _start(unit.pieces[0])
        size = unit.pieces[-1].stop + unit.shift
    if size:
        with suppress(OutOfDeviceMemory), gpu.active():
            haul.stored = gpu.empty(size)
            gpu.finish()
            pieces = ((unit, piece) for unit in taken for piece in unit.pieces)
            haul.loads = [pool.submit(_load, gpu, haul.stored, *piece) for piece in pieces]
    return haul


def hauls(gpu: Gpu, plan: Plan, size: int, jobs: int) -> Iterator[Haul]:
    """The spans in order, about `size` stored bytes at a time, or less if memory is short."""
    with gpu.active():
        # Two hauls are in hand, and one inflates to several times its size and is then gathered.
        size = min(size, gpu.free_bytes() // 32)
    pool = ThreadPoolExecutor(min(jobs, MOST_READERS))
    ahead: list[Haul] = []

    def arrived() -> Haul:
        for load in ahead[0].loads:
            load.result()
        return ahead.pop(0)

    try:
        for units in _gather(plan, size):
            if isinstance(units, DataError):
                yield arrived()
                raise units
            ahead.append(_begin(gpu, pool, units))
            if len(ahead) > 1:
                yield arrived()
        yield arrived()
    finally:
        pool.shutdown(cancel_futures=True)

"""The comparison harness: each GPU operation beside its CPU twin, on the same seeded inputs.

Both forms of an operation return plain lists and bytes, which must be equal. The tests run this on
a stand-in for a GPU, and `lodtool doctor --compare` on the user's own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lodtool import extras
from lodtool.device import cases, chunks, tensors, transfer, values
from lodtool.device.gpu import Gpu
from lodtool.errors import DataError
from lodtool.model import casts, ranges
from lodtool.model.arrays import Array, Ints
from lodtool.model.dtypes import DType
from lodtool.model.rules import Level, first_faults
from lodtool.model.schema import Schema
from lodtool.model.selected_rows import Variable
from lodtool.wire import varmsg
from lodtool.wire.chunks import HEADER_BYTES, Chunk, checksums, parse_header, read_records
from lodtool.wire.columns import encode_columns
from lodtool.wire.records import U32, Records
from lodtool.wire.tensors import encode_count, parse_record
from lodtool.wire.values import encode_tensor, load_tensor
from lodtool.wire.variables import encode_variable
from lodtool.wire.window import Window


class Operation(NamedTuple):
    cases: Callable[[cases.Random], cases.Cases]
    on_cpu: Callable[..., list[Any]]
    on_gpu: Callable[..., list[Any]]
    """Takes the GPU, and then the same arguments."""


@dataclass
class Comparison:
    name: str
    cases: int = 0
    """The number of results compared: ranges, chunks, records, elements and so on."""
    differences: list[str] = field(default_factory=list)


def _crc_cpu(dialect: str, data: Array, starts: Ints, sizes: Ints) -> list[int]:
    pairs = zip(starts, sizes, strict=True)
    return [checksums(dialect)[0](data[start : start + size].data, 0) for start, size in pairs]


def _crc_gpu(polynomial: int, gpu: Gpu, *arrays: Array) -> list[int]:
    return list(chunks.checksums(gpu, polynomial, *map(gpu.upload, arrays)).get().tolist())


def _gather_cpu(data: Array, starts: Ints, sizes: Ints) -> list[bytes]:
    return [ranges.gather(data, starts, sizes).tobytes()]


def _gather_gpu(gpu: Gpu, data: Array, starts: Ints, sizes: Ints) -> list[bytes]:
    offsets = gpu.offsets(gpu.upload(sizes))
    return [gpu.gather(gpu.upload(data), gpu.upload(starts), offsets).get().tobytes()]


def _header(data: bytes) -> Chunk:
    return parse_header(data, 0, 0, 0, 0)


def _unpack_cpu(stored: list[bytes]) -> list[list[bytes] | None]:
    def clean(data: bytes) -> list[bytes] | None:
        window, quirks = Window(), set[str]()
        try:
            ends = read_records(_header(data), memoryview(data)[HEADER_BYTES:], window, quirks)
        except DataError:
            return None
        return None if quirks or not ends else list(map(bytes, Records(window.data, [0, *ends])))

    return list(map(clean, stored))


def _unpack_gpu(gpu: Gpu, stored: list[bytes]) -> list[list[bytes] | None]:
    offsets = ranges.to_offsets(np.array([len(data) for data in stored]))
    joined = gpu.empty(int(offsets[-1]))
    gpu.finish()
    with gpu.staged(joined) as pinned:
        pinned.data[:] = b"".join(stored)
    found = chunks.unpack(gpu, joined, list(map(_header, stored)), offsets[:-1] + HEADER_BYTES)
    data, firsts = found.data.get().tobytes(), found.first_records
    pairs = zip(found.starts.get(), found.stops.get(), strict=True)
    records = [data[start + U32.size : stop] for start, stop in pairs]
    return [
        None if bad else records[firsts[i] : firsts[i + 1]] for i, bad in enumerate(found.flagged)
    ]


def _columns_cpu(records: list[bytes], schema: Schema) -> list[bytes | None]:
    def fits(data: bytes) -> bool:
        try:
            found = parse_record(data, 0, len(data))
        except DataError:
            return False
        again = (encode_tensor(load_tensor(data, one), one.desc.dtype) for one in found)
        usual = encode_count(len(found)) + b"".join(piece for one in again for piece in one)
        return data == usual and tuple(one.type for one in found) == schema

    return [data if fits(data) else None for data in records]


def _columns_gpu(gpu: Gpu, records: list[bytes], schema: Schema) -> list[bytes | None]:
    framed = Records.join(records)
    data = gpu.upload(np.frombuffer(framed.data, np.uint8))
    bounds = gpu.upload(np.array(framed.bounds))
    unfit = tensors.misfits(gpu, data, bounds[:-1], bounds[1:], schema)
    fields = tensors.find_fields(gpu, data, bounds[:-1][~unfit], bounds[1:][~unfit], schema)
    columns = [one.to_column(one.dtype, one.elements()) for one in fields]
    for column in columns:
        column.source = ranges.as_bytes(column.values).view(column.dtype.numpy)
    again = iter(encode_columns(columns, int((~unfit).sum())))
    return [None if bad else bytes(next(again)) for bad in unfit.get()]


def _rules_cpu(absolute: bool, levels: list[Level], heights: Ints) -> list[int]:
    return list(first_faults(levels, heights, absolute).tolist())


def _rules_gpu(absolute: bool, gpu: Gpu, levels: list[Level], heights: Ints) -> list[int]:
    there = [Level(*map(gpu.upload, level)) for level in levels]
    return _rules_cpu(absolute, there, gpu.upload(heights))


def _finite_cpu(data: Array, dtype: DType) -> list[bool]:
    with np.errstate(invalid="ignore"):
        return list(np.isfinite(data.view(dtype.numpy)).tolist())


def _finite_gpu(gpu: Gpu, data: Array, dtype: DType) -> list[bool]:
    return list((~values.non_finite(gpu.upload(data), dtype)).get().tolist())


def _kept(result: Array, lost: Array) -> list[int | None]:
    """What a lost value turns into is never written, and depends on the processor."""
    bits = result.view(f"u{result.itemsize}").tolist()
    return [None if gone else value for value, gone in zip(bits, lost.tolist(), strict=True)]


def _cast_cpu(data: Array, old: DType, new: DType) -> list[int | None]:
    return _kept(*casts.cast(data.view(old.numpy), old, new))


def _cast_gpu(gpu: Gpu, data: Array, old: DType, new: DType) -> list[int | None]:
    return _kept(*values.cast_from_host(gpu, data.view(old.numpy), old, new))


def _streams(variables: dict[str, Variable]) -> list[bytes]:
    return [encode_variable(variable) for variable in variables.values()]


def _messages(variables: dict[str, Variable]) -> list[bytes]:
    usable = extras.is_installed("models")
    return [varmsg.to_message(*named) for named in variables.items() if usable]


def _from_device(
    encode: Callable[[dict[str, Variable]], list[bytes]], gpu: Gpu, variables: dict[str, Variable]
) -> list[bytes]:
    return encode({name: transfer.to(variable, gpu.name) for name, variable in variables.items()})


def _broadcast_cpu(variables: dict[str, Variable]) -> list[bytes]:
    return 4 * _streams(variables)


def _broadcast_gpu(gpu: Gpu, variables: dict[str, Variable]) -> list[bytes]:
    """From the host, from the device and from both, to the host and to the device."""
    (there,) = transfer.broadcast(variables, [gpu.name])
    mixed = variables | dict(list(there.items())[::2])
    places = ["cpu", gpu.name]
    copies = transfer.broadcast(there, places) + transfer.broadcast(mixed, places)
    return [stream for copy in copies for stream in _streams(copy)]


OPERATIONS = {
    "crc32": Operation(cases.ranges, partial(_crc_cpu, "fluid"), partial(_crc_gpu, chunks.CRC32)),
    "crc32c": Operation(
        cases.ranges, partial(_crc_cpu, "elasticdl"), partial(_crc_gpu, chunks.CRC32C)
    ),
    "gather": Operation(cases.ranges, _gather_cpu, _gather_gpu),
    "inflate": Operation(cases.stored_chunks, _unpack_cpu, _unpack_gpu),
    "columns": Operation(cases.records, _columns_cpu, _columns_gpu),
    "check-lod": Operation(cases.lods, partial(_rules_cpu, False), partial(_rules_gpu, False)),
    "check-abs-lod": Operation(cases.lods, partial(_rules_cpu, True), partial(_rules_gpu, True)),
    "finite": Operation(cases.floats, _finite_cpu, _finite_gpu),
    "cast": Operation(cases.casts, _cast_cpu, _cast_gpu),
    "broadcast": Operation(cases.variables, _broadcast_cpu, _broadcast_gpu),
    "stream": Operation(cases.variables, _streams, partial(_from_device, _streams)),
    "message": Operation(cases.variables, _messages, partial(_from_device, _messages)),
}


def run_both(gpu: Gpu, name: str, seed: int = 0, inputs: cases.Cases | None = None) -> Comparison:
    """Run both forms of an operation on its own inputs for that seed, or on the given ones."""
    operation, found = OPERATIONS[name], Comparison(name)
    gpu.poison, before = True, gpu.poison
    try:
        for number, case in enumerate(inputs or operation.cases(np.random.default_rng(seed))):
            expected = operation.on_cpu(*case)
            with gpu.active():
                actual = operation.on_gpu(gpu, *case)
            found.cases += len(expected)
            if actual != expected:
                found.differences.append(f"input {number}: {_difference(expected, actual)}")
    finally:
        gpu.poison = before
    return found


def _difference(expected: list[Any], actual: list[Any]) -> str:
    for at, (cpu, gpu) in enumerate(zip(expected, actual, strict=False)):
        if cpu != gpu:
            return f"result {at} is {cpu!r:.60} on the CPU but {gpu!r:.60} on the GPU"
    return f"the CPU gives {len(expected):,} results but the GPU {len(actual):,}"

"""Seeded inputs for `device.compare`: dense, sequence and sparse, good and damaged.

Each function yields tuples of arguments, which both forms of an operation take.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from cramjam import DecompressionError, snappy

from lodtool.device import values
from lodtool.model import lod
from lodtool.model.arrays import Array
from lodtool.model.casts import parse_cast
from lodtool.model.column import Column
from lodtool.model.dtypes import BY_NAME, DTYPES, DType
from lodtool.model.selected_rows import SelectedRows, Variable
from lodtool.model.tensor import LoDTensor
from lodtool.wire import blocks, chunks, tensors
from lodtool.wire.chunks import Layout
from lodtool.wire.records import Records
from lodtool.wire.values import encode_tensor

Random = np.random.Generator
Cases = Iterator[tuple[Any, ...]]
CASTS = [pair for pair in product(DTYPES, DTYPES) if values.can_cast(*pair)]
_USUAL_CASTS = "float32:float16 float32:bfloat16 float64:float32 int64:int32 float32:int8"


def _pick(rng: Random, options: list[Any]) -> Any:
    return options[rng.integers(len(options))]


def _noise(rng: Random, size: int) -> Array:
    return rng.integers(256, size=size, dtype=np.uint8)


def _tensor(rng: Random, dtype: DType, levels: int, row: tuple[int, ...]) -> LoDTensor:
    lengths, rows = [], int(rng.integers(1, 6))
    for _ in range(levels):
        lengths.append(rng.integers(4, size=rows) + (np.arange(rows) == 0))
        rows = int(lengths[-1].sum())
    data = _noise(rng, rows * int(np.prod(row)) * dtype.itemsize)
    data = (data & 1 if dtype.kind == "bool" else data).view(dtype.numpy)
    return LoDTensor.from_lengths(data.reshape(rows, *row), lengths)


def damage(rng: Random, data: bytes) -> bytes:
    """Change, drop, add or cut off a few bytes, most often near an end, where the headers are."""
    reach = _pick(rng, [8, 40, len(data)])
    at = int(rng.integers(min(reach, len(data)) + 1))
    at = len(data) - at if rng.random() < 0.25 else at
    before, byte, after = data[:at], data[at : at + 1], data[at + 1 :]
    flipped = bytes(value ^ 1 << int(rng.integers(8)) for value in byte)
    extreme = _pick(rng, [b"\0", b"\xff", b"\x80"]) * int(rng.integers(1, 9))
    options = [
        before + flipped + after,
        before + rng.bytes(1) + after,
        before + extreme + data[at + len(extreme) :],
        before + after,
        before + rng.bytes(int(rng.integers(1, 5))) + byte + after,
        before,
    ]
    return bytes(_pick(rng, options))


def ranges(rng: Random) -> Cases:
    """Bytes, and the starts and sizes of ranges in them."""
    for count, longest in ((0, 1), (1, 1), (400, 20), (60, 5000), (2, 1 << 20)):
        sizes = rng.integers(longest, size=count)
        data = _noise(rng, longest + 99)
        yield data, rng.integers(len(data) - sizes + 1), sizes


def _block(rng: Random, plain: bytes, damaged: bool) -> bytes:
    """A block. A damaged one that still inflates gets the checksum of what it now holds."""
    packed = rng.random() < 0.8
    body = bytes(snappy.compress_raw(plain)) if packed else plain
    if damaged:
        body = damage(rng, body)
        with suppress(DecompressionError):
            fits = packed and snappy.decompress_raw_len(body) < 1 << 20
            plain = bytes(snappy.decompress_raw(body)) if fits else body
    return blocks.BLOCK_HEADER.pack(packed, len(body), blocks.masked_crc32c(plain)) + body


def _compressible(rng: Random, size: int) -> bytes:
    words = [rng.bytes(int(rng.integers(1, 9))) * int(rng.integers(1, 20)) for _ in range(5)]
    words.append(rng.bytes(_pick(rng, [1, 70, 300])))
    return b"".join(words[at] for at in rng.integers(len(words), size=size // 16 + 1))[:size]


def _chunk(rng: Random) -> bytes:
    longest = 40_000 if rng.random() < 0.03 else 400
    sizes = rng.integers(longest, size=rng.integers(1, 4)).tolist()
    payload = bytes(Records.join(_compressible(rng, size) for size in sizes).payload)
    fault = _pick(rng, ["", "", "count", "framing", "body", "body", "body", "stream", "checksum"])
    payload = damage(rng, payload) if fault == "framing" else payload
    layout = Layout(_pick(rng, list(chunks.CODEC_IDS)), "none")
    if rng.random() < 0.85:
        step = blocks.BLOCK_BYTES if len(payload) > 2000 else _pick(rng, [150, 2000])
        starts = list(range(0, len(payload), step))
        hit = _pick(rng, starts or [0]) if fault == "body" else None
        stream = (_block(rng, payload[at : at + step], at == hit) for at in starts)
        layout, payload = chunks.FLUID_SNAPPY, blocks.STREAM_MAGIC + b"".join(stream)
    payload = damage(rng, payload) if fault == "stream" else payload
    count = _pick(rng, [len(sizes) - 1, len(sizes) + 1, 2**32 - 1]) if fault == "count" else None
    # The go dialect is known by a size above 3.
    sealed = chunks.seal(layout, len(sizes) if count is None else count, [payload.ljust(4)])
    return bytes(sealed[:-1] + bytes([sealed[-1] ^ 1]) if fault == "checksum" else sealed)


def stored_chunks(rng: Random) -> Cases:
    """Lists of chunks. The checksums of most damaged ones are right, so the damage is met."""
    for count in (1, 7, 500):
        yield ([_chunk(rng) for _ in range(count)],)


def records(rng: Random) -> Cases:
    """Records, and the schema that they had before some were damaged."""
    for fields in (0, 1, 1, 2, 5):
        rows = [(), (1,), (0,), (2, 3), (130,)]
        kinds = [
            (_pick(rng, [*DTYPES]), int(rng.integers(4)), _pick(rng, rows)) for _ in range(fields)
        ]
        made = []
        for number in range(100):
            record = [(_tensor(rng, *kind), kind[0]) for kind in kinds]
            pieces = [piece for field in record for piece in encode_tensor(*field)]
            data = tensors.encode_count(fields) + b"".join(pieces)
            made.append(damage(rng, data) if number and rng.random() < 0.7 else data)
        yield made, tuple(field.type for field in tensors.parse_record(made[0], 0, len(made[0])))


def lods(rng: Random) -> Cases:
    """Levels and heights, in either form, of which about half are invalid."""
    for depth, absolute in product((1, 2, 3), (False, True)):
        made = [_tensor(rng, BY_NAME["uint8"], depth, ()) for _ in range(100)]
        for tensor in made:
            tensor.lod = lod.to_absolute(tensor.lod) if absolute else tensor.lod
            at = rng.integers(depth)
            if rng.random() < 0.4:
                change = _pick(rng, [-1, 1, 1 << 40, -(1 << 63)])
                tensor.lod[at][rng.integers(len(tensor.lod[at]))] += change
            elif rng.random() < 0.2:
                tensor.lod[at] = tensor.lod[at][: rng.integers(3)]
        column = Column.from_tensors(made)
        yield column.levels, column.heights.copy()


def _elements(rng: Random, dtype: DType) -> Array:
    """Random bits, and the numbers at which some dtype rounds, overflows or underflows."""
    powers = 2.0 ** np.array([-150, -149, -133, -127, -126, -25, -24, -14, 0, 7, 8, 11, 15, 16])
    powers = np.concatenate([powers, 2.0 ** np.array([24, 31, 32, 53, 63, 64, 127, 128])])
    near = [powers, powers - 1, powers + 1, powers * (1 - 2**-25), powers * (1 + 2**-11)]
    edges = np.concatenate([*near, [0, 0.5, 65504, 65519, 65520, np.inf, np.nan]])
    with np.errstate(all="ignore"):
        typed = np.concatenate([edges, -edges]).astype(dtype.numpy)
    return np.concatenate([typed.view(np.uint8), _noise(rng, 4000 * dtype.itemsize)])


def floats(rng: Random) -> Cases:
    """Bytes, and their dtype."""
    return ((_elements(rng, d), d) for d in DTYPES if d.kind in ("float", "complex"))


def casts(rng: Random, pairs: Iterable[tuple[DType, DType]] = ()) -> Cases:
    """Bytes, their dtype and a new one. CuPy compiles for each pair, so the default is few."""
    few = [*map(parse_cast, _USUAL_CASTS.split()), *(_pick(rng, CASTS) for _ in range(5))]
    for old, new in pairs or few:
        yield _elements(rng, old), old, new


def variables(rng: Random) -> Cases:
    """Dicts of every kind of variable, with sizes that would misalign whatever follows them."""
    kinds = [dtype for dtype in DTYPES if not dtype.name.startswith("float8")]
    for count in (0, 1, 12):
        made: dict[str, Variable] = {}
        for number in range(count):
            tensor = _tensor(rng, _pick(rng, kinds), number % 3, _pick(rng, [(), (3,), (0,)]))
            made[f"v{number}"] = tensor
            if number % 4 == 3:
                rows = rng.integers(50, size=tensor.height - 1)
                made[f"v{number}"] = SelectedRows(rows, 50, tensor.data)
        if count > 1:
            made["scalar"] = LoDTensor(np.float32(rng.random()))
            made["strided"] = LoDTensor(rng.random((5, 4)).T[::2])
        yield (made,)

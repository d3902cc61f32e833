"""Seeded datasets, laid out as Fluid lays them out: 1,000 records a chunk whatever their size."""

from itertools import cycle, islice

import numpy as np

from lodtool import LoDTensor
from lodtool.wire.chunks import Layout, encode_chunk
from lodtool.wire.records import Records
from lodtool.wire.tensors import encode_count
from lodtool.wire.values import encode_tensor

# Records repeat after this many bytes, which is far beyond Snappy's reach.
POOL_BYTES = 16 << 20


def ids(rng, *lengths):
    return LoDTensor.from_lengths(rng.zipf(1.15, (sum(lengths[-1]), 1)) % 50_000, lengths)


def labels(rng, count):
    return LoDTensor(rng.integers(2, size=(count, 1)))


def text(rng):
    return ids(rng, rng.integers(20, 400, 32)), labels(rng, 32)


def images(rng):
    ink = rng.random((32, 196, 1)) < 0.2
    pixels = np.where(ink, rng.integers(256, size=(32, 196, 4)) / 255, 0).astype("f4")
    return LoDTensor(pixels.reshape(32, 784)), labels(rng, 32)


def speech(rng):
    lengths = rng.integers(50, 400, 2)
    frames = LoDTensor.from_lengths(rng.standard_normal((lengths.sum(), 80), "f4"), [lengths])
    return frames, ids(rng, rng.integers(5, 40, 2))


def samples(rng):
    return ids(rng, rng.integers(5, 60, 1)), labels(rng, 1)


def ctr(rng, slots=26):
    lists = [ids(rng, [length]) for length in rng.integers(1, 4, slots)]
    return LoDTensor(rng.random((1, 13), "f4")), *lists, labels(rng, 1)


def deep(rng):
    top = rng.integers(1, 4, 4)
    middle = rng.integers(1, 5, top.sum())
    return ids(rng, top, middle, rng.integers(0, 12, middle.sum())), labels(rng, 4)


def strings(rng):
    lengths = rng.integers(10, 300, 8)
    return (LoDTensor.from_lengths(rng.integers(97, 105, (lengths.sum(), 1), "u1"), [lengths]),)


def halves(rng):
    return LoDTensor(rng.standard_normal((16, 256)).astype("f2")), labels(rng, 16)


def changing(rng):
    return (
        LoDTensor(
            rng.integers(9, size=(1, *rng.integers(1, 200, 1), rng.integers(1, 9)), dtype="u1")
        ),
    )


USUAL = {"text": text, "images": images, "speech": speech, "samples": samples, "ctr": ctr}
# A maker of records, the records a chunk, and the layout.
ODD = {
    "three-levels": (deep, 1000, Layout()),
    "300-fields": (lambda rng: ctr(rng, 298), 1000, Layout()),
    "byte-strings": (strings, 1000, Layout()),
    "float16": (halves, 1000, Layout()),
    "changing-shapes": (changing, 1000, Layout()),
    "one-record": (None, 1, Layout()),
    "one-chunk": (samples, 10**9, Layout()),
    "record-a-chunk": (ctr, 1, Layout()),
    "uncompressed": (samples, 1000, Layout("fluid", "none")),
    "go": (text, 600, Layout("go", "snappy")),
    "elasticdl": (text, 600, Layout("elasticdl", "snappy")),
}


def encode(tensors):
    return b"".join([encode_count(len(tensors)), *(p for t in tensors for p in encode_tensor(t))])


def records(make, size):
    rng, pool, total = np.random.default_rng(1), [], 0
    if make is None:
        return iter([encode([LoDTensor(np.resize(rng.zipf(1.15, 1 << 20) % 50_000, size // 8))])])
    while total < min(size, POOL_BYTES):
        pool.append(encode(make(rng)))
        total += len(pool[-1])
    return islice(cycle(pool), len(pool) * size // total)


def write(path, stream, per_chunk=1000, layout=Layout()):  # noqa: B008
    with open(path, "wb") as out:
        while group := list(islice(stream, per_chunk)):
            out.write(encode_chunk(Records.join(group), layout))
    return path


def build(folder, name, mib):
    """The dataset of that name, with `mib` MiB of records. One that is there already is kept."""
    path = folder / f"{name}-{mib}-0.recordio"
    if not path.exists():
        make, per_chunk, layout = ODD.get(name) or (USUAL[name], 1000, Layout())
        write(path.with_suffix(".part"), records(make, mib << 20), per_chunk, layout).rename(path)
    return path

"""The Python entry points, in this process."""

from collections import deque
from functools import partial
from itertools import islice

import numpy as np

import lodtool
from lodtool import LoDTensor, SelectedRows, lod

from .measure import header, row


def drain(iterable):
    deque(iterable, maxlen=0)


def access(meter, data):
    header(
        "µs", "iterating, a tensor", "beyond decoding", "`dataset[i]`", "`Writer.write`, a tensor"
    )
    for name, path in data.each(mib=data.mib // 8):
        _access(meter, name, path)


def _access(meter, name, path):
    def write():
        with lodtool.Writer(path.with_name("written"), force=True) as out:
            drain(map(out.write, records))

    with lodtool.open(path) as dataset:
        fields = len(dataset.names)
        records = list(islice(dataset, 20_000))
        picks = np.random.default_rng(0).integers(len(dataset), size=2000).tolist()
        iterating = meter.call(lambda: drain(dataset)) / len(dataset) / fields
        blocks = list(dataset.blocks())
        making = meter.call(lambda: [drain(b.records()) for b in blocks]) / len(dataset) / fields
        random = meter.call(lambda: drain(map(dataset.__getitem__, picks))) / len(picks)
    writing = meter.call(write) / len(records) / fields
    path.with_name("written").unlink()
    row(name, *(seconds * 1e6 for seconds in (iterating, making, random, writing)))


def functions(meter, data):
    header("µs a call", "4 sequences or ids", "1,000,000")
    for (name, small), (_, large) in zip(_calls(4).items(), _calls(10**6).items(), strict=True):
        row(f"`{name}`", f"{meter.call(small, 2000) * 1e6:.0f}", f"{meter.call(large) * 1e6:,.0f}")


def _calls(count):
    rng = np.random.default_rng(0)
    lengths = [np.full(count // 2, 2), rng.integers(1, 9, count)]
    tensor = LoDTensor.from_lengths(np.zeros((lengths[1].sum(), 1), "i8"), lengths)
    ids = rng.permutation(count) * 7919
    table = SelectedRows(ids, 0, np.zeros((count, 8), "f4"))
    return {
        "lod.check": partial(lod.check, tensor.lod, tensor.height),
        "lod.from_lengths": partial(lod.from_lengths, lengths),
        "lod.to_absolute": partial(lod.to_absolute, tensor.lod),
        "lod.sub_lod": partial(lod.sub_lod, tensor.lod, 0, count // 4),
        "LoDTensor.split": partial(tensor.split, 2),
        "LoDTensor.merge": partial(LoDTensor.merge, tensor.split(2)),
        "LoDTensor.to_padded": tensor.to_padded,
        "SelectedRows.get": partial(table.get, rng.permutation(ids)),
    }


SUITES = (access, functions)

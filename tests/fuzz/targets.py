"""Each parser as a function of bytes, which must return or raise `LodError`, and its seeds."""

import os
import zlib
from collections import deque
from contextlib import suppress
from functools import partial

import lodtool
from lodtool import LodError
from lodtool.wire.chunks import LAYOUTS, encode_chunk
from lodtool.wire.records import Records

from .. import reference
from ..support import CORPUS
from ..test_parsers import assert_parsers_agree

SMALL = [
    CORPUS / f"valid/{name}.recordio"
    for name in ("two_level_batch", "deep", "modern_dtypes", "empty_sequences")
]
MODELS = {
    "json": ("lstm", "model.json"),
    "proto": ("proto", "model.pdmodel"),
    "info": ("proto", "model.pdiparams.info"),
}


def read(path):
    for use in (lodtool.validate, lodtool.inspect, lambda *a, **k: deque(lodtool.scan(*a, **k), 0)):
        with suppress(LodError):
            use(path, jobs=1)


def record(folder, data):
    assert_parsers_agree([data] * 12)


def payload(folder, data):
    """The checksums are made right, so that the records are reached."""
    stored = reference.snappy_stream(data[1:], block=100)
    (folder / "a").write_bytes(reference.sealed(stored, sum(data[:1]) % 8))
    with suppress(LodError):
        lodtool.validate(folder / "a", finite=True, jobs=1)
        deque(lodtool.scan(folder / "a", nested=True, jobs=1), 0)


def blocks(folder, data):
    """The chunk's checksum is made right, so that the codecs are reached."""
    count, codec, stored = sum(data[:1]) % 8, sum(data[1:2]) % 8, data[2:]
    checksum, size = zlib.crc32(stored), len(stored)
    header = (checksum, codec - 4, size, count) if codec > 3 else (count, checksum, codec, size)
    recordio(folder, reference.u32(0x01020304, *header) + stored)


def recordio(folder, data):
    (folder / "a").write_bytes(data)
    with suppress(LodError):
        lodtool.validate(folder / "a", jobs=1)
        lodtool.repair(folder / "a", os.devnull, unverified=folder / "b", force=True, jobs=1)
        lodtool.open(folder / "a", jobs=1)[-1]


def file(suffix, folder, data):
    (folder / f"a{suffix}").write_bytes(data)
    read(folder / f"a{suffix}")


def program(kind, folder, data):
    model, name = MODELS[kind]
    if not (folder / kind).exists():
        (folder / kind).mkdir()
        for path in (CORPUS / "params" / model).iterdir():
            (folder / kind / path.name).write_bytes(path.read_bytes())
    (folder / kind / name).write_bytes(data)
    with suppress(LodError):
        lodtool.validate(folder / kind / "model.pdiparams", jobs=1)
        lodtool.convert(folder / kind / "model.pdiparams", os.devnull, to="pdparams", jobs=1)


def message(folder, data):
    with suppress(LodError):
        lodtool.from_message(*data.split(b"||", 1))


def _converted(suffix, folder):
    for source in (
        *SMALL,
        CORPUS / "params/lstm/model.pdiparams",
        CORPUS / "variables/table_shard0",
    ):
        with suppress(LodError):
            lodtool.convert(source, folder / f"seed{suffix}", force=True)
            yield (folder / f"seed{suffix}").read_bytes()


def _groups():
    return [reference.read(path) for path in SMALL]


def _chunks():
    return [
        encode_chunk(Records.join(g), layout) for g in _groups()[:2] for layout in LAYOUTS.values()
    ]


def _sealed_seeds():
    for chunk in _chunks():
        is_go = int.from_bytes(chunk[12:16], "little") > 3
        yield bytes([chunk[16], chunk[8] + 4] if is_go else [chunk[4], chunk[12]]) + chunk[20:]


def _files(*patterns):
    return lambda folder: [
        p.read_bytes() for pattern in patterns for p in sorted(CORPUS.glob(pattern))
    ]


def _messages(folder):
    variables = [
        lodtool.open(CORPUS / "variables" / name)[0][0] for name in ("sequences", "table_shard0")
    ]
    return [b"||".join(lodtool.to_message("w", variable, attach=True)) for variable in variables]


SAMPLES = b'{"a":[[1,2],[3]],"b":0.5,"c":true}\n{"a":[[]],"b":"NaN","c":false}\n'
TARGETS = {
    "record": (record, lambda folder: [one for group in _groups() for one in group]),
    "payload": (payload, lambda folder: [bytes([len(g)]) + reference.framed(g) for g in _groups()]),
    "blocks": (blocks, lambda folder: _sealed_seeds()),
    "recordio": (recordio, lambda folder: [chunk * 2 for chunk in _chunks()]),
    "jsonl": (
        partial(file, ".jsonl"),
        lambda folder: [SAMPLES, b'"YWJj"\n', *_converted(".jsonl", folder)],
    ),
    "variable": (
        partial(file, ""),
        _files("variables/s*s", "variables/table*", "params/lstm/*.pdiparams"),
    ),
    "varmsg": (partial(file, ".varmsg"), _files("variables/*.varmsg")),
    "message": (message, _messages),
    **{
        name: (partial(file, f".{name}"), partial(_converted, f".{name}"))
        for name in ("npz", "safetensors")
    },
    **{
        kind: (partial(program, kind), _files("params/{}/{}".format(*MODELS[kind])))
        for kind in MODELS
    },
}

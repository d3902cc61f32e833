"""Writes the sample files: `python sample_data/make.py [FOLDER]`. All their data is generated."""

import json
import sys
from pathlib import Path

import numpy as np

import lodtool
from lodtool import LoDTensor
from lodtool.wire.tensors import encode_count
from lodtool.wire.values import encode_tensor


def words(rng, lengths):
    ids = rng.zipf(1.3, (sum(lengths[-1]), 1)) % 5000
    return LoDTensor.from_lengths(ids, lengths)


def sentences(rng, count=16):
    lengths = np.clip(rng.gamma(4, 4.5, count).astype(int), 2, 80)
    return [words(rng, [lengths]), (rng.random((count, 1)) < 0.35).astype(np.int64)]


def documents(rng, count=3):
    lengths = rng.integers(1, 4, count)
    return [
        words(rng, [lengths, rng.integers(2, 9, lengths.sum())]),
        rng.integers(5, size=(count, 1)),
    ]


def images(rng, count=8):
    """One bright row or column an image; the label says which."""
    labels = rng.integers(2, size=(count, 1))
    pixels = np.zeros((count, 1, 28, 28), np.float32)
    for image, (upright,) in zip(pixels, labels, strict=True):
        (image[0].T if upright else image[0])[rng.integers(28)] = rng.integers(128, 256, 28) / 256
    return [pixels, labels]


def write(path, records):
    with lodtool.Writer(path, force=True) as out:
        for record in records:
            out.write(record)


def write_bad_lod(path, rng):
    """Record 7 holds lengths in place of offsets, and record 12 has lost a row."""
    with lodtool.Writer(path, force=True) as out:
        for number in range(20):
            ids, labels = sentences(rng, 3)
            if number == 7:
                ids = LoDTensor(ids.data, lodtool.lod.to_lengths(ids.lod))
            if number == 12:
                ids = LoDTensor(ids.data[:-1], ids.lod)
            pieces = [encode_count(2), *encode_tensor(ids), *encode_tensor(LoDTensor(labels))]
            out.write_raw(b"".join(pieces))


def main(folder):
    rng = np.random.default_rng(0)
    write(folder / "sentences.recordio", (sentences(rng) for _ in range(125)))
    write(folder / "documents.recordio", (documents(rng) for _ in range(20)))
    write(folder / "images.recordio", (images(rng) for _ in range(10)))
    write_bad_lod(folder / "bad_lod.recordio", rng)

    data = bytearray((folder / "sentences.recordio").read_bytes())
    data[len(data) // 2] ^= 0x10
    (folder / "damaged.recordio").write_bytes(data)

    lines = lodtool.scan(
        folder / "sentences.recordio", records=slice(6), samples=True, names="words,label"
    )
    (folder / "reviews.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)

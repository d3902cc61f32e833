"""A quick, seeded run of the fuzz targets, and every input that has ever broken one."""

import random
from pathlib import Path

import pytest

from .fuzz.targets import TARGETS

FINDS = sorted(Path(__file__).with_name("fuzz").glob("finds/*-*"))
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def mutate(rng, seed):
    data = bytearray(seed)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        width = rng.choice([1, 1, 1, 4, 8])
        replacement = rng.choice(
            [rng.randbytes(width), bytes(width), b"\xff" * width, b"[", b"9" * width]
        )
        data[at : at + rng.choice([width, width, width, 0, 40, len(data)])] = replacement
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_seeds_parse_or_raise_lod_error(name, tmp_path):
    target, seeds = TARGETS[name]
    rng, seeds = random.Random(name), list(seeds(tmp_path))
    assert seeds
    for _ in range(300):
        target(tmp_path, mutate(rng, rng.choice(seeds)))


@pytest.mark.parametrize("path", FINDS, ids=lambda path: path.name[:24])
def test_past_finds(path, tmp_path):
    TARGETS[path.name.partition("-")[0]][0](tmp_path, path.read_bytes())

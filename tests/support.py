"""What many test modules need: the corpus, the command line, and generated data."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from lodtool import LoDTensor

ROOT = Path(__file__).parent.parent
CORPUS = ROOT / "tests" / "corpus"
MANIFEST = [json.loads(line) for line in (CORPUS / "manifest.jsonl").read_text().splitlines()]
COMMAND = [sys.executable, "-m", "lodtool"]


def cases(*kinds):
    return [case for case in MANIFEST if case["kind"] in kinds]


def case_id(case):
    return case["file"]


def run(*arguments, code=0, stdin=b"", **options):
    """Run the real command. The result has `out` and `err` as text."""
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=120, **options)
    done.out, done.err = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    assert "Traceback" not in done.err and "a bug in lodtool" not in done.err, done.err
    assert done.returncode == code, done.err or done.out
    return done


def random_tensor(rng, samples, levels=1, dtype="int64", row=(1,), longest=5):
    """A valid tensor of that many samples. Inner sequences may be empty."""
    lengths, count = [], samples
    for level in range(levels):
        lengths.append(rng.integers(0, longest + 1, count))
        if level < levels - 1 and not lengths[-1].any():
            lengths[-1][0] = 1
        count = int(lengths[-1].sum())
    values = rng.integers(0, 100, (count, *row))
    return LoDTensor.from_lengths(values.astype(dtype), lengths)


def sentences(count, seed=0, batch=4, longest=40):
    """Records of word ids and labels."""
    rng = np.random.default_rng(seed)
    return [
        (random_tensor(rng, batch, longest=longest), random_tensor(rng, batch, levels=0))
        for _ in range(count)
    ]


FIELD_TYPES = st.fixed_dictionaries(
    {
        "levels": st.integers(0, 3),
        "dtype": st.sampled_from(["bool", "uint8", "int16", "int64", "float16", "float32"]),
        "row": st.sampled_from([(), (1,), (3,), (2, 2), (130,)]),
    }
)


@st.composite
def datasets(draw, min_records=1, max_records=40, min_samples=1):
    """Lists of records with one schema, whose fields agree on the number of samples."""
    fields = draw(st.lists(FIELD_TYPES, min_size=1, max_size=3))
    sizes = draw(st.lists(st.integers(min_samples, 6), min_size=min_records, max_size=max_records))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    return [tuple(random_tensor(rng, size, **field) for field in fields) for size in sizes]

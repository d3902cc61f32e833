"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET [-runs=N]`, with the `fuzz` group.

An input that fails is saved in `finds/`, where `tests/test_fuzz.py` makes it a test.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with tempfile.TemporaryDirectory() as scratch:
    folder, name = Path(scratch), sys.argv[1]
    with atheris.instrument_imports(include=["lodtool"]):
        from .targets import TARGETS

        target, seeds = TARGETS[name]
        (corpus := folder / "corpus").mkdir()
        for number, seed in enumerate(seeds(folder)):
            (corpus / str(number)).write_bytes(seed)
            target(folder, seed)  # Loads, and so instruments, what lodtool imports lazily.
    finds = Path(__file__).with_name("finds") / name
    limits = [
        "-timeout=10",
        "-rss_limit_mb=1500",
        "-malloc_limit_mb=512",
        f"-artifact_prefix={finds}-",
    ]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[2:], str(corpus)], partial(target, folder))
    atheris.Fuzz()

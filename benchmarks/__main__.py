"""Prints the tables of docs/performance.md. Run it from the folder of the project."""

import argparse
import shutil
import tempfile
from pathlib import Path

from . import commands, library, places
from .measure import Meter

SUITES = {
    suite.__name__: suite for module in (commands, library, places) for suite in module.SUITES
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="+", choices=list(SUITES))
parser.add_argument("--mib", type=int, default=1024, help="uncompressed size of each dataset")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--only", nargs="+", metavar="DATASET")
parser.add_argument(
    "--folder", type=Path, default=Path(tempfile.gettempdir(), "lodtool-benchmarks")
)
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
meter = Meter(options.folder / "scratch", options.runs)
for name in options.suites:
    SUITES[name](meter, commands.Data(options.folder, options.mib, options.only))
shutil.rmtree(meter.scratch, ignore_errors=True)

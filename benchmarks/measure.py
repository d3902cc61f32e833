"""Times whole processes, and samples their memory."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LODTOOL = Path(sys.executable).with_name("lodtool")
FLOOR = Path(__file__).with_name("floor.py")


class Cost(NamedTuple):
    seconds: float
    mib: int
    code: int

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.mib} MiB"


def anonymous_kib(pid):
    """Of a process and its children, counting shared pages for each. Linux only; elsewhere 0."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        own = sum(
            int(line.split()[1]) for line in status if line.startswith(("RssAnon", "RssShmem"))
        )
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(map(anonymous_kib, children))
    return 0


class Meter:
    def __init__(self, scratch, runs):
        self.scratch = scratch
        self.runs = runs

    def _empty_scratch(self):
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()

    def process(self, *command, codes=(0,), runs=None):
        """The median of the runs, after one that warms the caches and has its memory sampled."""
        times, peak = [], 0
        for run in range(1 + (self.runs if runs is None else runs)):
            self._empty_scratch()
            start = time.perf_counter()
            streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            with subprocess.Popen(list(map(str, command)), **streams) as process:
                while not run and process.poll() is None:
                    peak = max(peak, anonymous_kib(process.pid))
                    time.sleep(0.01)
                said = process.communicate()[1]
            times.append(time.perf_counter() - start)
            assert process.returncode in codes, (command, said)
        return Cost(statistics.median(times[1:] or times), peak >> 10, process.returncode)

    def lodtool(self, *arguments, **options):
        return self.process(LODTOOL, *arguments, **options)

    def serial_share(self, *arguments):
        """The share of a command's CPU time that its first process takes, start-up included."""
        shares = []
        for _ in range(self.runs):
            self._empty_scratch()
            process = subprocess.Popen([LODTOOL, *map(str, arguments)], stdout=subprocess.DEVNULL)
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            own = int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9
            _, process.returncode, usage = os.wait4(process.pid, 0)
            assert not process.returncode, arguments
            shares.append(own / (usage.ru_utime + usage.ru_stime))
        return statistics.median(shares)

    def floor(self, path, *prefix):
        return self.process(*prefix, sys.executable, FLOOR, path).seconds

    def call(self, function, repeat=1):
        """The median seconds a call, in this process."""
        times = []
        for _ in range(self.runs):
            start = time.perf_counter()
            for _ in range(repeat):
                function()
            times.append((time.perf_counter() - start) / repeat)
        return statistics.median(times)


def row(*cells):
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(shown) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))

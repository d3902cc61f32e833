"""The pool of forked workers."""

import subprocess
import sys

import pytest

from lodtool.storage.workers import Workers

# Python handles a signal that comes just before a thread blocks only once that thread wakes.
MISSED_SIGNAL = """
import os
from lodtool.storage.workers import Workers

kill, missed = os.kill, set()
os.kill = lambda pid, number: kill(pid, number) if pid in missed else missed.add(pid)
print([result for _, result in Workers(2).map(abs, [-1, -2, -3])], len(missed))
"""


@pytest.mark.skipif(not Workers().may_fork, reason="the workers are threads")
def test_a_worker_that_misses_its_signal_still_stops():
    done = subprocess.run([sys.executable, "-c", MISSED_SIGNAL], capture_output=True, timeout=20)
    assert done.stdout == b"[1, 2, 3] 2\n"

"""The `gpu` fixture: the stand-in, or the real device that LODTOOL_TEST_DEVICE names."""

import os
import shutil
import sys
from functools import cache

import pytest

from lodtool.device.places import open_place, start_gpu
from tests.standin import cupy
from tests.standin.kernels import Program

REAL = os.environ.get("LODTOOL_TEST_DEVICE")
standin_only = pytest.mark.skipif(bool(REAL), reason="this looks inside the stand-in")


def missing(what):
    """Skip, or in CI fail: there a skip would hide that the GPU path went untested."""
    (pytest.fail if os.environ.get("LODTOOL_TEST_GPU_TOOLS") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    if REAL:
        real = open_place(REAL)
        if os.environ.get("LODTOOL_TEST_UNPOOLED"):
            # Inside a block of CuPy's pool, compute-sanitizer cannot see a step out of bounds.
            real.xp.cuda.set_allocator(None)
        yield real
        return
    if not shutil.which("g++"):
        missing("g++, to run the kernels on the host")
    programs = []

    @cache
    def build(source):
        programs.append(Program(source, tmp_path_factory.mktemp("kernels")))
        return programs[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setattr(cupy, "build", build)
        start_gpu.cache_clear()
        yield open_place("cuda:0")
        start_gpu.cache_clear()
    assert not any(program.close() for program in programs)

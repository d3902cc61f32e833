"""What needs no device at all: the compiler, CuPy's names, `doctor`, and the lack of a GPU."""

import inspect
import json
import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import lodtool
from lodtool import extras
from lodtool.device.gpu import kernel_source
from lodtool.device.places import start_gpu
from tests.standin import cupy as standin
from tests.standin.fixture import missing
from tests.support import CORPUS, run

DATA = CORPUS / "valid" / "sentences.recordio"
NO_GPU = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}


@pytest.fixture(scope="module")
def cupy():
    if not find_spec("cupy"):
        missing("CuPy, from the gpu-check group")
    import cupy

    return cupy


def test_the_kernels_compile_for_sm_90(cupy):
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(kernel_source(), "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90", "--std=c++17", "-ftz=true"])
    finally:
        assert not nvrtc.getProgramLog(program).strip("\0")
    cubin = nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)
    assert cubin.startswith(b"\x7fELF") and b".text.inflate" in cubin


def test_the_stand_in_offers_nothing_that_cupy_lacks(cupy):
    """Every function, method and parameter that lodtool can have used is really there."""
    own = {"DEVICES", "build", "memory", "counts", "OutOfMemoryError", "CUDARuntimeError"}
    own |= {"Device", "Stream", "Counter", "SimpleNamespace", "operator", "threading", "np"}

    def check(imitation, real, path):
        if imitation in (standin, standin.ndarray, standin.Stream, standin.RawModule) or (
            isinstance(imitation, SimpleNamespace)
        ):
            names = vars(imitation).keys() - (own if imitation is standin else set())
            for name in (name for name in names if not name.startswith("_")):
                assert hasattr(real, name), f"{path}.{name}"
                check(getattr(imitation, name), getattr(real, name), f"{path}.{name}")
        elif inspect.isfunction(imitation) and imitation.__name__ != "<lambda>":
            text = str(inspect.signature(real)) if inspect.isfunction(real) else real.__doc__
            for parameter in inspect.signature(imitation).parameters:
                assert parameter in text, f"{path}({parameter})"

    check(standin, cupy, "cupy")


@pytest.mark.parametrize("command", ["validate", "convert", "doctor"])
def test_with_no_gpu_a_command_exits_2_with_the_reason(tmp_path, command):
    arguments = {
        "validate": [DATA],
        "convert": [DATA, "-o", tmp_path / "out.jsonl"],
        "doctor": ["--compare"],
    }
    done = run(command, *arguments[command], "--device", "cuda", code=2, **NO_GPU)
    assert ("cannot use cuda:0: cudaError" if find_spec("cupy") else "needs CuPy") in done.err
    assert not done.out and not list(tmp_path.iterdir())


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    start_gpu.cache_clear()
    with pytest.raises(lodtool.UsageError, match=r"pip install '\.\[cuda13\]'"):
        lodtool.open(DATA, device="cuda")
    found = lodtool.doctor()
    assert found.cuda.problem == "CuPy is not installed"
    assert not any(extra.installed for extra in found.extras if extra.name.startswith("cuda"))


def test_doctor_lists_versions_and_what_is_missing():
    found = json.loads(run("doctor", "--json", **NO_GPU).out)
    assert found["lodtool"] == lodtool.__version__ and all(found["packages"].values())
    assert "numpy" in found["packages"] and found["cuda"]["problem"]
    assert [extra["name"] for extra in found["extras"]] == list(extras.MODULES)
    assert all(extra["packages"] for extra in found["extras"])
    shown = run("doctor", **NO_GPU).out
    absent = [extra["install"] for extra in found["extras"] if not extra["installed"]]
    assert absent and all(command in shown for command in absent) and "no usable GPU" in shown

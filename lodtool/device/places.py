"""Places: `cpu`, `cuda` and `cuda:N`. Naming the CPU imports nothing."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING

from lodtool import extras
from lodtool.errors import UsageError

if TYPE_CHECKING:
    from lodtool.device.gpu import Gpu


def open_place(place: str, scheduler: object = None) -> Gpu | None:
    """The GPU that `place` names, ready for work, or None for the CPU. It never falls back."""
    if place == "cpu":
        return None
    if scheduler is not None:
        raise UsageError("choose one of --device and --scheduler")
    found = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(place))
    if not found:
        raise UsageError(f"{place!r} is not a device: choose cpu, cuda or cuda:N")
    return start_gpu(int(found[1] or 0))


@cache
def start_gpu(number: int) -> Gpu:
    if not extras.is_installed("cuda13"):
        new, old = extras.install_command("cuda13"), extras.install_command("cuda12")
        advice = f"in lodtool's folder, run {new}, or for a CUDA 12 driver {old}"
        raise UsageError(f"the cuda device needs CuPy, which is not installed: {advice}")
    from lodtool.device.gpu import Gpu

    return Gpu(number)

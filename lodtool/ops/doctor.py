"""What is installed, which GPUs there are, and whether one computes what the CPU does."""

import platform
import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from lodtool import __version__, extras
from lodtool.device.compare import OPERATIONS, Comparison, run_both
from lodtool.device.gpu import Survey, survey
from lodtool.device.places import open_place
from lodtool.errors import UsageError
from lodtool.storage.workers import usable_cores


@dataclass
class Extra:
    name: str
    installed: bool
    packages: dict[str, str | None]
    """The version of each, or None."""
    install: str


@dataclass
class Diagnosis:
    lodtool: str
    python: str
    platform: str
    cores: int
    packages: dict[str, str | None]
    extras: list[Extra]
    cuda: Survey
    comparisons: list[Comparison]

    @property
    def agrees(self) -> bool:
        return not any(one.differences for one in self.comparisons)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _requirements() -> dict[str, dict[str, str | None]]:
    """The installed version of each package, by the extra that needs it; "" is the core."""
    found: dict[str, dict[str, str | None]] = defaultdict(dict)
    for own in metadata.distributions(name="lodtool"):
        for line in own.requires or ():
            name, extra = re.split(r"[^\w.-]", line)[0], re.search(r"extra == .([\w-]+)", line)
            versions = (one.version for one in metadata.distributions(name=name))
            found[extra[1] if extra else ""][name] = next(versions, None)
    return found


def _survey() -> Survey:
    if not extras.is_installed("cuda13"):
        return Survey(problem="CuPy is not installed")
    found = survey()
    if found.cards and not found.problem:
        try:
            open_place(found.cards[0].place)
        except UsageError as error:
            found.problem = str(error.__cause__)
    return found


def doctor(*, compare: bool = False, device: str = "cuda", seed: int = 0) -> Diagnosis:
    """Report versions, extras and devices.

    `compare` also runs every GPU operation on `device` beside its CPU twin, on inputs from `seed`.
    """
    comparisons = []
    if compare:
        if not (gpu := open_place(device)):
            raise UsageError("--compare needs a GPU to hold against the CPU: choose cuda or cuda:N")
        comparisons = [run_both(gpu, name, seed) for name in OPERATIONS]
    needs = _requirements()
    # The two CUDA extras offer the same module, so only their packages tell them apart.
    listed = [
        Extra(
            name,
            extras.is_installed(name) and all(needs[name].values()),
            needs[name],
            extras.install_command(name),
        )
        for name in extras.MODULES
    ]
    machine = platform.python_version(), platform.platform(), usable_cores()
    return Diagnosis(__version__, *machine, needs[""], listed, _survey(), comparisons)

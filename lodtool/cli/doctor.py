from __future__ import annotations

from typing import TYPE_CHECKING

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import plural

if TYPE_CHECKING:
    from lodtool.ops.doctor import Diagnosis


@click.command("doctor")
@options.flag("--compare", help="Run every GPU operation beside its CPU twin.")
@click.option("--device", default="cuda", metavar="cuda[:N]", help="The GPU for --compare.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="S", help="For --compare.")
@options.as_json
@terminal.debug_option
def command(as_json: bool, compare: bool, device: str, seed: int) -> int:
    """Show versions, extras and devices.

    With --compare, exits with 1 if the GPU and the CPU disagree, and with 2 if there is no GPU.

    \b
    Example:
      lodtool doctor --compare
    """
    found = lodtool.doctor(compare=compare, device=device, seed=seed)
    if as_json:
        terminal.say_json(found.to_json())
    else:
        _show(found)
    return not found.agrees


def _show(found: Diagnosis) -> None:
    terminal.say(f"lodtool {found.lodtool}, Python {found.python}, {found.platform}")
    terminal.say(f"{plural(found.cores, 'usable core')}")
    terminal.say(_versions(found.packages))
    terminal.say()
    for extra in found.extras:
        if extra.installed:
            terminal.say(f"{extra.name:7} {_versions(extra.packages)}", "installed", "green")
        else:
            terminal.say(f"{extra.name:7} {extra.install}", "missing  ", "yellow")
    if not all(extra.installed for extra in found.extras):
        terminal.say("Run those in lodtool's folder. One of cuda12 and cuda13 is enough.")
    terminal.say()
    cuda = found.cuda
    if cuda.driver:
        terminal.say(f"the driver supports CUDA {cuda.driver}; CuPy's runtime is {cuda.runtime}")
    for card in cuda.cards:
        memory = terminal.size(card.memory)
        terminal.say(f"{card.place}: {card.name}, {memory}, compute capability {card.capability}")
    if cuda.problem:
        terminal.say(f"no usable GPU: {cuda.problem}")
    for one in found.comparisons:
        label, color = ("DIFFERS", "red") if one.differences else ("same   ", "green")
        terminal.say(f"{one.name}: {plural(one.cases, 'case')}", label, color)
        for difference in one.differences[:5]:
            terminal.say(f"        {difference}")


def _versions(packages: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {version or 'is missing'}" for name, version in packages.items())

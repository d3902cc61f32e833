"""Everything that the command line prints goes through here, so that data stays text."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table

REPAIRABLE = {"magic", "truncated", "checksum", "compression", "framing"}
REPAIR_ADVICE = "`lodtool repair` saves every record that a checksum vouches for"

debugging = False


def _set_debugging(context: click.Context, option: click.Parameter, value: bool) -> None:
    global debugging
    debugging |= value


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_set_debugging, help="Show tracebacks."
)


def printable(text: object, keep: str = "") -> str:
    """Spell out the characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def say(text: object = "", label: str = "", color: str | None = None, err: bool = False) -> None:
    """Print a line, after a label that is coloured on a terminal."""
    if label and not os.environ.get("NO_COLOR"):
        label = click.style(label, fg=color, bold=True)
    click.echo(f"{label} {printable(text)}" if label else printable(text), err=err)


def error(text: object) -> None:
    say(text, "error:", "red", err=True)


def note(text: object) -> None:
    say(text, err=True)


def say_json(value: Any, err: bool = False) -> None:
    import json

    click.echo(json.dumps(value, allow_nan=False), err=err)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):  # noqa: B007
        if count < 999.5:
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def shape(dims: list[int | None]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in dims) + "]"


def console(stderr: bool = False) -> Console:
    from rich.console import Console

    # Piped output is not folded, so that a line stays a line.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)
    made.on_broken_pipe = _broken_pipe  # type: ignore[method-assign]
    return made


def _broken_pipe() -> None:
    raise BrokenPipeError


def table(headers: list[str], rows: list[list[Any]]) -> Table:
    """A header that starts with `>` is right-aligned. Integers get separators."""
    from rich import box
    from rich.table import Table

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        justify: Any = "right" if header.startswith(">") else "left"
        made.add_column(header.lstrip(">"), justify=justify, overflow="fold")
    for row in rows:
        made.add_row(*(f"{cell:,}" if type(cell) is int else printable(cell) for cell in row))
    return made


class ProgressBar:
    """Appears on a terminal once the work has taken long enough to need it."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._due = time.monotonic() + 0.4
        self._bar: Progress | None = None

    def __call__(self, done: int, total: int | None) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        if self._bar is None:
            from rich import progress

            # Drawing from this thread leaves the process single-threaded, and so safe to fork.
            self._bar = progress.Progress(
                progress.TextColumn(self._label),
                progress.BarColumn(bar_width=None),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=console(stderr=True),
                auto_refresh=False,
                transient=True,
                expand=True,
                redirect_stdout=False,
            )
            self._bar.add_task("", total=total, completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)

    def stop(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

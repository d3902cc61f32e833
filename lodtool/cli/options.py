"""The options that commands share."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from lodtool.cli import terminal

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
_PATH = click.Path(allow_dash=True, readable=False)
POSITIVE = click.IntRange(min=1)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def flag(*names: str, help: str) -> Callable[[Function], Function]:
    return click.option(*names, is_flag=True, help=help)


def _parse_slice(context: click.Context, option: click.Parameter, text: str | None) -> slice | None:
    if text is None:
        return None
    try:
        if ":" not in text:
            return slice(int(text), int(text) + 1 or None)
        start, stop = (int(part) if part.strip() else None for part in text.split(":"))
    except ValueError:
        raise click.BadParameter("expected a range such as 10:20, :5 or -3:") from None
    return slice(start, stop)


def path(name: str, **options: Any) -> Callable[[Function], Function]:
    return click.argument(name, type=_PATH, **options)


def output(metavar: str = "FILE", default: str | None = None) -> Callable[[Function], Function]:
    help = (
        "The folder to write to." if metavar == "DIR" else "Where to write; - is standard output."
    )
    given: dict[str, Any] = {"default": default} if default else {"required": True}
    return together(
        click.option("-o", "--output", type=_PATH, metavar=metavar, help=help, **given),
        flag("--force", help="Replace what is there."),
    )


paths = path("paths", nargs=-1, required=True, metavar="PATH...")
as_json = flag("--json", "as_json", help="Print JSON, one object a line.")
records = click.option(
    "--records", metavar="A:B", callback=_parse_slice, help="Only these records, as a Python slice."
)
fields = click.option("--fields", metavar="A,B", help="Only these fields, in this order.")
layout = together(
    click.option(
        "--dialect",
        type=click.Choice(["fluid", "go", "elasticdl"]),
        help="Default: the first input's, else fluid.",
    ),
    click.option(
        "--compression",
        type=click.Choice(["none", "snappy", "gzip"]),
        help="Default: the first input's, else snappy.",
    ),
)
device = click.option(
    "--device",
    default="cpu",
    metavar="cpu|cuda[:N]",
    help="Where to do the bulk of the work. Default: cpu.",
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
common = together(
    click.option("--names", metavar="A,B", help="Names for the fields, in place of f0, f1, ..."),
    click.option("-j", "--jobs", type=POSITIVE, metavar="N", help="Workers. Default: every core."),
    click.option("--temp-dir", type=_PATH, metavar="DIR", help="Where temporary data goes."),
    terminal.debug_option,
)


def call(function: Callable[..., Result], options: dict[str, Any]) -> Result:
    """Run a command's function, with its remarks and its progress on standard error."""
    bar = terminal.ProgressBar(click.get_current_context().info_name or "")
    shares_terminal = options.get("output") == "-" and sys.stdout.isatty()
    progress = bar if sys.stderr.isatty() and not shares_terminal else None
    try:
        return function(**options, progress=progress, notify=terminal.note)
    finally:
        bar.stop()

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import plural

if TYPE_CHECKING:
    from lodtool.ops.diff import Comparison

_TOLERANCE: dict[str, Any] = {"type": click.FloatRange(min=0), "default": 0.0, "metavar": "X"}


@click.command("diff")
@options.path("a")
@options.path("b")
@click.option(
    "--by",
    type=click.Choice(["records", "samples"]),
    default="records",
    help="Default: records. Comparing samples ignores the batching.",
)
@click.option("--atol", **_TOLERANCE, help="Values match if |a - b| <= atol + rtol * |b|.")
@click.option("--rtol", **_TOLERANCE, help="See --atol. Both default to 0.")
@options.flag("--ignore-dtype", help="Compare only the values, as after a cast.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    default=10,
    metavar="N",
    help="How many differences to list. Default: 10.",
)
@options.fields
@options.as_json
@options.common
def command(as_json: bool, **given: Any) -> int:
    """Compare two datasets or models, whatever their formats.

    Exits with 1 if they differ. NaN equals NaN.

    \b
    Examples:
      lodtool diff train.recordio train64.recordio --by samples
      lodtool diff model.pdiparams half.safetensors --ignore-dtype --atol 1e-3
    """
    result = options.call(lodtool.diff, given)
    if as_json:
        terminal.say_json(result.to_json())
    else:
        _show(result)
    return not result.equal


def _show(result: Comparison) -> None:
    unit = result.by.removesuffix("s")
    variables = result.model and result.by == "records" and result.counts == (1, 1)
    for difference in result.differences:
        terminal.say(difference.describe(None if variables else unit))
    if result.fields:
        if result.differences:
            terminal.say()
        rows = [
            [name, f.differing, f.values, _error(f.max_abs_error), _error(f.max_rel_error)]
            for name, f in result.fields.items()
        ]
        headers = ["field", f">{result.by}", ">values", ">max abs error", ">max rel error"]
        if variables:
            headers, rows = ["variable", *headers[2:]], [row[:1] + row[2:] for row in rows]
        terminal.console().print(terminal.table(headers, rows))
        terminal.say()
    a, b = result.counts
    if result.equal:
        within = ", within the tolerance" if result.fields else ""
        terminal.say(
            ("every variable" if variables else plural(a, unit)) + within, "same:", "green"
        )
        return
    if variables:
        differing = sum(bool(totals.differing) for totals in result.fields.values())
        terminal.say(plural(differing, "variable"), "different:", "red")
        return
    found = [f"{result.differing:,} of {plural(min(a, b), unit)}"] if result.differing else []
    if a != b:
        found.append(f"A has {plural(a, unit)} and B has {b:,}")
        if not result.differing and min(a, b):
            found.append("they match as far as both go")
        elif unit == "record":
            found.append("--by samples ignores the batching")
    terminal.say("; ".join(found), "different:", "red")


def _error(error: float) -> str:
    return f"{error:.4g}" if error else "-"

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import plural

if TYPE_CHECKING:
    from lodtool.ops.repair import Damage

_MOST_PLACES = 20
_EXIT_CODES = {"all": 0, "some": 3, "nothing": 1}


@click.command("repair")
@options.path("path")
@options.output()
@options.flag("--drop-invalid", help="Also leave out the records that `validate` rejects.")
@click.option(
    "--unverified",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Put records that parse, but that no checksum vouches for, here.",
)
@options.layout
@options.as_json
@options.common
def command(as_json: bool, **given: Any) -> int:
    """Save every record that a checksum vouches for.

    Reports what was lost. Exits with 0 if all was saved, 3 if some, and 1 if nothing.

    \b
    Example:
      lodtool repair damaged.recordio -o saved.recordio
    """
    report = options.call(lodtool.repair, given)
    piped = "-" in (given["output"], given["unverified"])
    say = partial(terminal.say, err=piped)
    if as_json:
        terminal.say_json(report.to_json(), err=piped)
        return _EXIT_CODES[report.saved]
    for damage in report.damage[:_MOST_PLACES]:
        say(_describe(damage))
    if len(report.damage) > _MOST_PLACES:
        say(f"{len(report.damage) - _MOST_PLACES:,} more places; --json lists them all")
    if report.unverified:
        where = given["unverified"]
        fate = f"they are in {where}" if where else "--unverified FILE keeps them"
        say(f"{plural(report.unverified, 'lost record')} can be parsed but not verified; {fate}")
    lost = "an unknown number" if report.lost_records is None else f"{report.lost_records:,}"
    dropped = f", dropped {report.dropped_invalid:,} invalid" if report.dropped_invalid else ""
    if report.saved == "nothing":
        say(f"{report.path}: no record could be saved{dropped}", "failed:", "red")
    else:
        label, color = ("whole:", "green") if report.saved == "all" else ("partial:", "yellow")
        say(f"saved {plural(report.records, 'record')}, lost {lost}{dropped}", label, color)
    return _EXIT_CODES[report.saved]


def _describe(damage: Damage) -> str:
    ranges = ", ".join(f"{start}:{stop}" for start, stop in damage.byte_ranges[:3])
    where = f"bytes {ranges}" + ", ..." * (len(damage.byte_ranges) > 3)
    if damage.chunk is not None:
        where = f"chunk {damage.chunk}, {where}"
    if damage.lost_records is None:
        loss = "lost an unknown number of records"
    elif not damage.lost_records:
        loss = "nothing lost"
    else:
        loss = f"lost {plural(damage.lost_records, 'record')}"
        if damage.record_range:
            start, stop = damage.record_range
            loss += f" ({'' if stop - start == damage.lost_records else 'among '}{start}:{stop})"
    return f"{where}: {damage.reason}; {loss}"

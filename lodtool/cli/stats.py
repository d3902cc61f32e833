from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import plural

if TYPE_CHECKING:
    from lodtool.ops.stats import FieldStats, Stats

# Of lengths, and of classes. More would push the tables off the screen.
_MOST_HISTOGRAMS = 6
_MOST_BARS = 12
_BAR_CELLS = 40


@click.command("stats")
@options.paths
@click.option(
    "--label",
    metavar="NAME",
    help="Count this field's classes. Default: each field of one integer a sample.",
)
@click.option("--plot", metavar="FILE", help="Also draw the histograms, as .png or .svg.")
@options.flag("--force", help="Replace the plot that is there.")
@options.fields
@options.records
@options.as_json
@options.scheduler
@options.common
def command(as_json: bool, **given: Any) -> None:
    """Summarise the values, sequence lengths, padding and classes.

    \b
    Example:
      lodtool stats train.recordio --names words,label --plot train.png
    """
    stats = options.call(lodtool.stats, given)
    if as_json:
        terminal.say_json(stats.to_json())
        return
    terminal.say(stats.headline())
    if stats.fields:
        _show_fields(stats)
        _show_levels(stats.fields)
    labels = [field for field in stats.fields if field.classes]
    for field in labels[:_MOST_HISTOGRAMS]:
        terminal.say()
        terminal.say(field.classes_title(_MOST_BARS))
        _draw(field.commonest(_MOST_BARS), field.values.count)
    if (more := len(labels) - _MOST_HISTOGRAMS) > 0:
        terminal.say()
        terminal.say(f"--label NAME draws the classes of {plural(more, 'more field')}")


def _print(headers: list[str], rows: list[list[Any]]) -> None:
    table = terminal.table(headers, rows)
    table.padding = (0, 0)
    # Names fold, so that figures never do.
    for column in table.columns[1:]:
        column.no_wrap = True
    terminal.say()
    terminal.console().print(table)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    whole = abs(value) < 10**9 if isinstance(value, int) else 999 < abs(value) < 10**6
    return f"{value:.0f}" if whole else f"{value:.3g}"


def _percent(part: float, whole: float = 1) -> str:
    if not part:
        return "0%"
    return "<0.1%" if part < whole / 1000 else f"{100 * part / whole:.3g}%"


def _show_fields(stats: Stats) -> None:
    title = "variable" if stats.model else "field"
    kinds, figures = [], []
    for field in stats.fields:
        values = field.values
        shape = terminal.shape(field.shape).replace(" ", "")
        kinds.append([field.name, field.dtype, shape, _percent(field.bytes, stats.bytes)])
        numbers = map(_number, (values.min, values.max, values.mean, values.std))
        figures.append([*numbers, _percent(values.zeros, values.count)])
    headers = [title, "dtype", "shape", ">bytes", ">min", ">max", ">mean", ">std", ">zeros"]
    rows = [kind + figure for kind, figure in zip(kinds, figures, strict=True)]
    needed = sum(max(map(len, cells)) + 1 for cells in zip(headers, *rows, strict=True))
    if needed <= terminal.console().width + 1:
        _print(headers, rows)
    else:
        _print(headers[:4], kinds)
        _print([title, *headers[4:]], [row[:1] + row[4:] for row in rows])
    odd = [field for field in stats.fields if field.values.nan or field.values.inf]
    if odd:
        _print([title, ">NaN", ">Inf"], [[f.name, f.values.nan, f.values.inf] for f in odd])
    elif any(field.type.dtype.kind in ("float", "complex") for field in stats.fields):
        terminal.say()
        terminal.say("no NaN or Inf")


def _show_levels(fields: list[FieldStats]) -> None:
    levels = [(f.name, number, level) for f in fields for number, level in enumerate(f.levels)]
    if not levels:
        return
    rows = [
        [
            *(name, number, level.sequences, level.counts[0]),
            *(round(level.percentile(rank)) for rank in (0, 50, 90, 99, 100)),
            _percent(level.padding_waste),
        ]
        for name, number, level in levels
    ]
    headers = "lengths >level >sequences >empty >min >p50 >p90 >p99 >max >padding"
    _print(headers.split(), rows)
    if len(levels) > _MOST_HISTOGRAMS:
        terminal.say()
        terminal.say("--fields NAME draws a field's histograms")
        return
    for name, number, level in levels:
        terminal.say()
        terminal.say(f"{name}, level {number}: {plural(level.sequences, 'sequence')} by length")
        bins = level.histogram(_MOST_BARS)
        bars = [(f"{low}-{high}" if low < high else str(low), count) for low, high, count in bins]
        _draw(bars, level.sequences)


def _draw(bars: list[tuple[str, int]], total: int) -> None:
    blocks = " ▏▎▍▌▋▊▉█" if sys.stdout.encoding.lower().startswith("utf") else " ||||####"
    most, width = max(count for _, count in bars), max(len(label) for label, _ in bars)
    for label, count in bars:
        full, part = divmod(-(-count * _BAR_CELLS * 8 // most), 8)
        bar = (blocks[8] * full + blocks[part]).ljust(_BAR_CELLS + 1)
        figures = f"{count:>{len(f'{most:,}')},} {_percent(count, total):>6}"
        terminal.say(f"  {label:>{width}} {bar}{figures}")

"""Draws `stats` as a picture. Needs the `plot` extra."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

if TYPE_CHECKING:
    from lodtool.model.summaries import Lengths
    from lodtool.ops.stats import FieldStats, Stats

_MOST_PANELS = 36
_MOST_BARS = 20
_BAR, _MARK = "#3b75af", "#c2410c"
_STYLE: dict[Any, Any] = {
    # Names come from files, and must not be read as TeX.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.hashsalt": "lodtool",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _short(text: str, most: int = 28) -> str:
    text = text.encode("unicode_escape").decode() if not text.isprintable() else text
    return text if len(text) <= most else "…" + text[1 - most :]


def _counting(axes: Axes, what: str) -> None:
    axes.set_ylabel(what)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _lengths(name: str, number: int, level: Lengths, axes: Axes) -> None:
    bins = level.histogram(50)
    usual = max(high - low + 1 for low, high, _ in bins[:-1] or bins)
    widths = [min(high - low + 1, usual) for low, high, _ in bins]
    lefts, counts = [low - 0.5 for low, _, _ in bins], [count for _, _, count in bins]
    axes.bar(lefts, counts, widths, align="edge", color=_BAR, edgecolor="white", linewidth=0.4)
    for rank, dashes in ((50, "-"), (90, "--"), (99, ":")):
        at = level.percentile(rank)
        axes.axvline(at, color=_MARK, linestyle=dashes, linewidth=1, label=f"p{rank} = {at:,.0f}")
    axes.legend(loc="upper right", edgecolor="none", framealpha=0.9)
    axes.set_title(f"{_short(name, 14)}, level {number}: padding wastes {level.padding_waste:.0%}")
    low, high, _ = bins[-1]
    axes.set_xlabel("length" + f" (last bar: {low:,} to {high:,})" * (high - low >= usual))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _counting(axes, "sequences")


def _classes(field: FieldStats, axes: Axes) -> None:
    labels, counts = zip(*field.commonest(_MOST_BARS), strict=True)
    axes.bar(labels, counts, 0.7, color=_BAR)
    axes.tick_params("x", rotation=90 * (sum(map(len, labels)) > 24))
    axes.set_title(_short(field.classes_title(_MOST_BARS), 44))
    axes.set_xlabel("class")
    _counting(axes, "count")


def _ranking(axes: Axes, title: str, fields: list[FieldStats], figures: list[float]) -> None:
    ranked = sorted(zip(figures, fields, strict=True), key=lambda pair: -pair[0])[:_MOST_BARS]
    places = range(len(ranked))
    axes.barh(places, [figure for figure, _ in ranked], 0.7, color=_BAR)
    axes.set_yticks(places, [_short(field.name) for _, field in ranked])
    axes.invert_yaxis()
    axes.set_title(title + f", top {_MOST_BARS}" * (len(fields) > _MOST_BARS))


def _shares(stats: Stats, axes: Axes) -> None:
    total = stats.bytes or 1
    _ranking(axes, "share of the bytes", stats.fields, [f.bytes / total for f in stats.fields])
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _spreads(stats: Stats, axes: Axes) -> None:
    _ranking(axes, "std", stats.fields, [field.values.std or 0 for field in stats.fields])


def draw(stats: Stats, format: str) -> bytes:
    """The bytes of a `png` or `svg` file."""
    panels: list[Callable[[Axes], None]] = []
    for field in stats.fields:
        panels += (partial(_lengths, field.name, *level) for level in enumerate(field.levels))
        panels += [partial(_classes, field)] if field.classes else []
    title = stats.headline()
    if len(panels) >= _MOST_PANELS:
        title += f" (the first {_MOST_PANELS - 1} of {len(panels):,} histograms)"
    panels = [*panels[: _MOST_PANELS - 1], partial(_shares, stats)]
    panels += [partial(_spreads, stats)] if stats.model else []
    rows = -(-len(panels) // (3 if len(panels) < 10 else 4))
    columns = -(-len(panels) // rows)
    width, height = (5, 4.2) if stats.model else (3.7, 3.2 if len(stats.fields) < 12 else 3.8)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((max(columns * width, 6), rows * height), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        for number, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, columns, number))
        picture = io.BytesIO()
        # Without a date, the same data gives the same bytes.
        figure.savefig(picture, format=format, dpi=130, metadata={"Date": None})
    return picture.getvalue()

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.cli.validate import show_findings
from lodtool.errors import plural

if TYPE_CHECKING:
    from lodtool.ops.inspect import FieldSummary, Summary

# With more inputs than this, those with the same fields share one description.
_MOST_INPUTS = 4
# A large model has thousands of fields, and Rich takes longer over them than the reading does.
_MOST_TABLE_ROWS = 60


@click.command("inspect")
@options.paths
@options.flag("--chunks", help="List the chunks.")
@click.option("--record", type=int, metavar="N", help="Draw this record's LoD and values.")
@options.as_json
@options.common
def command(as_json: bool, **given: Any) -> int:
    """Summarise inputs and their fields, at once on any size.

    \b
    Example:
      lodtool inspect train.recordio --record 0 --names words,label
    """
    summaries = options.call(lodtool.inspect, given)
    if as_json:
        for summary in summaries:
            terminal.say_json(summary.to_json())
    elif len(summaries) > _MOST_INPUTS and not given["chunks"] and given["record"] is None:
        _show_all([_combine(alike) for alike in _group(summaries)])
    else:
        _show_all(summaries)
    return any(summary.findings for summary in summaries)


def _group(summaries: list[Summary]) -> list[list[Summary]]:
    groups: dict[object, list[Summary]] = {}
    for summary in summaries:
        fields = tuple((f.name, f.dtype, len(f.shape), f.lod_levels) for f in summary.fields)
        key = summary.format, summary.dialect, str(summary.compression), summary.payload, fields
        groups.setdefault(key, []).append(summary)
    return list(groups.values())


def _combine(alike: list[Summary]) -> Summary:
    total, *others = alike
    for other in others:
        total.bytes += other.bytes
        total.records += other.records
        total.sampled += other.sampled
        total.chunks = total.chunks and total.chunks + (other.chunks or 0)
        total.findings += other.findings[: 10 - len(total.findings)]
        for field, same in zip(total.fields, other.fields, strict=True):
            field.agree_with(same)
    if others:
        total.path += f" and {len(others):,} more like it"
    return total


def _show_all(summaries: list[Summary]) -> None:
    for number, summary in enumerate(summaries):
        if number:
            terminal.say()
        _show(summary)


def _show(summary: Summary) -> None:
    console = terminal.console()
    console.print(terminal.printable(summary.path), style="bold", soft_wrap=True)
    facts = [summary.format, summary.dialect and f"{summary.dialect} dialect"]
    facts += ["uncompressed" if codec == "none" else codec for codec in summary.compression or ()]
    facts += terminal.size(summary.bytes), plural(summary.records, "record")
    chunks = "" if summary.chunks is None else f" in {plural(summary.chunks, 'chunk')}"
    terminal.say(", ".join(filter(None, facts)) + chunks)
    if summary.fields:
        terminal.say()
        _show_fields(summary.fields)
        terminal.say()
    elif summary.previews:
        terminal.say(f"The records are not tensors. They look like: {summary.payload}")
        for preview in summary.previews:
            terminal.say(f"  {preview}")
    if summary.fields and summary.records > 1:
        extent = "all" if summary.sampled >= summary.records else f"{summary.sampled:,} of"
        legend = "; ? varies" if any(None in field.shape for field in summary.fields) else ""
        console.print(f"From {extent} {plural(summary.records, 'record')}{legend}.", style="dim")
    for note in summary.notes:
        terminal.say(note, "note:", "yellow")
    if summary.chunk_list:
        _show_chunks(summary)
    if summary.record is not None:
        from lodtool.cli.tree import draw

        for name, tensor in summary.record.items():
            console.print()
            console.print(draw(name, tensor))
    if summary.findings:
        terminal.say(
            "`lodtool validate` finds every fault; these were in plain sight", "damaged:", "red"
        )
        show_findings(summary.findings)


def _remark(field: FieldSummary) -> str:
    if field.rows is not None:
        return f"SelectedRows: {plural(field.rows, 'id')}, height {field.height:,}"
    return field.kind or ""


def _show_fields(fields: list[FieldSummary]) -> None:
    columns: dict[str, list[Any]] = {
        "field": [field.name for field in fields],
        "dtype": [field.dtype for field in fields],
        "shape": [terminal.shape(field.shape) for field in fields],
        ">LoD levels": [field.lod_levels for field in fields],
    }
    optional = {
        "kind": [_remark(field) for field in fields],
        "state_dict key": [field.structured_name or "" for field in fields],
    }
    columns |= {header: cells for header, cells in optional.items() if any(cells)}
    if len(fields) <= _MOST_TABLE_ROWS:
        rows = list(map(list, zip(*columns.values(), strict=True)))
        terminal.console().print(terminal.table(list(columns), rows))
        return
    padded = []
    for header, cells in columns.items():
        texts = [header.lstrip(">"), *map(terminal.printable, cells)]
        pad, width = str.rjust if header.startswith(">") else str.ljust, max(map(len, texts))
        padded.append([pad(text, width) for text in texts])
    click.echo("\n".join("   ".join(line).rstrip() for line in zip(*padded, strict=True)))


def _show_chunks(summary: Summary) -> None:
    # Plain lines: there may be millions.
    line = "{:>7}  {:>15}  {:>13}  {:>12}  {:>8}  {:<6}  {}".format
    terminal.say()
    terminal.say(line("chunk", "offset", "bytes", "first record", "records", "codec", "checksum"))
    for c in summary.chunk_list or ():
        numbers = (
            f"{n:,}" for n in (c.number, c.offset, c.stop - c.offset, c.first_record, c.records)
        )
        click.echo(line(*numbers, c.layout.codec, f"{c.checksum:08x}"))

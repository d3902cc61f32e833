from typing import Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import plural


@click.command("write")
@options.path("path", default="-", metavar="[INPUT]")
@options.output()
@click.option(
    "--batch-size", type=options.POSITIVE, metavar="N", help="Samples a record. Default: 1."
)
@options.fields
@click.option(
    "--field",
    multiple=True,
    metavar="SPEC",
    help="A field's type, as NAME:DTYPE[DIMS OF A ROW]/LEVELS. Repeatable.",
)
@options.flag("--nested", help="Each line is a record, not a sample.")
@options.layout
@options.common
def command(**given: Any) -> None:
    """Write JSON Lines as RecordIO.

    A line is a sample, or a record as `scan` prints it. Unless --field says otherwise, numbers
    become int64 or float64, and every list becomes a LoD level.

    \b
    Example:
      lodtool write digits.jsonl -o digits.recordio --batch-size 32 \\
        --field 'image:float32[1,28,28]'
    """
    written = options.call(lodtool.write, given)
    terminal.note(f"wrote {plural(written.records, 'record')}, {terminal.size(written.bytes)}")
    for number, field in enumerate(written.fields):
        levels = f", {plural(field.lod_levels, 'LoD level')}" if field.lod_levels else ""
        terminal.note(
            f"  f{number} = {field.name}: {field.dtype} {terminal.shape(field.shape)}{levels}"
        )

from typing import Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import plural

_LENGTH: dict[str, Any] = {"type": click.IntRange(min=0), "metavar": "N"}


@click.command("rebatch")
@options.paths
@options.output()
@click.option("--batch-size", type=options.POSITIVE, metavar="N", help="Samples a record.")
@click.option(
    "--max-rows", type=options.POSITIVE, metavar="N", help="Rows a record: a token budget."
)
@click.option("--min-length", **_LENGTH, help="Drop samples of fewer rows.")
@click.option("--max-length", **_LENGTH, help="Drop samples of more rows.")
@click.option(
    "--length-field", metavar="NAME", help="Whose rows count. Default: the first with a LoD."
)
@options.flag("--drop-last", help="Drop the last record unless it is full.")
@options.fields
@options.layout
@options.common
def command(**given: Any) -> None:
    """Regroup the samples into records of another size, in order.

    \b
    Examples:
      lodtool rebatch train.recordio --batch-size 64 -o train64.recordio
      lodtool rebatch train.recordio --max-rows 4096 --max-length 256 -o out.recordio
    """
    done = options.call(lodtool.rebatch, given)
    remarks = [f"wrote {plural(done.samples, 'sample')} in {plural(done.records, 'record')}"]
    for count, option, why in (
        (done.too_short, "min_length", "under --min-length"),
        (done.too_long, "max_length", "over --max-length"),
    ):
        if given[option] is not None:
            remarks.append(f"dropped {plural(count, 'sample')} {why}")
    if given["drop_last"]:
        remarks.append(f"dropped {plural(done.dropped_last, 'sample')} for --drop-last")
    if done.over_budget:
        found = plural(done.over_budget, "record")
        remarks.append(f"a single sample is over --max-rows in {found}; --max-length drops those")
    for remark in remarks:
        terminal.note(remark)

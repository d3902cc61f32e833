from typing import Any

import click

import lodtool
from lodtool.cli import options

_FORMATS = "recordio parquet arrow jsonl npz safetensors pdiparams pdparams varmsg"


@click.command("convert")
@options.paths
@options.output("OUT")
@click.option(
    "--to",
    type=click.Choice(_FORMATS.split()),
    metavar="FORMAT",
    help=f"One of {_FORMATS.replace(' ', ', ')}. Default: by OUT's extension.",
)
@click.option("--cast", multiple=True, metavar="OLD:NEW", help="Change a dtype. Repeatable.")
@options.flag("--from-abs", help="The input's LoDs are absolute; make them relative.")
@options.fields
@options.records
@click.option(
    "--batch-size",
    type=options.POSITIVE,
    metavar="N",
    help="Rows a record, for JSON samples and other tools' tables.",
)
@click.option(
    "--rows",
    type=click.Choice(["samples", "records"]),
    help="What a row holds. Default: samples in a table, records in JSON Lines.",
)
@click.option(
    "--keys",
    type=click.Choice(["variables", "structured"]),
    help="Name weights as the program or as the state_dict does.",
)
@options.flag("--resume", help="Skip the outputs that a folder already has.")
@options.layout
@options.device
@options.scheduler
@options.common
def command(**given: Any) -> None:
    """Convert datasets and weights between formats.

    If OUT is a folder, or ends in /, each input becomes one file in it.

    \b
    Examples:
      lodtool convert train.recordio --names words,label -o train.parquet
      lodtool convert model.pdiparams --cast float32:float16 -o model.safetensors
    """
    options.call(lodtool.convert, given)

from typing import Any

import click

import lodtool
from lodtool.cli import options


@click.command("merge")
@options.paths
@options.output()
@options.flag("--within-records", help="Join record i of every input, as MergeLoDTensor does.")
@options.flag("--allow-mixed", help="Accept inputs whose fields or table heights differ.")
@options.layout
@options.common
def command(**given: Any) -> None:
    """Join inputs into one file, or change a file's codec.

    Shards of a SelectedRows table become one variable file.

    \b
    Examples:
      lodtool merge shards/ -o all.recordio
      lodtool merge emb.block0 emb.block1 -o emb
    """
    options.call(lodtool.merge, given)

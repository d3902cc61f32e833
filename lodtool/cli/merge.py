from typing import Any

import click

import lodtool
from lodtool.cli import options


@click.command("merge")
@options.paths
@options.output()
@options.flag("--within-records", help="Join record i of every input, as MergeLoDTensor does.")
@options.flag("--allow-mixed", help="Accept inputs whose fields differ.")
@options.layout
@options.common
def command(**given: Any) -> None:
    """Join inputs into one file, or change a file's codec.

    \b
    Example:
      lodtool merge shards/ -o all.recordio
    """
    options.call(lodtool.merge, given)

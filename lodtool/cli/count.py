from typing import Any

import click

import lodtool
from lodtool.cli import options, terminal


@click.command("count")
@options.paths
@options.flag("--samples", help="Count samples, which reads everything.")
@options.common
def command(**given: Any) -> None:
    """Print the total number of records.

    \b
    Example:
      lodtool count 'shards/*.recordio'
    """
    terminal.say(options.call(lodtool.count, given))

import os
import sys
from typing import Any

import click

import lodtool
from lodtool.cli import options, terminal


@click.command("split")
@options.paths
@options.output("DIR")
@click.option("--parts", type=options.POSITIVE, metavar="N", help="This many equal shards.")
@click.option("--records", type=options.POSITIVE, metavar="N", help="This many records a shard.")
@click.option("--size", metavar="SIZE", help="At most this much a shard, such as 256MB.")
@click.option("--ratio", metavar="A=8,B=2", help="Shares of the samples, a subfolder each.")
@options.flag("--within-records", help="Cut every record in --parts, as SplitLoDTensor does.")
@click.option(
    "--stem", metavar="NAME", help="How the shards' names start. Default: as the input's."
)
@options.flag("-0", "--print0", help="End each path with NUL, for xargs -0.")
@options.layout
@options.scheduler
@options.common
def command(print0: bool, **given: Any) -> None:
    """Cut a dataset into shards, in order, and print their paths.

    \b
    Example:
      lodtool split all.recordio --ratio train=8,test=2 -o data
    """
    for path in options.call(lodtool.split, given):
        if print0 and not sys.stdout.isatty():
            click.echo(os.fsencode(path) + b"\0", nl=False)
        else:
            terminal.say(path)

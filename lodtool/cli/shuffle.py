from typing import Any

import click

import lodtool
from lodtool.cli import options, terminal


@click.command("shuffle")
@options.paths
@options.output()
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="S",
    help="The same seed gives the same bytes. Default: a new one, which is printed.",
)
@click.option(
    "--by",
    type=click.Choice(["samples", "records"]),
    default="samples",
    help="What moves. Default: samples. Records may hold anything.",
)
@click.option(
    "--memory",
    default="1GB",
    metavar="SIZE",
    help="What does not fit goes to --temp-dir. Default: 1GB.",
)
@options.fields
@options.layout
@options.common
def command(**given: Any) -> None:
    """Shuffle all the samples uniformly, keeping the batch sizes.

    \b
    Example:
      lodtool shuffle shards/ --seed 7 -o shuffled.recordio
    """
    done = options.call(lodtool.shuffle, given)
    if given["seed"] is None:
        terminal.note(f"--seed {done.seed} repeats this order")

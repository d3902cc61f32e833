from typing import Any

import click

from lodtool.cli import options


@click.command("scan")
@options.paths
@options.records
@options.fields
@options.flag("--nested", help="Plain nested lists, a record a line.")
@options.flag("--samples", help="Plain nested lists, a sample a line.")
@options.flag("--raw", help="Each record as a base64 string, whatever it holds.")
@options.output(default="-")
@options.common
def command(**given: Any) -> None:
    """Print records as JSON Lines.

    `write` turns the default and the --raw form back into the same records.

    \b
    Example:
      lodtool scan train.recordio --samples --names words,label | head
    """
    from lodtool.ops.scan import scan_to

    options.call(scan_to, given)

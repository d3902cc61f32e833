"""The entry point: finds the command, and turns how it ended into an exit code."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import click

from lodtool import __version__
from lodtool.cli import terminal
from lodtool.errors import STDIN, DataError, LodError

COMMANDS = (
    "inspect",
    "count",
    "validate",
    "stats",
    "scan",
    "diff",
    "write",
    "convert",
    "split",
    "merge",
    "rebatch",
    "shuffle",
    "repair",
    "doctor",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            from difflib import get_close_matches

            hint = "".join(
                f" Did you mean {c!r}?" for c in get_close_matches(cmd_name, COMMANDS, 1)
            )
            ctx.fail(f"No such command {cmd_name!r}.{hint}")
        command: click.Command = import_module(f"lodtool.cli.{cmd_name}").command
        return command


@click.group("lodtool", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="lodtool")
@terminal.debug_option
def cli() -> None:
    """Work with PaddlePaddle's LoDTensor RecordIO datasets and weight files.

    \b
    Example:
      lodtool inspect train.recordio

    \b
    Exit codes:
      0  fine
      1  the data is invalid, damaged, different or unfit for the request
      2  wrong usage, or a problem of the machine
      3  repair finished, but data was lost
    """


class _Stopped(BaseException):
    """A signal, as an exception, so that outputs and workers are cleaned up on the way out."""


def _stop(number: int, frame: object) -> NoReturn:
    # A second signal must not interrupt the cleaning up.
    for each in _SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise _Stopped(number)


_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def main(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    try:
        cli._main_shell_completion({}, "lodtool")
        with cli.make_context("lodtool", arguments) as context:
            code: int | None = cli.invoke(context)
        sys.stdout.flush()
        return code or 0
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.ClickException as error:
        text = io.StringIO()
        error.show(text)
        click.echo(terminal.printable(text.getvalue(), keep="\n"), err=True, nl=False)
        return error.exit_code
    except BrokenPipeError:
        return 141
    except _Stopped as stop:
        return 128 + int(stop.args[0])
    except Exception as error:
        if terminal.debugging:
            import traceback

            traceback.print_exc()
        terminal.error(_explain(error))
        if not isinstance(error, DataError):
            return 2
        # Past byte 0, even stray bytes are those of a RecordIO file.
        in_recordio = error.location.chunk is not None or error.location.offset
        if in_recordio and error.rule in terminal.REPAIRABLE and error.location.path != STDIN:
            terminal.note(terminal.REPAIR_ADVICE)
        return 1


def _explain(error: Exception) -> str:
    if isinstance(error, LodError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; fewer --jobs need less"
    return f"this is a bug in lodtool: {error!r}; --debug shows where"


def run() -> NoReturn:
    # No command does linear algebra, and starting BLAS's threads takes longer than some runs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    # Freeing one large block teaches glibc to keep such blocks for reuse, and not to map each anew.
    bytes(31 << 20)
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    code = main(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # Everything is closed by now, and unloading NumPy would only make the user wait.
    os._exit(code)

"""What a format must offer in order to be written by `convert`, and which formats do."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Generic, NamedTuple, TypeVar

from lodtool import extras
from lodtool.errors import UsageError
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs, Path
from lodtool.formats.reader import SMALL_SPAN, Done
from lodtool.storage.outputs import Output
from lodtool.storage.paths import redact

T = TypeVar("T")


@dataclass(frozen=True)
class SinkOptions:
    """`convert`'s options that shape the output. None is the format's default."""

    rows: str | None = None
    """`samples` or `records`."""
    keys: str | None = None
    """`variables` or `structured`."""
    dialect: str | None = None
    compression: str | None = None


class Sink(ABC, Generic[T]):
    """Workers turn each batch into a `T`, and the sink writes those in order."""

    options: tuple[str, ...] = ()
    """The `SinkOptions` that mean something for this format. Any other is refused."""
    text = False
    unfinished = b""
    """What to end a pipe with after a failure, so that its reader fails too."""
    bulky = False
    """Whether the job does little but hand the data on, so that `Inputs.hand_over` suits it."""
    span = 2 * SMALL_SPAN

    def __init__(self, inputs: Inputs, chosen: SinkOptions) -> None:
        self.inputs = inputs
        self.chosen = chosen

    @abstractmethod
    def job(self) -> Callable[[Batch], T]:
        """A picklable function, whose result does not point into the batch's buffer."""

    @abstractmethod
    def write(self, results: Iterator[Done[T]], out: Output) -> None:
        """Write everything. `out` cannot seek, since it may be a pipe or an upload."""


class Target(NamedTuple):
    suffixes: tuple[str, ...]
    module: str
    name: str
    extra: str | None = None

    def load(self) -> type[Sink[object]]:
        if self.extra:
            extras.require(self.extra, f"writing {self.suffixes[0]}")
        sink: type[Sink[object]] = getattr(
            import_module(f"lodtool.formats.{self.module}"), self.name
        )
        return sink


TARGETS = {
    "recordio": Target((".recordio",), "recordio_out", "RecordIOSink"),
    "parquet": Target((".parquet",), "arrow_out", "ParquetSink", "arrow"),
    "arrow": Target((".arrow", ".feather", ".ipc"), "arrow_out", "ArrowSink", "arrow"),
    "jsonl": Target((".jsonl", ".ndjson"), "jsonl_out", "JsonLinesSink"),
    "npz": Target((".npz",), "npz", "NpzSink"),
    "safetensors": Target((".safetensors",), "safetensors", "SafetensorsSink", "models"),
    "pdiparams": Target((".pdiparams",), "params_out", "CombinedSink"),
    "pdparams": Target((".pdparams",), "params_out", "StateDictSink"),
    "varmsg": Target((".varmsg",), "varmsg", "MessageSink", "models"),
}


def format_by_name(path: Path) -> str | None:
    suffix = os.path.splitext(redact(os.fspath(path)))[1].lower()
    return next((name for name, target in TARGETS.items() if suffix in target.suffixes), None)


def require_fitting_name(path: Path, format: str) -> None:
    """For a command that writes only one format: its output must not pass for another."""
    if (named := format_by_name(path)) not in (None, format):
        way_out = f"`lodtool convert` makes {named} of it, from a file or a pipe"
        raise UsageError(f"{redact(os.fspath(path))}: this writes {format}, not {named}; {way_out}")

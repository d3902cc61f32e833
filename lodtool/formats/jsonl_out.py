"""Writes JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass

from lodtool.errors import UsageError
from lodtool.formats import json_text
from lodtool.formats.batch import Batch
from lodtool.formats.reader import SMALL_SPAN, Done
from lodtool.formats.sink import Sink
from lodtool.storage.outputs import Output


@dataclass(frozen=True)
class ToLines:
    """The job: a batch as text, in one of the four forms."""

    nested: bool = False
    samples: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        if self.nested + self.samples + self.raw > 1:
            raise UsageError("choose one of --nested, --samples and --raw")

    def __call__(self, batch: Batch) -> bytes:
        if self.raw:
            return json_text.raw_lines(batch.records())
        if self.nested or self.samples:
            return b"".join(json_text.nested_lines(block, self.nested) for block in batch.blocks())
        return b"".join(map(json_text.exact_lines, batch.blocks()))


class JsonLinesSink(Sink[bytes]):
    """`scan`'s default form, or with `--rows samples` a sample a line."""

    options = ("rows",)
    text = True
    unfinished = json_text.UNFINISHED
    span = SMALL_SPAN // 2

    def job(self) -> ToLines:
        return ToLines(samples=self.chosen.rows == "samples")

    def write(self, results: Iterator[Done[bytes]], out: Output) -> None:
        for done in results:
            out.write(done.value)

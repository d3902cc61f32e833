"""Writes JSON Lines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lodtool.errors import UsageError
from lodtool.formats import json_text
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import SMALL_SPAN, Done
from lodtool.formats.sink import Sink
from lodtool.formats.weights import tell_notes
from lodtool.model.column import Block
from lodtool.storage.outputs import Output


@dataclass
class _ModelText:
    """The text of a model, made only as it is written: it is many times the model's size."""

    block: Block
    pairs: bool

    def __iter__(self) -> Iterator[bytes]:
        return (json_text.sample_lines if self.pairs else json_text.exact_pieces)(self.block)


def _joined(texts: list[bytes]) -> list[bytes]:
    """Small pieces are quicker to write together; large ones are not worth a copy."""
    return [b"".join(texts)] if sum(map(len, texts)) < len(texts) << 16 else texts


@dataclass(frozen=True)
class ToLines:
    """The job: a batch as text, in one of the four forms."""

    nested: bool = False
    samples: bool = False
    raw: bool = False
    pairs: bool = False
    """Whether a lone SelectedRows comes as `samples` in any case."""

    def __post_init__(self) -> None:
        if self.nested + self.samples + self.raw > 1:
            raise UsageError("choose one of --nested, --samples and --raw")

    def __call__(self, batch: Batch) -> Iterable[bytes]:
        if self.raw:
            return [json_text.raw_lines(batch.records())]
        blocks = batch.blocks()
        is_table = [field.sparse for field in blocks[0].schema] == [True] if blocks else False
        if batch.lasting and is_table and (self.samples or self.pairs):
            blocks[0].require_valid()
            return _ModelText(blocks[0], pairs=True)
        if self.nested or self.samples:
            lines = json_text.record_lines if self.nested else json_text.sample_lines
            return _joined([text for block in blocks for text in lines(block)])
        if batch.lasting:
            return _ModelText(blocks[0], pairs=False)
        return [b"".join(map(json_text.exact_lines, blocks))]


def texts(inputs: Inputs, results: Iterable[Done[Iterable[bytes]]]) -> Iterator[bytes]:
    """The text in pieces. Those of a model may end inside a line."""
    for done in results:
        yield from done.value
    tell_notes(inputs)


class JsonLinesSink(Sink[Iterable[bytes]]):
    """`scan`'s default form, or with `--rows samples` a sample a line.

    A lone SelectedRows becomes id and vector pairs, unless `--rows records` asks for it whole.
    """

    options = ("rows",)
    text = True
    unfinished = json_text.UNFINISHED
    span = SMALL_SPAN

    def job(self) -> ToLines:
        return ToLines(samples=self.chosen.rows == "samples", pairs=self.chosen.rows is None)

    def write(self, results: Iterator[Done[Iterable[bytes]]], out: Output) -> None:
        for text in texts(self.inputs, results):
            out.write(text)

"""Records as JSON Lines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import orjson

from lodtool.errors import UsageError
from lodtool.formats import json_text
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import SMALL_SPAN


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


def _texts(
    inputs: Inputs, job: ToLines, records: slice | None, fields: Sequence[str] | None
) -> Iterator[bytes]:
    plan = inputs.plan(SMALL_SPAN // 2, records)
    return (done.value for done in inputs.map(job, plan, fields=fields))


def scan(
    paths: Paths,
    *,
    records: slice | None = None,
    fields: Sequence[str] | None = None,
    nested: bool = False,
    samples: bool = False,
    raw: bool = False,
    **settings: Unpack[Settings],
) -> Iterator[Any]:
    """Yield, as plain Python values, each line that `lodtool scan` would print."""
    with Inputs(paths, **settings) as inputs:
        for text in _texts(inputs, ToLines(nested, samples, raw), records, fields):
            yield from map(orjson.loads, text.splitlines())


def scan_to(
    paths: Paths,
    output: Path,
    *,
    records: slice | None = None,
    fields: Sequence[str] | None = None,
    nested: bool = False,
    samples: bool = False,
    raw: bool = False,
    force: bool = False,
    **settings: Unpack[Settings],
) -> None:
    """Write the lines to `output`."""
    job = ToLines(nested, samples, raw)
    with (
        Inputs(paths, **settings) as inputs,
        inputs.guard().open(output, force, text=True, unfinished=json_text.UNFINISHED) as out,
    ):
        for text in _texts(inputs, job, records, fields):
            out.write(text)

"""Records as JSON Lines."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import orjson

from lodtool.formats import json_text
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.jsonl_out import JsonLinesSink, ToLines, texts
from lodtool.formats.sink import require_fitting_name


def _texts(inputs: Inputs, job: ToLines, records: slice | None) -> Iterator[bytes]:
    plan = inputs.plan(JsonLinesSink.span, records)
    return texts(inputs, inputs.map(job, plan))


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
    with Inputs(paths, fields=fields, **settings) as inputs:
        pending = []
        for text in _texts(inputs, ToLines(nested, samples, raw), records):
            pending.append(text)
            if text.endswith(b"\n"):
                yield from map(orjson.loads, b"".join(pending).splitlines())
                pending.clear()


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
    require_fitting_name(output, "jsonl")
    job = ToLines(nested, samples, raw)
    with (
        Inputs(paths, fields=fields, **settings) as inputs,
        inputs.guard().open(output, force, text=True, unfinished=json_text.UNFINISHED) as out,
    ):
        for text in _texts(inputs, job, records):
            out.write(text)

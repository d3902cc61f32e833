"""JSON Lines to RecordIO."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

from lodtool.errors import DataError, Location, UsageError
from lodtool.formats.batch import Batch, BlockBatch
from lodtool.formats.discover import Discovery, refuse_empty_pipe
from lodtool.formats.inputs import Inputs, Path, Settings
from lodtool.formats.json_values import FieldSpec, Misfit
from lodtool.formats.jsonl_in import JsonLinesReader
from lodtool.formats.reader import Reader
from lodtool.formats.recordio_out import encode_batch, open_recordio
from lodtool.ops.inspect import FieldSummary, summarise_fields
from lodtool.storage.outputs import Output
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import MAGIC, Layout


@dataclass
class Written:
    records: int = 0
    bytes: int = 0
    fields: list[FieldSummary] = field(default_factory=list)
    """In the order of the file, which stores no names."""


def write(
    path: Path,
    output: Path,
    *,
    batch_size: int | None = None,
    fields: Sequence[str] | None = None,
    field: Sequence[str] = (),
    nested: bool = False,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    **settings: Unpack[Settings],
) -> Written:
    """Write JSON Lines as RecordIO.

    `fields` picks keys, and each of `field` declares one, as in `"image:float32[1,28,28]"`.
    """
    layout = Layout.choose(dialect, compression, None)
    declared = dict(map(FieldSpec.parse, [field] if isinstance(field, str) else field))

    def find(discovery: Discovery, paths: list[str]) -> list[Reader]:
        if os.path.isdir(paths[0]):
            raise UsageError(f"{paths[0]} is a folder; `convert` reads those")
        return [JsonLinesReader(discovery.source(paths[0]), declared, nested)]

    with Inputs(path, find, fields=fields, batch_size=batch_size, **settings) as inputs:
        (reader,) = inputs.readers
        assert isinstance(reader, JsonLinesReader)
        try:
            # Hope that the first lines show the types, if a wrong hope can be taken back.
            with open_recordio(inputs.guard(), output, force) as out:
                reader.hopeful = out.restartable
                return _write(inputs, out, layout)
        except Misfit:
            if not reader.restart():
                raise
        with open_recordio(inputs.guard(), output, force) as out:
            return _write(inputs, out, layout)


def _encode(layout: Layout, batch: Batch) -> tuple[list[Stored], list[FieldSummary]]:
    blocks = batch.groups if isinstance(batch, BlockBatch) else []
    return encode_batch(layout, batch), summarise_fields(blocks)


def _write(inputs: Inputs, out: Output, layout: Layout) -> Written:
    source, written = inputs.readers[0].source, Written()
    refuse_empty_pipe(source)
    if source.peek(0, len(MAGIC)) == MAGIC:
        message = "this is RecordIO already, not JSON Lines; `merge` copies it"
        raise DataError(message, location=Location(source.name))
    for done in inputs.map(partial(_encode, layout)):
        chunks, fields = done.value
        for chunk in chunks:
            out.write(chunk.data)
        written.records += done.place.count
        written.fields = written.fields or fields
        for known, found in zip(written.fields, fields, strict=False):
            known.agree_with(found)
    if not written.records:
        raise DataError("there are no lines to write", "empty", Location(source.name))
    written.bytes = out.size
    return written

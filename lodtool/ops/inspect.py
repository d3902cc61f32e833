"""A summary of each input, from its headers and a sample of its records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Unpack

from lodtool.errors import DataError, Finding, UsageError, plural
from lodtool.formats.batch import Batch, Fields, RecordBatch
from lodtool.formats.inputs import Inputs, Paths, Settings
from lodtool.formats.reader import SMALL_SPAN, Reader
from lodtool.formats.recordio import RecordIOReader
from lodtool.formats.variables import ModelReader
from lodtool.model.column import Block
from lodtool.model.schema import Shape, common_shape
from lodtool.model.selected_rows import Variable
from lodtool.storage import index
from lodtool.wire import foreign
from lodtool.wire.chunks import FLUID_SNAPPY, Chunk

# A file up to this size is read whole. Of a larger one, the first records of a few chunks are.
_WHOLE_BYTES = 1 << 20
_SAMPLED_CHUNKS = 4
_SAMPLED_BYTES = 1 << 19
_SAMPLED_RECORDS = 100
_PREVIEWS = 5


@dataclass
class FieldSummary:
    name: str
    dtype: str
    shape: Shape
    """None for a dim that varies."""
    lod_levels: int
    kind: str | None = None
    """`selected_rows` or `vocabulary`, for a variable that is no LoDTensor."""
    rows: int | None = None
    """The number of a SelectedRows' ids."""
    height: int | None = None
    structured_name: str | None = None
    """A variable's key in a state_dict."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def agree_with(self, other: FieldSummary) -> None:
        """Keep only the dims that the same field has elsewhere too."""
        if len(other.shape) == len(self.shape):
            self.shape = common_shape(self.shape, other.shape)


def summarise_fields(blocks: list[Block]) -> list[FieldSummary]:
    """The first block's fields, with the dims that all blocks of its schema agree on."""
    fields: list[FieldSummary] = []
    for block in (block for block in blocks if block.schema == blocks[0].schema):
        for number, (name, column) in enumerate(block.columns.items()):
            found = FieldSummary(name, column.dtype.name, column.shape, len(column.levels))
            if column.sparse:
                rows, height = column.sparse
                found = replace(found, kind="selected_rows", rows=len(rows), height=height)
            if number < len(fields):
                fields[number].agree_with(found)
            else:
                fields.append(found)
    return fields


@dataclass
class Summary:
    """What `inspect` learned of one input. What its format does not have is None."""

    path: str
    format: str
    dialect: str | None = None
    compression: list[str] | None = None
    bytes: int = 0
    chunks: int | None = None
    records: int = 0
    fields: list[FieldSummary] = field(default_factory=list)
    sampled: int = 0
    """The number of records that `fields` describes."""
    payload: str | None = None
    """`tensors`, or what the records look like if they are not."""
    previews: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The first of the faults that were in plain sight. `validate` finds them all."""
    chunk_list: list[Chunk] | None = None
    record: dict[str, Variable] | None = None

    def to_json(self) -> dict[str, Any]:
        result = {key: value for key, value in vars(self).items() if key not in _EXTRAS}
        result["fields"] = [summary.to_json() for summary in self.fields]
        result["findings"] = [finding.to_json() for finding in self.findings]
        if self.chunk_list is not None:
            result["chunk_list"] = [
                {"chunk": c.number, "offset": c.offset, "bytes": c.stop - c.offset}
                | {"first_record": c.first_record, "records": c.records}
                | {"compression": c.layout.codec, "checksum": c.checksum}
                for c in self.chunk_list
            ]
        if self.record is not None:
            import orjson

            from lodtool.formats.json_text import exact_lines

            result["record"] = orjson.loads(exact_lines(Block.from_record(self.record)))
        return result


_EXTRAS = ("chunk_list", "record")


def inspect(
    paths: Paths, *, chunks: bool = False, record: int | None = None, **settings: Unpack[Settings]
) -> list[Summary]:
    """Summarise each input. `chunks` adds a list of its chunks, and `record` that record of it."""
    with Inputs(paths, **settings) as inputs:
        summaries = []
        for reader in inputs.readers:
            summary = Summary(reader.source.name, reader.format)
            reader.prepare(inputs.workers)
            if isinstance(reader, ModelReader):
                _describe_model(summary, reader, inputs.fields)
            else:
                if isinstance(reader, RecordIOReader):
                    batches = _survey_chunks(reader, summary, chunks)
                else:
                    batches = _survey_spans(reader, summary)
                _describe(summary, batches, inputs.fields)
                summary.bytes = sum(source.measure() for source in reader.sources)
            if record is not None:
                if not -summary.records <= record < summary.records:
                    found = plural(summary.records, "record")
                    raise UsageError(f"there is no record {record}: {summary.path} has {found}")
                summary.record = reader.tensors(record % summary.records, inputs.fields)
            summaries.append(summary)
        return summaries


def _describe_model(summary: Summary, reader: ModelReader, fields: Fields) -> None:
    model = reader.model
    summary.bytes, summary.records, summary.sampled, summary.payload = reader.size, 1, 1, "tensors"
    summary.notes = [*model.notes, *(warning.message for warning in model.warnings)]
    for name, slot in fields.apply(model.slots).items():
        found = FieldSummary(name, slot.dtype.name, list(slot.dims), len(slot.levels))
        found.kind = None if slot.kind == "tensor" else slot.kind
        found.structured_name = slot.structured
        if slot.rows:
            found.rows, found.height = slot.ids, slot.height
        summary.fields.append(found)


def _survey_spans(reader: Reader, summary: Summary) -> Iterator[Batch]:
    summary.records = reader.count()
    for span in islice(reader.spans(SMALL_SPAN), 1):
        yield from reader.read_now(span)


def _survey_chunks(reader: RecordIOReader, summary: Summary, keep: bool) -> Iterator[Batch]:
    codecs: dict[str, None] = {}
    kept: list[Chunk] = []
    summary.chunks, stride = 0, 1
    for item in index.walk(reader.source):
        summary.records += getattr(item, "records", 0)
        if isinstance(item, Finding):
            summary.findings += [item][: 10 - len(summary.findings)]
            continue
        if item.layout.codec not in codecs:
            codecs[item.layout.codec] = None
            summary.dialect = summary.dialect or item.layout.dialect
        if summary.chunks % stride == 0:
            kept.append(item)
            # Thin the list as it grows: a sample needs only a few chunks, evenly spread.
            if len(kept) > 4096 and not keep:
                kept, stride = kept[::2], stride * 2
        summary.chunks += 1
    if summary.findings and not kept and summary.findings[0].rule == "magic":
        raise summary.findings[0].to_error()
    summary.compression, summary.chunk_list = list(codecs), kept if keep else None
    whole = reader.source.reach(_WHOLE_BYTES + 1) <= _WHOLE_BYTES
    chosen = [chunk for chunk in kept if chunk.records]
    if not whole:
        chosen = chosen[:: -(-len(chosen) // _SAMPLED_CHUNKS) or 1]
        # Any other chunk has to be read whole to be trusted.
        chosen[1:] = [c for c in chosen[1:] if c.layout == FLUID_SNAPPY or c.size <= 8 << 20]
    for chunk in chosen:
        try:
            (first,) = reader.sample(chunk, 1)
            fitting = _SAMPLED_BYTES // len(first.records().payload)
            wanted = chunk.records if whole else min(fitting, _SAMPLED_RECORDS)
            yield from reader.sample(chunk, wanted) if wanted > 1 else [first]
        except DataError as error:
            summary.findings.append(error.to_finding())


def _describe(summary: Summary, batches: Iterable[Batch], fields: Fields) -> None:
    blocks: list[Block] = []
    looks: list[str] = []
    faults: list[Finding] = []
    for batch in batches:
        batch.fields = fields
        summary.sampled += len(batch)
        blocks += batch.groups
        for record in batch.broken[: _PREVIEWS - len(looks)].tolist():
            assert isinstance(batch, RecordBatch)
            data = bytes(batch.data[record])
            looks.append(foreign.name_record(data))
            summary.previews.append(f"{data[:48]!r}"[1:] + "..." * (len(data) > 48))
            fault = batch.explain(record)
            faults.append(replace(fault, location=batch.place.resolve(fault.location)))
    summary.fields = summarise_fields(blocks)
    if looks and not summary.fields:
        summary.payload = ", ".join(dict.fromkeys(looks))
        return
    summary.payload, summary.previews = "tensors" if blocks else None, []
    summary.findings += faults
    if len({block.schema for block in blocks}) > 1:
        summary.notes.append("the fields change between records; these are the first record's")

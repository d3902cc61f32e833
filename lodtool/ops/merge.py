"""Joins datasets end to end, or record by record."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Unpack

from lodtool.errors import DataError, Location, UsageError
from lodtool.formats.batch import fields_change
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import Reader
from lodtool.formats.recordio import RecordIOReader
from lodtool.formats.recordio_out import open_recordio, output_layout, stored_stream
from lodtool.model.schema import FieldType

_HEADS_A_TASK = 256


@dataclass
class Copied:
    records: int
    bytes: int


def merge(
    paths: Paths,
    output: Path,
    *,
    within_records: bool = False,
    allow_mixed: bool = False,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    **settings: Unpack[Settings],
) -> Copied:
    """Concatenate the inputs, or `within_records` join record `i` of each, as MergeLoDTensor.

    Inputs that hold SelectedRows are shards of one table, and become one variable file.
    """
    with Inputs(paths, **settings) as inputs:
        if _holds_tables(inputs):
            if dialect or compression:
                raise UsageError("--dialect and --compression do not apply to a variable file")
            from lodtool.formats.params_out import UNFINISHED, merge_tables

            with inputs.guard().open(output, force, unfinished=UNFINISHED) as out:
                merge_tables(inputs, allow_mixed, out)
            return Copied(1, out.size)
        layout, records = output_layout(inputs, dialect, compression), 0
        with open_recordio(inputs.guard(), output, force) as out:
            if len(inputs.readers) > 1 and not allow_mixed:
                require_one_schema(inputs)
            if within_records:
                from lodtool.ops.within import merge_within

                stream = merge_within(inputs, layout)
            else:
                stream = stored_stream(inputs, layout, tentative=out.restartable)
            for piece in stream:
                out.write(piece.data)
                records += piece.records
        return Copied(records, out.size)


def _holds_tables(inputs: Inputs) -> bool:
    # This keeps NumPy out of a plain copy of chunks.
    if any(isinstance(reader, RecordIOReader) for reader in inputs.readers):
        return False
    from lodtool.formats.variables import ModelReader

    models = [reader.model for reader in inputs.readers if isinstance(reader, ModelReader)]
    sparse = any(slot.rows for model in models for slot in model.slots.values())
    return sparse and len(models) == len(inputs.readers)


def _read_heads(readers: list[Reader]) -> list[tuple[str, dict[str, FieldType] | None]]:
    """The fields of each input's first record, where they differ from those of the one before."""
    heads = ((reader.source.name, reader.head()) for reader in readers)
    found = ((path, batch.first_schema()) for path, batch in heads if batch is not None)
    alike = groupby(found, lambda head: head[1] and list(head[1].items()))
    return [next(same) for _, same in alike]


def _first_schemas(inputs: Inputs) -> Iterator[tuple[str, dict[str, FieldType] | None]]:
    readers = inputs.readers
    for reader in readers:
        reader.prepare(inputs.workers)
    groups = (readers[at : at + _HEADS_A_TASK] for at in range(0, len(readers), _HEADS_A_TASK))
    # A pipe can be read further only by the process that opened it.
    threads = any(reader.source.size is None for reader in readers)
    for _, heads in inputs.work(_read_heads, groups, threads):
        yield from heads


def require_one_schema(inputs: Inputs) -> None:
    """Refuse inputs whose first records differ by the `schema` rule, or in their own names."""
    first = None
    for path, fields in _first_schemas(inputs):
        first = first or (path, fields)
        name, expected = first
        if fields is None or expected is None:
            if fields is expected:
                continue
            change: str | None = "no tensors" if fields is None else "tensors, and that has none"
        elif not (change := fields_change(expected, fields)):
            continue
        message = f"its first record differs from that of {name}: it has {change}"
        hint = "`merge --allow-mixed` joins them anyway"
        raise DataError(f"{message}; {hint}", "schema", Location(path))

"""What `validate` makes of one batch, and the short ways there for sound records."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from lodtool.errors import DataError, Finding
from lodtool.formats.batch import Batch, RecordBatch, numbered
from lodtool.model.faults import NO_ROWS, each_fault
from lodtool.model.schema import Schema
from lodtool.wire.records import Records
from lodtool.wire.tensors import parse_record

# Up to this many tensors, and bytes of LoDs, the plain parser is cheaper than NumPy.
_FEW_TENSORS = 256
_FEW_BYTES = 1 << 16


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    errors: bool = False
    """Whether a readable record breaks a rule."""
    schemas: list[tuple[int, int, Schema, list[str]]] = field(default_factory=list)
    """For each schema: its first record, its number of records, itself and its names."""


def vouch(batch: Batch, absolute: bool) -> Verdict | None:
    """The verdict on records that are quickly seen to be valid and of one schema, or None."""
    if not isinstance(batch, RecordBatch) or not len(batch):
        return None
    fields = int.from_bytes(batch.data[0][:4], "little")
    if len(batch) * max(fields, 1) <= _FEW_TENSORS:
        schema = _plain_schema(batch.data, absolute)
    else:
        from lodtool.wire.lockstep import stencilled_schema

        schema = stencilled_schema(batch.data)
    if schema is None:
        return None
    types = batch.fields.apply(numbered(schema))
    return Verdict(schemas=[(0, len(batch), tuple(types.values()), list(types))])


def _plain_schema(records: Records, absolute: bool) -> Schema | None:
    """With this, a file of large records, or a small one, is checked without importing NumPy."""
    data, budget, first = memoryview(records.data), _FEW_BYTES, None
    for start, stop in pairwise(records.bounds):
        try:
            layouts = parse_record(data, start + 4, stop)
        except DataError:
            return None
        types = []
        for lod, (dtype, dims, _), _ in layouts:
            types.append((dtype, len(dims), len(lod)))
            if lod:
                levels = []
                for at, size in lod:
                    if (budget := budget - size) < 0:
                        return None
                    levels.append(data[at : at + size].cast("q").tolist())
                for _ in each_fault(levels, dims[0] if dims else NO_ROWS, absolute):
                    return None
        if types != (first := types if first is None else first):
            return None
    return tuple(layout.type for layout in layouts)

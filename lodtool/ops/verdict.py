"""What `validate` makes of one batch, and the short way there for a few sound records."""

import struct
from collections import Counter
from dataclasses import dataclass, field

from lodtool.errors import DataError, Finding
from lodtool.formats.batch import Batch, RecordBatch, numbered
from lodtool.model.faults import NO_ROWS, each_fault
from lodtool.model.schema import Schema
from lodtool.wire.tensors import parse_record

# Up to this many records, and bytes of headers and LoDs, the plain parser is faster than NumPy.
_FEW_RECORDS = 128
_FEW_BYTES = 1 << 16


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    errors: bool = False
    """Whether a readable record breaks a rule."""
    schemas: list[tuple[int, int, Schema, list[str]]] = field(default_factory=list)
    """For each schema: its first record, its number of records, itself and its names."""


def vouch_plainly(batch: Batch, absolute: bool) -> Verdict | None:
    """The verdict on a few valid records of one schema; None for any other batch.

    A file of large records, or a small file, is then checked without even importing NumPy.
    """
    if not isinstance(batch, RecordBatch) or len(batch) > _FEW_RECORDS:
        return None
    schemas, budget = set(), _FEW_BYTES
    for record in batch.data:
        try:
            layouts = parse_record(record, 0, len(record))
        except DataError:
            return None
        budget -= len(record) - sum([layout.desc.nbytes for layout in layouts])
        schemas.add(tuple([(desc.dtype, len(desc.dims), len(lod)) for lod, desc, _ in layouts]))
        if budget < 0 or len(schemas) > 1:
            return None
        for lod, (_, dims, _), _ in layouts:
            if lod:
                levels = [
                    list(struct.unpack_from(f"<{size // 8}q", record, at)) for at, size in lod
                ]
                if next(each_fault(levels, dims[0] if dims else NO_ROWS, absolute), None):
                    return None
    types = batch.fields.apply(numbered(layout.type for layout in layouts))
    return Verdict(schemas=[(0, len(batch), tuple(types.values()), list(types))])

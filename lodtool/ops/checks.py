"""The checks on a batch's tensors. Faults are counted in bulk, and only the first few worded."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lodtool.errors import Finding, plural
from lodtool.formats.batch import Batch
from lodtool.model import selected_rows
from lodtool.model.arrays import Ints
from lodtool.model.column import Column
from lodtool.model.rules import RULES
from lodtool.ops.verdict import Verdict

# A rule, the records of a column that break it, and what words one of them.
Fault = tuple[str, Ints, Callable[[int], Finding]]


def column_faults(column: Column, absolute: bool, finite: bool) -> Iterator[Fault]:
    if column.levels:
        broken = column.first_faults(absolute)
        if np.count_nonzero(broken):
            for rule in np.unique(broken[broken > 0]).tolist():
                explain = partial(column.lod_fault, absolute=absolute)
                yield RULES[rule], np.flatnonzero(broken == rule), explain
    if finite and column.dtype.kind in ("float", "complex"):
        # A table's unused capacity may hold anything. A model passes one variable at a time.
        column = column.ids_and_values()[1] if column.sparse else column
        column = replace(column, source=column.fetch())
        sound = np.isfinite(column.values)
        if not sound.all():
            filled = np.flatnonzero(np.diff(column.bounds))
            records = filled[~np.logical_and.reduceat(sound, column.bounds[filled])]
            yield "non-finite", records, partial(_non_finite, column)


def _non_finite(column: Column, record: int) -> Finding:
    values = column.values[column.bounds[record] : column.bounds[record + 1]]
    odd = ~np.isfinite(values)
    first, total = int(odd.argmax()), plural(int(odd.sum()), "such value")
    at = [int(i) for i in np.unravel_index(first, tuple(column.dims[record]))]
    return Finding("non-finite", f"the value at {at} is {values[first]}; the tensor has {total}")


def check_batch(
    batch: Batch, absolute: bool, finite: bool, most: int, silent: Collection[str]
) -> Verdict:
    """Count every fault, and word the `most` earliest of each rule that is not `silent`."""
    verdict = Verdict()
    if len(batch.broken):
        verdict.totals["tensor"] = len(batch.broken)
        if "tensor" not in silent:
            verdict.findings += map(batch.explain, batch.broken[:most].tolist())
    for block in batch.groups:
        verdict.schemas.append((int(block.index[0]), len(block), block.schema, list(block.columns)))
        for name, column in block.columns.items():
            if column.sparse:
                faults = selected_rows.faults(*column.sparse, column.dims[0].tolist())
                verdict.totals.update(fault.rule for fault in faults)
                verdict.findings += [fault.within(block.location(0, name)) for fault in faults]
                if any(fault.severity == "error" for fault in faults):
                    verdict.errors = True
                    continue
            for rule, records, explain in column_faults(column, absolute, finite):
                verdict.totals[rule] += len(records)
                verdict.errors = True
                for record in [] if rule in silent else records[:most].tolist():
                    verdict.findings.append(explain(record).within(block.location(record, name)))
    return verdict

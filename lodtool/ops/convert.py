"""Between formats: any reader, an optional change to the columns, any sink."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from lodtool.device.places import open_place
from lodtool.errors import DataError, Location, UsageError
from lodtool.formats.batch import Batch, BlockBatch
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import Done
from lodtool.formats.sink import TARGETS, SinkOptions
from lodtool.model import casts, lod
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import Array, DType
from lodtool.model.rules import Level
from lodtool.ops.merge import Copied

Cast = Callable[[Array, DType, DType], tuple[Array, Array]]


def _cast(column: Column, new: DType, cast: Cast) -> Column:
    values, lost = cast(column.values, column.dtype, new)
    if lost.any():
        at = int(lost.argmax())
        record = int(np.searchsorted(column.bounds, at, "right")) - 1
        message = f"--cast would lose the value {column.values[at]}, which {new.name} cannot hold"
        raise DataError(message, location=Location(record=record))
    return replace(column, dtype=new, source=values)


def _from_absolute(column: Column) -> Column:
    relative = []
    for record, height in enumerate(column.heights.tolist()):
        try:
            lod.require(column.lod(record), height, absolute=True)
            relative.append(lod.to_relative(column.lod(record)))
        except DataError as error:
            raise error.at(record=record) from None
    pairs = zip(zip(*relative, strict=True), column.levels, strict=True)
    return replace(column, levels=[Level(np.concatenate(new), old.bounds) for new, old in pairs])


@dataclass
class _Job:
    changes: dict[DType, DType]
    from_abs: bool
    then: Callable[[Batch], Any]
    cast: Cast = casts.cast

    def __call__(self, batch: Batch) -> Any:
        # A GPU may have cast the batch as it decoded it.
        changes = {} if getattr(batch, "is_cast", False) else self.changes
        if changes or self.from_abs:
            blocks = [self._change(block, changes) for block in batch.blocks()]
            batch = BlockBatch(batch.place, blocks)
        return self.then(batch)

    def _change(self, block: Block, changes: dict[DType, DType]) -> Block:
        columns = {}
        for name, column in block.columns.items():
            try:
                if self.from_abs and len(column.levels) > 1:
                    column = _from_absolute(column)
                if column.dtype in changes:
                    column = _cast(column, changes[column.dtype], self.cast)
            except DataError as error:
                error.location = block.location(error.location.record, name).within(error.location)
                raise
            columns[name] = column
        return Block(columns, block.index)


def choose_format(output: Path, to: str | None) -> str:
    suffix = os.path.splitext(output)[1].lower()
    to = to or next((name for name, target in TARGETS.items() if suffix in target.suffixes), None)
    if to not in TARGETS:
        raise UsageError(f"say which format to write with --to: {', '.join(TARGETS)}")
    return to


def convert(
    paths: Paths,
    output: Path,
    *,
    to: str | None = None,
    cast: Sequence[str] = (),
    from_abs: bool = False,
    fields: Sequence[str] | None = None,
    records: slice | None = None,
    batch_size: int | None = None,
    rows: str | None = None,
    keys: str | None = None,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    device: str = "cpu",
    **settings: Unpack[Settings],
) -> Copied:
    """Write the inputs in the format that `to`, or else the output's extension, names.

    Each of `cast` reads like `"float32:float16"`. `from_abs` makes absolute LoDs relative.
    `batch_size` rows of another tool's table, or samples of JSON Lines, make a record.
    With a `device` such as `"cuda:0"`, that GPU decodes and casts; the bytes written are the same.
    """
    to = choose_format(output, to)
    sink_type, chosen = TARGETS[to].load(), SinkOptions(rows, keys, dialect, compression)
    for option, value in asdict(chosen).items():
        if value is not None and option not in sink_type.options:
            raise UsageError(f"--{option} does not apply to {to}")
    changes = dict(map(casts.parse_cast, [cast] if isinstance(cast, str) else cast))
    gpu, total = open_place(device), 0

    def counted(results: Iterator[Done[Any]]) -> Iterator[Done[Any]]:
        nonlocal total
        for done in results:
            total += done.place.count
            yield done

    with Inputs(paths, fields=fields, batch_size=batch_size, **settings) as inputs:
        sink = sink_type(inputs, chosen)
        with inputs.guard().open(output, force, sink.text, sink.unfinished) as out:
            job, plan = _Job(changes, from_abs, sink.job()), inputs.plan(sink.span, records)
            if gpu:
                from lodtool.device.values import cast_from_host
                from lodtool.formats.screen import Decoder

                job.cast = partial(cast_from_host, gpu)
                as_is = to == "recordio" and not changes
                plan = Decoder(gpu, "records" if as_is else "columns", changes).plan(inputs, plan)
            sink.write(counted(inputs.map(job, plan, threads=sink.threads)), out)
        return Copied(total, out.size)

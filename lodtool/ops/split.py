"""Cuts a dataset into shards, in order."""

import os
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any, Unpack

from lodtool.errors import STDIN, DataError, UsageError, plural
from lodtool.formats.cutter import Cutter, cuts_inside
from lodtool.formats.discover import SHARD_NAME
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import EVERYTHING
from lodtool.formats.recordio_out import output_layout
from lodtool.sizes import parse_size
from lodtool.storage.outputs import Output, open_file
from lodtool.storage.paths import join, localise
from lodtool.storage.shards import ShardSet
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import Layout


def split(
    paths: Paths,
    output: Path,
    *,
    parts: int | None = None,
    records: int | None = None,
    size: int | str | None = None,
    ratio: Mapping[str, float] | str | None = None,
    within_records: bool = False,
    stem: str | None = None,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    scheduler: Any = None,
    **settings: Unpack[Settings],
) -> list[str]:
    """Write shards to the folder `output`, and return their paths.

    Give one of: a number of `parts`; the `records` or the stored `size` of a shard; or a `ratio` of
    samples by subfolder. `within_records` cuts every record into `parts`, as SplitLoDTensor does.
    """
    if sum(way is not None for way in (parts, records, size, ratio)) != 1:
        raise UsageError("give exactly one of --parts, --records, --size and --ratio")
    if within_records and parts is None:
        raise UsageError("--within-records needs --parts")
    limit = None if size is None else parse_size(size)
    if any(number is not None and number < 1 for number in (parts, records, limit)):
        raise UsageError("--parts, --records and --size must be at least 1")
    weights = None
    if ratio is not None:
        from lodtool.ops.ratio import parse_ratio

        weights = parse_ratio(ratio)
    with Inputs(paths, scheduler=scheduler, **settings) as inputs, ExitStack() as stack:
        way = _Way(
            output_layout(inputs, dialect, compression),
            parts,
            records,
            limit,
            weights,
            within_records,
        )
        guard, folder = inputs.guard(), localise(output)
        stem = plain_name(stem or _stem(inputs.readers[0].source.name), "--stem")
        folders = [join(folder, plain_name(name, "--ratio")) for name in weights or ()] or [folder]
        sets = [stack.enter_context(ShardSet(guard, one, stem, force)) for one in folders]
        if inputs.workers.is_local:
            way.run(inputs, sets)
        else:
            way.distribute(inputs, sets)
    return [path for shards in sets for path in shards.paths]


@dataclass
class _Way:
    layout: Layout
    parts: int | None
    records: int | None
    size: int | None
    weights: dict[str, float] | None
    within_records: bool

    def run(self, inputs: Inputs, sets: list[ShardSet]) -> list[ShardSet]:
        if self.weights:
            from lodtool.ops.ratio import split_by_ratio

            shares = split_by_ratio(inputs, self.layout, self.weights)
            for shards, pieces in zip(sets, shares, strict=True):
                _write_shard(shards.add(), pieces)
        elif self.parts and self.within_records:
            _split_within(inputs, self.layout, sets[0], self.parts)
        elif self.parts:
            cuts = self._cuts(inputs.count())
            cutter = Cutter(inputs, self.layout, cuts_inside(cuts))
            for start, stop in pairwise(cuts):
                _write_shard(sets[0].add(), cutter.take(stop - start))
            cutter.finish()
        else:
            self._run_by_amount(inputs, sets[0])
        return sets

    def _run_by_amount(self, inputs: Inputs, shards: ShardSet) -> None:
        """One pass, with no count, so that a pipe need not be kept."""
        records = self.records
        is_cut = cuts_inside(EVERYTHING[::records]) if records else lambda first, count: True
        cutter = Cutter(inputs, self.layout, is_cut)
        if not cutter.has_more():
            raise _no_records()
        while cutter.has_more():
            pieces = cutter.take(records) if records else cutter.take_bytes(self.size or 0)
            _write_shard(shards.add(), pieces)

    def _cuts(self, total: int) -> list[int]:
        if not total:
            raise _no_records()
        if not self.parts:
            return [*range(0, total, self.records or 1), total]
        if total < self.parts:
            found = f"{plural(total, 'record')} cannot fill {plural(self.parts, 'part')}"
            raise DataError(f"{found}; --within-records or `rebatch` cuts records")
        each, extra = divmod(total, self.parts)
        return [part * each + min(part, extra) for part in range(self.parts + 1)]

    def distribute(self, inputs: Inputs, sets: list[ShardSet]) -> None:
        """A task a shard where headers tell the cuts, and otherwise one task for all."""
        for shards in sets:
            shards.prepare()
        if self.within_records or not (self.parts or self.records):
            ((_, written),) = inputs.work(
                partial(self.run, sets=sets), [inputs.only(inputs.readers)]
            )
            for shards, copy in zip(sets, written, strict=True):
                shards.adopt(copy)
            return
        starts = list(accumulate(inputs.counts(), initial=0))
        cuts = self._cuts(starts[-1])

        def task(start: int, stop: int) -> tuple[Inputs, range, str]:
            first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop)
            wanted = range(start - starts[first], stop - starts[first])
            return inputs.only(inputs.readers[first:last]), wanted, sets[0].reserve()

        total = inputs.total_bytes()
        done = inputs.work(self._copy_range, starmap(task, pairwise(cuts)))
        for stop, _ in zip(cuts[1:], done, strict=True):
            inputs.progress((total or 0) * stop // cuts[-1], total)

    def _copy_range(self, task: tuple[Inputs, range, str]) -> None:
        inputs, wanted, path = task
        with inputs:
            is_cut = cuts_inside([wanted.start, wanted.stop])
            cutter = Cutter(inputs, self.layout, is_cut, wanted)
            deque(cutter.take(wanted.start), maxlen=0)
            _write_shard(open_file(path, force=True), cutter.take(len(wanted)))


def _no_records() -> DataError:
    return DataError("there are no records to split", "empty")


def plain_name(name: str, option: str) -> str:
    if not name or name.startswith(".") or re.search(r"[/\\\0]", name):
        raise UsageError(f"{option} needs a plain name with no slash or leading dot, not {name!r}")
    return name


def _stem(path: str) -> str:
    name = os.path.basename(path.rstrip("/"))
    match = SHARD_NAME.fullmatch(name)
    stem = match["stem"] if match else os.path.splitext(name)[0]
    return "data" if path == STDIN else stem.lstrip(".").replace("\\", "_") or "data"


def _write_shard(shard: Output, pieces: Iterable[Stored]) -> None:
    with shard:
        for piece in pieces:
            shard.write(piece.data)


def _split_within(inputs: Inputs, layout: Layout, shards: ShardSet, parts: int) -> None:
    from lodtool.ops.within import split_within

    outputs = [shards.add() for _ in range(parts)]
    split_within(inputs, outputs, layout)
    if not outputs[-1].size:
        raise DataError(f"there are too few samples to fill {plural(parts, 'part')}")
    for output in outputs:
        output.commit()

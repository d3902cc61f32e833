"""Cuts a dataset into shards, in order."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Unpack

from lodtool.errors import DataError, UsageError, plural
from lodtool.formats.cutter import Cutter, cuts_inside
from lodtool.formats.discover import SHARD_NAME
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.recordio_out import output_layout, stored_stream
from lodtool.sizes import parse_size
from lodtool.storage.shards import ShardSet
from lodtool.storage.sources import STDIN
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
    with Inputs(paths, **settings) as inputs, ExitStack() as stack:
        layout, guard = output_layout(inputs, dialect, compression), inputs.guard()
        stem = plain_name(stem or _stem(inputs.readers[0].source.name), "--stem")

        def open_set(*subfolder: str) -> ShardSet:
            return stack.enter_context(
                ShardSet(guard, os.path.join(output, *subfolder), stem, force)
            )

        if ratio is not None:
            from lodtool.ops.ratio import parse_ratio, split_by_ratio

            weights = parse_ratio(ratio)
            sets = [open_set(plain_name(name, "--ratio")) for name in weights]
            for shards, pieces in zip(sets, split_by_ratio(inputs, layout, weights), strict=True):
                _write_shard(shards, pieces)
        else:
            sets = [open_set()]
            if parts and within_records:
                _split_within(inputs, layout, sets[0], parts)
            elif parts:
                _split_in_parts(inputs, layout, sets[0], parts)
            else:
                _split_by_amount(inputs, layout, sets[0], records, limit)
    return [path for shards in sets for path in shards.paths]


def plain_name(name: str, option: str) -> str:
    if not name or name.startswith(".") or re.search(r"[/\\\0]", name):
        raise UsageError(f"{option} needs a plain name with no slash or leading dot, not {name!r}")
    return name


def _stem(path: str) -> str:
    name = os.path.basename(path.rstrip("/"))
    match = SHARD_NAME.fullmatch(name)
    stem = match["stem"] if match else os.path.splitext(name)[0]
    return "data" if path == STDIN else stem.lstrip(".").replace("\\", "_") or "data"


def _write_shard(shards: ShardSet, pieces: Iterable[Stored]) -> None:
    shard = shards.add()
    for piece in pieces:
        shard.write(piece.data)
    shard.finish()


def _split_in_parts(inputs: Inputs, layout: Layout, shards: ShardSet, parts: int) -> None:
    total = inputs.count()
    if total < parts:
        found = plural(total, "record")
        hint = "; --within-records or `rebatch` cuts records" if total else ""
        raise DataError(f"{found} cannot fill {plural(parts, 'part')}{hint}")
    each, extra = divmod(total, parts)
    cuts = [part * each + min(part, extra) for part in range(parts + 1)]
    cutter = Cutter(stored_stream(inputs, layout, cuts_inside(cuts)), layout)
    for part in range(parts):
        _write_shard(shards, cutter.take(cuts[part + 1] - cuts[part]))
    cutter.finish()


def _split_by_amount(
    inputs: Inputs, layout: Layout, shards: ShardSet, records: int | None, size: int | None
) -> None:
    is_cut = cuts_inside(range(0, 1 << 62, records)) if records else lambda first, count: True
    cutter = Cutter(stored_stream(inputs, layout, is_cut), layout)
    if not cutter.has_more():
        raise DataError("there are no records to split", "empty")
    while cutter.has_more():
        _write_shard(shards, cutter.take(records) if records else cutter.take_bytes(size or 0))


def _split_within(inputs: Inputs, layout: Layout, shards: ShardSet, parts: int) -> None:
    from lodtool.ops.within import split_within

    outputs = [shards.add() for _ in range(parts)]
    split_within(inputs, outputs, layout)
    if not outputs[-1].size:
        raise DataError(f"there are too few samples to fill {plural(parts, 'part')}")

"""SplitLoDTensor and MergeLoDTensor, applied to every record of a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lodtool.errors import DataError, Location, plural
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import SMALL_SPAN, Reader
from lodtool.formats.recordio_out import to_chunks
from lodtool.model.column import Block, Column
from lodtool.model.ranges import to_offsets
from lodtool.model.schema import schema_change
from lodtool.model.tensor import LoDTensor
from lodtool.storage.outputs import Output
from lodtool.storage.spans import Place
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import Layout
from lodtool.wire.columns import encode_blocks, encode_columns


def split_within(inputs: Inputs, shards: list[Output], layout: Layout) -> None:
    """Write part `i` of every record to shard `i`."""
    short: DataError | None = None
    for done in inputs.map(partial(_split_batch, len(shards), layout)):
        if short:
            raise short
        pieces, short = done.value
        if short:
            is_last = short.location.record == done.place.count - 1
            short.location = done.place.resolve(short.location)
            if not is_last:
                raise short
        for shard, chunks in zip(shards, pieces, strict=True):
            for chunk in chunks:
                shard.write(chunk.data)


def _split_batch(
    parts: int, layout: Layout, batch: Batch
) -> tuple[list[list[Stored]], DataError | None]:
    """Each shard's chunks, and the first record that has fewer samples than parts."""
    shares: list[list[Block]] = [[] for _ in range(parts)]
    short = None
    for block in batch.runs():
        tensors = block.merged()
        samples = {name: column.samples for name, column in block.columns.items()}
        fewest = np.min([np.full(len(block), parts), *samples.values()], axis=0)
        if short is None and (found := np.flatnonzero(fewest < parts)).size:
            message = f"it has {plural(int(fewest[found[0]]), 'sample')}, too few for {parts} parts"
            hint = "only the last record may be short, so use `rebatch` first"
            short = DataError(f"{message}; {hint}", location=block.location(found[0]))
        ways = np.maximum(fewest, 1)
        for part in range(int(ways.max())):
            has, columns = part < ways, {}
            for name, counts in samples.items():
                step = counts // ways
                starts = (to_offsets(counts)[:-1] + part * step)[has]
                sizes = np.where(part == ways - 1, counts - part * step, step)[has]
                taken = tensors[name].take_ranges(starts, sizes)
                columns[name] = Column.from_tensor(taken, sizes, block.columns[name].dtype)
            shares[part].append(Block(columns, block.index[has]))
    return [to_chunks(encode_blocks(blocks), layout) for blocks in shares], short


@dataclass
class _Head:
    """An input's next records."""

    place: Place
    block: Block

    def location(self, field: str | None = None) -> Location:
        return self.place.resolve(self.block.location(0, field))


def _mergeable(batch: Batch) -> list[Block]:
    runs = batch.runs()
    for run in runs:
        run.merged()
    return runs


def _heads(inputs: Inputs, reader: Reader) -> Iterator[_Head]:
    reader.prepare(inputs.workers)
    plan = ((reader, span) for span in reader.spans(SMALL_SPAN))
    for done in inputs.map(_mergeable, plan, threads=True):
        yield from (_Head(done.place, block) for block in done.value)


def merge_within(inputs: Inputs, layout: Layout) -> Iterator[Stored]:
    """Join record `i` of every input. The last record may be missing from later inputs."""
    streams = [_heads(inputs, reader) for reader in inputs.readers]
    heads = [next(stream, None) for stream in streams]
    done, ragged = 0, False
    while live := [head for head in heads if head]:
        count = min(len(head.block) for head in live)
        if len(live) < len(heads):
            ended = heads.index(None)
            if ragged or count > 1 or any(heads[ended:]):
                longer = live[-1].place.path
                message = f"it has {plural(done - ragged, 'record')}, but {longer} has more"
                raise DataError(message, location=Location(inputs.readers[ended].source.name))
            ragged = True
        yield from to_chunks(encode_columns(_join(live, count), count), layout)
        done += count
        for number, head in enumerate(heads):
            if head and len(head.block) > count:
                head.block = head.block.slice(count, len(head.block))
            elif head:
                heads[number] = next(streams[number], None)


def _join(heads: list[_Head], count: int) -> list[Column]:
    blocks = [head.block.slice(0, count) for head in heads]
    for head, block in zip(heads, blocks, strict=True):
        if block.schema != blocks[0].schema:
            change = schema_change(blocks[0].schema, block.schema, list(block.columns))
            message = f"the record differs from that of {heads[0].place.path}: it has {change}"
            raise DataError(message, "schema", head.location())
    joined = []
    for number, name in enumerate(blocks[0].columns):
        columns = [list(block.columns.values())[number] for block in blocks]
        try:
            tensor = LoDTensor.join([column.merged() for column in columns])
        except DataError as error:
            error.location = heads[0].location(name)
            raise
        # One row an input: reading down the columns visits each record's parts in turn.
        sizes = np.array([column.samples for column in columns])
        starts = to_offsets(sizes.ravel())[:-1].reshape(sizes.shape)
        taken = tensor.take_ranges(starts.T.ravel(), sizes.T.ravel())
        joined.append(Column.from_tensor(taken, sizes.sum(axis=0), columns[0].dtype))
    return joined

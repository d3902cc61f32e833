"""`lodtool.open`: any readable input as a sequence of records."""

import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Self, SupportsIndex, Unpack, overload

from lodtool.device.places import open_place
from lodtool.errors import LodError
from lodtool.extras import require
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs, Paths, Settings
from lodtool.model.column import Block
from lodtool.model.selected_rows import Variable

if TYPE_CHECKING:
    from lodtool.ops.samples import Samples

Record = tuple[Variable, ...]


class OutOfRange(LodError, IndexError):
    pass


def locate(starts: Sequence[int], index: SupportsIndex, what: str) -> tuple[int, int]:
    """Which of the pieces that begin at `starts` holds an item, and the item's place in it."""
    number, total = operator.index(index), starts[-1]
    if not -total <= number < total:
        raise OutOfRange(f"there is no {what} {number}: the dataset has {total:,}")
    piece = bisect_right(starts, number % total) - 1
    return piece, number % total - starts[piece]


def _loaded_blocks(batch: Batch) -> list[Block]:
    batch.lasting = False  # A model's file may be closed before its blocks are used.
    return batch.kept_blocks()


def _uploaded_blocks(place: str, batch: Batch) -> list[Block]:
    from lodtool.device.transfer import ensure_at

    blocks = batch.blocks()
    for block in blocks:
        for column in block.columns.values():
            column.source = ensure_at(column.values, place)
    return blocks


class Dataset:
    """Records by number or in order. Each is a tuple of tensors in aligned, writable memory.

    It holds no file open, so it can be pickled, or used from forked workers. With a GPU as its
    `device`, indexing, iteration and `blocks` give tensors whose values are there.
    """

    def __init__(self, inputs: Inputs, device: str = "cpu") -> None:
        self.device = device
        self._inputs = inputs
        self._fields = inputs.fields

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((reader.count() for reader in self._inputs.readers), initial=0))

    @cached_property
    def names(self) -> list[str]:
        """The names of the first record's fields."""
        for reader in self._inputs.readers:
            if batch := reader.head():
                batch.fields = self._fields
                return list(batch.first_schema() or ())
        return []

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        reader, number = locate(self._starts, index, "record")
        record = self._inputs.readers[reader].tensors(number, self._fields)
        if self.device != "cpu":
            from lodtool.device.transfer import broadcast

            (record,) = broadcast(record, [self.device])
        return tuple(record.values())

    def blocks(self) -> Iterator[Block]:
        """The records in order, as columns of a few MiB."""
        job, plan = _loaded_blocks, self._inputs.plan()
        if gpu := open_place(self.device):
            from lodtool.formats.screen_decode import Decoder

            job = partial(_uploaded_blocks, self.device)
            plan = Decoder(gpu, "device columns").plan(self._inputs, plan)
        for done in self._inputs.map(job, plan, threads=True, again=True):
            yield from done.value

    def __iter__(self) -> Iterator[Record]:
        for block in self.blocks():
            yield from block.records()

    def raw(self) -> Iterator[bytes]:
        """The records in order, as bytes, whatever they hold."""
        for done in self._inputs.map(_copy_records, threads=True, again=True):
            yield from done.value

    def samples(self) -> "Samples":
        """The same data a sample at a time, for a shuffling `DataLoader`."""
        from lodtool.ops.samples import Samples

        return Samples(self._inputs)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The samples as an Arrow stream, which DuckDB and Polars query directly."""
        require("arrow", "an Arrow stream")
        from lodtool.formats.arrow_out import export_stream

        return export_stream(self._inputs, requested_schema)

    def close(self) -> None:
        self._inputs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _copy_records(batch: Batch) -> list[bytes]:
    return list(map(bytes, batch.records()))


def open(
    paths: Paths,
    *,
    fields: Sequence[str] | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
    **settings: Unpack[Settings],
) -> Dataset:
    """Open files, folders or globs of any readable format as one dataset.

    With a `device` such as `"cuda:0"`, records are decoded on that GPU and their values stay there.
    """
    open_place(device)
    return Dataset(Inputs(paths, fields=fields, batch_size=batch_size, **settings), device)

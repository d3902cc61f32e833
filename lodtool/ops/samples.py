"""A dataset a sample at a time, and batches of such samples, for PyTorch's and Paddle's loaders.

Small Fluid records are read where they lie. Reaching one sample of anything else would decode
megabytes, so those samples are copied once to a temporary file, a record each.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from lodtool.errors import DataError, UsageError
from lodtool.formats.batch import Batch, RecordBatch
from lodtool.formats.inputs import Inputs, raise_error
from lodtool.formats.reader import Done
from lodtool.model.arrays import Array, Ints
from lodtool.model.column import Block, Column
from lodtool.model.ranges import to_offsets
from lodtool.model.tensor import LoDTensor, Padded
from lodtool.ops.dataset import locate
from lodtool.storage.paths import blaming
from lodtool.storage.sources import FileSource
from lodtool.wire.columns import encode_columns
from lodtool.wire.records import U32, Records
from lodtool.wire.values import decode_record

Sample = tuple[LoDTensor, ...]
# The largest record that is worth inflating for one of its samples.
_IN_PLACE_BYTES = 1 << 19


class _Found(NamedTuple):
    samples: Ints
    """How many each record has."""
    copies: list[Records]
    """Each sample as a record, unless they are cheap to read in place."""


def _one_a_record(block: Block) -> Records:
    ones = np.ones(int(block.samples().sum()), np.int64)
    columns = [Column.from_tensor(tensor, ones) for tensor in block.merged().values()]
    return encode_columns(columns, len(ones))


def _survey(batch: Batch) -> _Found:
    blocks = [block.pairs() for block in batch.blocks()]
    for block in blocks:
        block.require_valid()
    samples = np.concatenate([block.samples() for block in blocks] or [np.empty(0, np.int64)])
    if isinstance(batch, RecordBatch) and batch.place.dialect == "fluid":
        sizes = np.diff(batch.data.bounds)
        if not ((sizes > _IN_PLACE_BYTES) & (samples > 1)).any():
            return _Found(samples, [])
    return _Found(samples, [_one_a_record(run) for block in blocks for run in block.by_row_shape()])


class _Stretch(NamedTuple):
    """Consecutive samples: those of some records of an input, or of a part of the copy."""

    reader: int | None
    first: int
    """The first record's number, or the position in the copy."""
    bounds: Array
    """Each record's first sample, or in the copy each sample's first byte."""


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.unlink(path)


class Samples:
    """The samples by number. Each is a tuple of tensors, one a field, of one sample each.

    Making one reads and checks the whole dataset once. A forked or unpickled copy shares the
    original's temporary file, which lasts as long as the original.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._stretches: list[_Stretch] = []
        self._starts = [0]
        self._copy: FileSource | None = None
        folder = inputs.temp_dir or tempfile.gettempdir()
        with blaming(folder, "keep a copy of the samples (see temp_dir)"), ExitStack() as stack:
            file = None
            for records in self._index():
                if file is None:
                    handle, path = tempfile.mkstemp(prefix=".lodtool-", dir=folder)
                    weakref.finalize(self, _remove, path, os.getpid())
                    file = stack.enter_context(open(handle, "wb"))
                self._add(None, file.tell(), np.array(records.bounds), len(records))
                file.write(records.payload)
            if file:
                file.flush()
                self._copy = FileSource(path, os.fstat(handle))

    def _index(self) -> Iterator[Records]:
        """Note the samples that stay in place, and yield the others."""
        inputs = self._inputs
        numbers = {reader: number for number, reader in enumerate(inputs.readers)}
        for reader, event in inputs.events(_survey, inputs.plan(), threads=True, again=True):
            if not isinstance(event, Done):
                raise_error(reader, event)
            elif event.value.copies:
                yield from event.value.copies
            else:
                bounds = to_offsets(event.value.samples)
                self._add(numbers[reader], event.place.record, bounds, int(bounds[-1]))

    def _add(self, reader: int | None, first: int, bounds: Ints, count: int) -> None:
        small = bounds.astype(np.min_scalar_type(bounds[-1]))
        self._stretches.append(_Stretch(reader, first, small))
        self._starts.append(self._starts[-1] + count)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Sample:
        stretch, number = locate(self._starts, index, "sample")
        reader, first, bounds = self._stretches[stretch]
        if reader is None:
            assert self._copy
            start, stop = bounds[number : number + 2].tolist()
            return decode_record(self._copy.peek(first + start, stop - start)[U32.size :])
        record = int(bounds.searchsorted(bounds.dtype.type(number), "right")) - 1
        number -= int(bounds[record])
        fields = self._inputs.readers[reader].tensors(first + record, self._inputs.fields)
        return tuple(
            t.slice(number, number + 1) for t in fields.values() if isinstance(t, LoDTensor)
        )

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))


def _stack(values: Sequence[Any]) -> Array | Padded:
    if not isinstance(values[0], LoDTensor):
        try:
            return np.stack(values)
        except ValueError as error:
            raise DataError(f"cannot stack the values: {error}") from None
    joined = LoDTensor.join(list(values))
    return joined.to_padded() if joined.lod else joined.data


def collate(samples: Sequence[Sequence[Any]]) -> tuple[Array | Padded, ...]:
    """Join samples, or whole records, into a batch: a `collate_fn` for a `DataLoader`.

    A field with a LoD becomes `(padded, lengths)`, as from `LoDTensor.to_padded`, and any other
    one array. Plain arrays and numbers that a wrapping dataset has added are stacked.
    """
    if not len(samples):
        raise UsageError("there are no samples to collate")
    if len(counts := sorted(set(map(len, samples)))) > 1:
        raise DataError(f"cannot collate samples of {counts[0]} and of {counts[1]} fields")
    batch = []
    for number, values in enumerate(zip(*samples, strict=True)):
        try:
            batch.append(_stack(values))
        except DataError as error:
            raise error.at(field=f"f{number}") from None
    return tuple(batch)

"""Runs a job whose results are as large as the data, on whichever workers suit it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs, Plan, raise_error
from lodtool.formats.reader import Done, Reader
from lodtool.formats.recordio import RecordIOReader
from lodtool.storage.parcels import Dock, Parcel
from lodtool.wire.chunks import Chunk

T = TypeVar("T")
# Stored bytes.
_SMALL_RECORD = 2048
_DATASETS = ("recordio", "jsonl", "parquet", "arrow")


def holds_model(readers: Iterable[Reader]) -> bool:
    """Whether the inputs are weights: named variables, which are read only when asked for."""
    return all(reader.format not in _DATASETS for reader in readers)


def _holds_the_gil(reader: Reader, parses: bool) -> bool:
    """Whether reading is mostly Python and short NumPy calls, rather than codecs and copies."""
    if parses and isinstance(reader, RecordIOReader):
        chunk = next(iter(reader.walk()), None)
        return isinstance(chunk, Chunk) and chunk.size < chunk.records * _SMALL_RECORD
    return reader.format == "jsonl"


def hand_over(
    inputs: Inputs, job: Callable[[Batch], T], plan: Plan, parses: bool = True
) -> Iterator[tuple[Reader, Done[T]]]:
    """`Inputs.map`, for a job whose results are as large as the data.

    Threads hand those over for nothing, so processes are used only where the GIL would bind.
    """
    # A model's variables are read after the job, so they stay in this process and in the spool.
    local = any(holds_model([reader]) for reader in inputs.readers)
    ends = inputs.readers[0], inputs.readers[-1]
    may_fork = inputs.workers.jobs > 1 and sys.platform == "linux" and not local
    threads = not (may_fork and any(_holds_the_gil(reader, parses) for reader in ends))
    job_there = partial(_parcel, job, None if threads else Dock(inputs.workers.jobs))
    for reader, event in inputs.events(job_there, plan, threads=threads, again=local):
        if isinstance(event, Done):
            yield reader, Done(event.place, event.value.value)
        else:
            raise_error(reader, event)


def _parcel(job: Callable[[Batch], T], dock: Dock | None, batch: Batch) -> Parcel[T]:
    return Parcel(job(batch), dock)

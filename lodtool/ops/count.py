from typing import Unpack

from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs, Paths, Settings
from lodtool.formats.reader import LARGE_SPAN
from lodtool.formats.recordio import RecordIOReader


def count(paths: Paths, *, samples: bool = False, **settings: Unpack[Settings]) -> int:
    """The number of records, from headers alone, or the number of `samples`."""
    with Inputs(paths, **settings) as inputs:
        if samples:
            return sum(done.value for done in inputs.map(count_samples, inputs.plan(LARGE_SPAN)))
        return sum(
            reader.count(release=True) if isinstance(reader, RecordIOReader) else reader.count()
            for reader in inputs.readers
        )


def count_samples(batch: Batch) -> int:
    return sum(int(block.samples().sum()) for block in batch.blocks())

import multiprocessing
import operator
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import LoDTensor
from lodtool.wire import blocks
from lodtool.wire.chunks import LAYOUTS

from . import reference
from .support import CORPUS, case_id, cases, datasets, sentences


@given(datasets(), st.sampled_from(list(LAYOUTS.values())))
def test_write_then_read(records, layout):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a")
        with lodtool.Writer(path, dialect=layout.dialect, compression=layout.codec) as out:
            for record in records:
                out.write(record)
        with lodtool.open(path) as dataset:
            assert list(dataset) == dataset[:] == records
            assert (len(dataset), dataset[-1]) == (len(records), records[-1])
        assert lodtool.inspect(path)[0].dialect == layout.dialect
        if layout.dialect == "fluid":
            assert reference.read(path) == [reference.record(*record) for record in records]


@pytest.mark.parametrize("case", cases("valid"), ids=case_id)
def test_paddles_records_come_back_byte_for_byte(case, tmp_path):
    path = CORPUS / case["file"]
    with lodtool.open(path) as dataset, lodtool.Writer(tmp_path / "a") as out:
        assert list(dataset) == dataset[::-1][::-1]
        for record in dataset:
            out.write(record)
    assert reference.read(tmp_path / "a") == reference.read(path)


@pytest.mark.parametrize(
    "case", [c for c in cases("unusual", "dialect") if "source" in c], ids=case_id
)
def test_other_layouts_hold_the_same_records(case):
    with lodtool.open(CORPUS / case["file"]) as one, lodtool.open(CORPUS / case["source"]) as other:
        assert list(one) == one[:] == list(other)


@pytest.mark.parametrize("name", ["go_none", "elasticdl_none"])
def test_foreign_headers_are_written_as_their_writers_do(name, tmp_path):
    path = CORPUS / f"dialects/{name}.recordio"
    first = lodtool.inspect(path, chunks=True)[0].chunk_list[0]
    with lodtool.Writer(tmp_path / "a", dialect=first.layout.dialect, compression="none") as out:
        for record in list(lodtool.open(path).raw())[: first.records]:
            out.write_raw(record)
    assert (tmp_path / "a").read_bytes() == path.read_bytes()[: first.stop]


def test_arrays_are_aligned_writable_and_kept(tmp_path):
    records = sentences(3000, longest=200)
    path = reference.write(tmp_path / "a", [reference.record(*record) for record in records])
    with lodtool.open([path, path]) as dataset:
        kept = [*dataset, dataset[3001]]
    assert kept == [*records, *records, records[1]]
    assert all(t.data.flags.aligned and t.data.flags.writeable for record in kept for t in record)


def test_random_access_inflates_only_what_it_needs(tmp_path, monkeypatch):
    records = [(LoDTensor(np.full(50_000, number)),) for number in range(20)]
    dataset = lodtool.open(reference.write(tmp_path / "a", [reference.record(*r) for r in records]))
    checked, checksum = [], blocks.masked_crc32c
    monkeypatch.setattr(blocks, "masked_crc32c", lambda data: checked.append(1) or checksum(data))
    assert dataset[18] == records[18]
    assert len(checked) <= 19 + 14  # Of 245: one for each length before it, and its own.
    with pytest.raises(IndexError):
        dataset[20]


def test_a_dataset_travels_to_a_spawned_process():
    with lodtool.open(CORPUS / "valid/sentences.recordio") as dataset:
        expected = dataset[200]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(operator.getitem, (dataset, 200)) == expected


def test_damage_stops_iteration_after_the_good_records():
    seen = []
    with pytest.raises(lodtool.DataError, match="chunk 0 at byte 0, record 9") as caught:
        seen.extend(lodtool.open(CORPUS / "invalid/tensor_version.recordio"))
    assert (len(seen), caught.value.rule) == (9, "tensor")


def test_the_writer_refuses_an_invalid_lod_and_leaves_nothing(tmp_path):
    with (
        pytest.raises(lodtool.DataError, match="record 1, field f0"),
        lodtool.Writer(tmp_path / "a") as out,
    ):
        out.write([np.arange(3)])
        out.write([LoDTensor(np.arange(3), [[0, 4]])])
    assert not list(tmp_path.iterdir())


def test_the_writer_copies_its_input_and_closes_chunks(tmp_path):
    values = np.zeros((2, 2), ">i4").T
    with lodtool.Writer(tmp_path / "a") as out:
        for _ in range(2500):
            out.write(values)
            values[0, 1] += 1
    assert [c.records for c in lodtool.inspect(tmp_path / "a", chunks=True)[0].chunk_list] == [
        1000,
        1000,
        500,
    ]
    assert lodtool.open(tmp_path / "a")[2499][0].data.tolist() == [[0, 2499], [0, 0]]
    with pytest.raises(lodtool.UsageError, match="exists"):
        lodtool.Writer(tmp_path / "a")

"""`Dataset.samples`, `collate`, and a LoDTensor among other libraries' arrays."""

import gc
import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, UsageError
from lodtool.ops import samples as samples_module
from tests import reference
from tests.support import CORPUS, FIELD_TYPES, random_tensor, sentences


def one_by_one(records):
    return [tuple(t.slice(n, n + 1) for t in r) for r in records for n in range(r[0].samples)]


def store(path, records):
    return reference.write(path, [reference.record(*record) for record in records], per_chunk=5)


@pytest.fixture
def spool(tmp_path):
    (tmp_path / "spool").mkdir()
    return tmp_path / "spool"


@pytest.mark.parametrize("suffix", ["recordio", "parquet", "arrow", "jsonl"])
def test_samples_of_any_format(suffix, tmp_path, spool):
    records = sentences(12) + sentences(3, seed=1, batch=300, longest=3)
    path = tmp_path / f"b.{suffix}"
    lodtool.convert(store(tmp_path / "a.recordio", records), path)
    with lodtool.open([path, tmp_path / "a.recordio"], temp_dir=spool) as dataset:
        samples, wanted = dataset.samples(), one_by_one(records) * 2
        assert len(samples) == len(wanted) and list(samples) == wanted
        assert samples[-1] == samples[np.int64(len(wanted) - 1)] == wanted[-1]
        assert samples[0][0].data.flags.writeable
        with pytest.raises(IndexError, match="there is no sample"):
            samples[len(wanted)]
        assert len(list(spool.iterdir())) == (suffix != "recordio")
        copy = pickle.loads(pickle.dumps(samples))
        assert copy[5] == wanted[5]
        del copy
        assert samples[5] == wanted[5]
        del samples
        gc.collect()
        assert not list(spool.iterdir())


@pytest.mark.parametrize("in_place", [1 << 19, 0])
def test_empty_records_and_empty_samples(in_place, tmp_path, monkeypatch):
    monkeypatch.setattr(samples_module, "_IN_PLACE_BYTES", in_place)
    deep = LoDTensor.from_lengths([1, 2, 3], [[0, 2, 0], [3, 0]])
    none, dense = LoDTensor(np.zeros((0, 2))), LoDTensor(np.eye(2))
    records = [(none,), (dense,), (none,), (none,), (deep,), (none,)]
    with lodtool.open(store(tmp_path / "a.recordio", records)) as dataset:
        samples = dataset.samples()
        assert list(samples) == one_by_one(records)
        ((padded, (outer, inner)),) = lodtool.collate([samples[2], samples[4]])
    assert (padded.shape, outer.tolist(), inner.shape) == ((2, 0, 0), [0, 0], (2, 0))


@pytest.mark.parametrize("name", ["go_gzip", "elasticdl_snappy"])
def test_other_dialects_and_picked_fields(name):
    with lodtool.open(CORPUS / "dialects" / f"{name}.recordio", fields=["f1", "f0"]) as dataset:
        assert list(dataset.samples()) == one_by_one(dataset)


@pytest.mark.parametrize(
    ("file", "words"),
    [("invalid/descending", "lod-order"), ("valid/uneven_fields", "3 samples but field f0 has 12")],
)
def test_bad_data_is_refused_before_training_starts(file, words):
    with lodtool.open(CORPUS / f"{file}.recordio") as data, pytest.raises(DataError, match=words):
        data.samples()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_read_samples_and_records(method, tmp_path):
    records = sentences(6)
    lodtool.convert(store(tmp_path / "a.recordio", records), tmp_path / "b.parquet")
    with lodtool.open([tmp_path / "a.recordio", tmp_path / "b.parquet"]) as dataset:
        samples = dataset.samples()
        assert dataset[7] == records[1]
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(samples.__getitem__, range(48)) == one_by_one(records) * 2
            assert pool.map(dataset.__getitem__, range(12)) == records * 2
        assert samples[47] == one_by_one(records)[-1]


def test_collate():
    words = LoDTensor.from_lengths([[4], [8], [15], [16], [23]], [[2, 0, 3]])
    record = (words, LoDTensor([[0], [1], [1]]))
    (padded, lengths), labels = lodtool.collate(one_by_one([record]))
    assert padded[..., 0].tolist() == [[4, 8, 0], [0, 0, 0], [15, 16, 23]]
    assert (lengths.tolist(), labels.tolist()) == ([2, 0, 3], [[0], [1], [1]])
    assert lodtool.collate([record, record])[0].lengths.tolist() == [2, 0, 3] * 2
    assert lodtool.collate([(words, 0.5), (words, 2)])[1].tolist() == [0.5, 2]


def test_collate_refuses_what_does_not_match():
    one, wide = LoDTensor([[1]]), LoDTensor([[1, 2]])
    with pytest.raises(DataError, match="field f1: cannot merge"):
        lodtool.collate([(one, one), (one, wide)])
    with pytest.raises(DataError, match="of 1 and of 2 fields"):
        lodtool.collate([(one,), (one, one)])
    with pytest.raises(UsageError):
        lodtool.collate([])


@given(FIELD_TYPES.filter(lambda field: field["levels"]), st.integers(1, 4), st.integers(0, 99))
def test_padding_holds_each_row_at_its_place_and_fill_elsewhere(field, count, seed):
    tensor = random_tensor(np.random.default_rng(seed), count, **field)
    padded, lengths = tensor.to_padded(1)
    lengths, wanted = [lengths] if len(tensor.lod) == 1 else lengths, np.ones_like(padded)
    places = [(n,) for n in range(count)]
    for offsets, found in zip(tensor.lod, lengths, strict=True):
        sizes = np.diff(offsets).tolist()
        assert [found[place] for place in places] == sizes and found.sum() == sum(sizes)
        assert padded.shape[found.ndim] == max(sizes)
        places = [(*p, n) for p, size in zip(places, sizes, strict=True) for n in range(size)]
    for place, row in zip(places, tensor.data, strict=True):
        wanted[place] = row
    assert padded.dtype == tensor.data.dtype and np.array_equal(padded, wanted)


def test_padding_refuses_an_invalid_lod_and_a_fill_that_does_not_fit():
    with pytest.raises(DataError, match="lod-height"):
        LoDTensor([1, 2], [[0, 3]]).to_padded()
    for fill in (-1, 0.5, float("nan")):
        with pytest.raises(UsageError, match="uint8"):
            LoDTensor(np.ones(2, np.uint8), [[0, 0, 2]]).to_padded(fill)


def test_a_tensor_is_an_array():
    tensor = LoDTensor(np.arange(6.0).reshape(3, 2), [[0, 1, 3]])
    assert np.shares_memory(np.asarray(tensor), tensor.data)
    assert np.shares_memory(np.from_dlpack(tensor), tensor.data)
    assert not np.shares_memory(np.array(tensor), tensor.data)
    assert np.asarray(tensor, np.int8).tolist() == [[0, 1], [2, 3], [4, 5]]
    assert LoDTensor(tensor) == tensor

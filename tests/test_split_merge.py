import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, UsageError

from . import reference
from .support import CORPUS, datasets, run, sentences

SENTENCES = CORPUS / "valid/sentences.recordio"


def store(path, records, **options):
    return reference.write(path, [reference.record(*record) for record in records], **options)


def joined(shards):
    return [record for shard in shards for record in reference.read(shard)]


@given(datasets(min_records=5), st.integers(1, 5), st.integers(1, 9), st.booleans())
def test_split_then_merge(records, parts, per_chunk, snappy):
    with tempfile.TemporaryDirectory() as folder:
        path = store(Path(folder, "a"), records, per_chunk=per_chunk, snappy=snappy)
        shards = lodtool.split(path, Path(folder, "parts"), parts=parts)
        sizes = [len(reference.read(shard)) for shard in shards]
        assert len(sizes) == parts and max(sizes) - min(sizes) <= 1
        lodtool.merge(Path(folder, "parts"), Path(folder, "b"))
        assert reference.read(Path(folder, "b")) == reference.read(path)


@given(datasets(min_samples=3))
def test_within_records_is_split_lod_tensor(records):
    records.append(tuple(tensor.slice(0, 2) for tensor in records[0]))
    cut = [list(zip(*(tensor.split(3) for tensor in record), strict=True)) for record in records]
    with tempfile.TemporaryDirectory() as folder:
        path = store(Path(folder, "a"), records, per_chunk=7)
        if not all(lodtool.lod.check(t.lod) for parts in cut for part in parts for t in part):
            with pytest.raises(DataError, match="lod-short"):
                lodtool.split(path, Path(folder, "parts"), parts=3, within_records=True)
            return
        shards = lodtool.split(path, Path(folder, "parts"), parts=3, within_records=True)
        for number, shard in enumerate(shards):
            assert list(lodtool.open(shard)) == [p[number] for p in cut if number < len(p)]
        lodtool.merge(shards, Path(folder, "b"), within_records=True)
        assert reference.read(Path(folder, "b")) == reference.read(path)


def test_only_the_last_record_may_be_short(tmp_path):
    path = store(tmp_path / "a", [*sentences(2, batch=1), *sentences(2)])
    with pytest.raises(DataError, match=r"record 0.*rebatch"):
        lodtool.split(path, tmp_path / "parts", parts=2, within_records=True)


def test_merging_within_records_needs_matching_inputs(tmp_path):
    inputs = store(tmp_path / "a", sentences(5)), store(tmp_path / "b", sentences(3))
    with pytest.raises(DataError, match="3 records"):
        lodtool.merge(inputs, tmp_path / "c", within_records=True)


def test_by_records(tmp_path):
    shards = lodtool.split(SENTENCES, tmp_path, records=100, compression="none")
    assert [len(reference.read(shard)) for shard in shards] == [100, 100, 100, 100, 1]
    assert joined(shards) == reference.read(SENTENCES)


@pytest.mark.parametrize("size", [100, 9_000, 60_000])
def test_by_size(size, tmp_path):
    shards = lodtool.split(SENTENCES, tmp_path, size=f"{size / 1000}kB")
    assert all(os.path.getsize(s) <= size or len(reference.read(s)) == 1 for s in shards)
    assert all(os.path.getsize(shard) > 0.7 * size for shard in shards[:-1])
    assert joined(shards) == reference.read(SENTENCES)


@pytest.mark.parametrize(
    "ratio", [{"a": 33, "b": 7}, {"a": 17, "b": 1, "c": 1, "d": 21}, {"a": 20, "b": 20}]
)
def test_by_ratio(ratio, tmp_path):
    path = store(tmp_path / "in", sentences(10), per_chunk=4)
    shards = lodtool.split(path, tmp_path, ratio=ratio)
    assert shards == [str(tmp_path / name / "in-00000-of-00001.recordio") for name in ratio]
    assert [lodtool.count(shard, samples=True) for shard in shards] == list(ratio.values())
    assert list(lodtool.scan(shards, samples=True)) == list(lodtool.scan(path, samples=True))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"parts": 402}, DataError),
        ({"ratio": "a=1000000,b=1"}, DataError),
        ({"ratio": "../a=1,b=1"}, UsageError),
        ({"ratio": "a=1,a=2"}, UsageError),
        ({"parts": 2, "records": 2}, UsageError),
        ({"size": "big"}, UsageError),
        ({"parts": 2, "compression": "gzip"}, UsageError),
    ],
)
def test_refused_splits_leave_nothing(options, error, tmp_path):
    with pytest.raises(error):
        lodtool.split(SENTENCES, tmp_path / "parts", **options)
    assert not list(tmp_path.iterdir())


def test_force_leaves_no_stale_shard_and_spares_other_files(tmp_path):
    old = lodtool.split(SENTENCES, tmp_path, parts=5)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        lodtool.split(SENTENCES, tmp_path, parts=2)
    with pytest.raises(UsageError, match="is the input"):
        lodtool.split(old, tmp_path, parts=2, force=True)
    with pytest.raises(DataError):
        lodtool.split(
            CORPUS / "damaged/flipped_bit.recordio", tmp_path, parts=5, stem="sentences", force=True
        )
    assert joined(old) == reference.read(SENTENCES)
    new = lodtool.split(SENTENCES, tmp_path, parts=2, force=True)
    assert sorted(map(str, tmp_path.iterdir())) == [str(tmp_path / "notes.txt"), *new]


def test_folders(tmp_path):
    shards, notes = lodtool.split(SENTENCES, tmp_path, parts=3), []
    (tmp_path / "README").write_text("hello")
    (tmp_path / ".hidden").write_bytes(SENTENCES.read_bytes())
    assert lodtool.count(tmp_path, notify=notes.append) == lodtool.count(tmp_path / "*-of-*") == 401
    assert len(notes) == 1 and "README" in notes[0]
    Path(shards[1]).write_bytes(b"overwritten")
    with pytest.raises(DataError, match="00001-of"):
        lodtool.count(tmp_path)
    os.unlink(shards[1])
    with pytest.raises(DataError, match="missing"):
        lodtool.count(tmp_path)


def test_mixed_schemas_need_permission(tmp_path):
    inputs = SENTENCES, store(tmp_path / "a", [(LoDTensor([1.0]),)])
    with pytest.raises(DataError, match="--allow-mixed"):
        lodtool.merge(inputs, tmp_path / "b")
    assert lodtool.merge(inputs, tmp_path / "b", allow_mixed=True).records == 402


def test_jobs_and_pipes_do_not_change_the_bytes(tmp_path):
    path = store(tmp_path / "a", sentences(700, longest=900), snappy=False, per_chunk=400)
    command = ("merge", "--compression", "snappy", "-o", "-")
    piped = run(*command, "-", "-j", 3, "--temp-dir", tmp_path, stdin=path.read_bytes()).stdout
    assert piped == run(*command, path, "-j", 1).stdout
    assert list(tmp_path.iterdir()) == [path]
    path.with_name("b").write_bytes(piped)
    assert reference.read(path.with_name("b")) == reference.read(path)

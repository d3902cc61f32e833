"""A real Dask scheduler with two worker processes, against the local pool."""

import os
import signal
from pathlib import Path

import pytest

import lodtool

from . import reference, servers
from .support import CORPUS, run, sentences


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("distributed")
    with servers.dask_cluster() as client:
        yield client


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    records = [reference.record(*record) for record in sentences(900, longest=1500)]
    reference.write(folder / "a.recordio", records[:500])
    reference.write(folder / "b.recordio", records[500:700], snappy=False)
    reference.write(folder / "c.recordio", records[700:], per_chunk=7)
    return folder


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def test_validate_and_stats(client, shards):
    inputs = [shards, CORPUS / "damaged", CORPUS / "invalid", CORPUS / "params/proto"]
    assert lodtool.validate(inputs, scheduler=client) == lodtool.validate(inputs)
    assert lodtool.stats(shards, scheduler=client).to_json() == lodtool.stats(shards).to_json()
    assert (
        run("validate", shards, "--scheduler", client.scheduler.address).out
        == run("validate", shards).out
    )


@pytest.mark.parametrize(
    "way",
    [
        {"parts": 4},
        {"records": 350},
        {"size": "2MB"},
        {"ratio": "a=3,b=1"},
        {"parts": 2, "within_records": True},
    ],
    ids=str,
)
def test_split(way, client, shards, tmp_path):
    there = lodtool.split(shards, tmp_path / "there", scheduler=client, **way)
    assert len(there) == len(lodtool.split(shards, tmp_path / "here", **way))
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_convert(client, shards, tmp_path):
    for place, scheduler in (("there", client), ("here", None)):
        lodtool.convert(shards, f"{tmp_path / place}/", to="parquet", scheduler=scheduler)
        lodtool.convert(shards, tmp_path / place / "all.arrow", scheduler=scheduler)
    assert sorted(contents(tmp_path / "here")) == [
        "a.parquet",
        "all.arrow",
        "b.parquet",
        "c.parquet",
    ]
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_errors_keep_their_place(client, tmp_path):
    with pytest.raises(lodtool.DataError, match="chunk 1 at byte 53979"):
        lodtool.split(CORPUS / "damaged/flipped_bit.recordio", tmp_path, parts=1, scheduler=client)
    assert not list(tmp_path.iterdir())


def test_a_killed_worker_changes_nothing(client, shards, tmp_path):
    victims = list(client.run(os.getpid).values())[:1]

    def kill_one(done, total):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    lodtool.split(shards, tmp_path / "there", parts=30, scheduler=client, progress=kill_one)
    lodtool.split(shards, tmp_path / "here", parts=30)
    assert not victims and contents(tmp_path / "there") == contents(tmp_path / "here")


def test_resume_skips_what_is_finished(shards, tmp_path):
    lodtool.convert(shards, tmp_path, to="recordio")
    whole = contents(tmp_path)
    (tmp_path / "b.recordio").rename(tmp_path / ".b.recordio.0123456789ab.tmp")
    with pytest.raises(lodtool.UsageError, match="--force"):
        lodtool.convert(shards, tmp_path, to="recordio")
    assert lodtool.convert(shards, tmp_path, to="recordio", resume=True).records == 200
    assert contents(tmp_path) == whole
    with pytest.raises(lodtool.UsageError, match="is the input"):
        lodtool.convert(shards, shards, to="recordio", force=True)


def test_many_shards_need_few_open_files(tmp_path):
    resource = pytest.importorskip("resource")
    data = (CORPUS / "valid/two_level_batch.recordio").read_bytes()
    for number in range(300):
        (tmp_path / f"{number}.recordio").write_bytes(data)
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))}
    assert run("validate", tmp_path, "-j", 2, **few).out == "300 inputs, 300 records: all valid\n"
    assert "299 more like it" in run("inspect", tmp_path, **few).out
    assert run("merge", tmp_path, "-o", "-", **few).stdout == data * 300

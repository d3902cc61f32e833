"""URLs. The S3 tests need SeaweedFS's `weed` on PATH or in LODTOOL_TEST_WEED."""

import os
import subprocess

import numpy as np
import pytest

import lodtool
from lodtool import UsageError

from . import reference, servers
from .support import COMMAND, CORPUS, run, sentences

pytest.importorskip("fsspec")
SENTENCES = CORPUS / "valid/sentences.recordio"


def noise(count, size):
    rng = np.random.default_rng(0)
    return [
        reference.record(reference.tensor(rng.integers(256, size=size, dtype="u1")))
        for _ in range(count)
    ]


def findings(reports):
    return [{**report.to_json(), "path": None} for report in reports]


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr("lodtool.storage.store.RETRY_WAITS", (0, 0))
    with servers.web_server() as server:
        server.files["/a"] = SENTENCES.read_bytes()
        yield server


@pytest.mark.parametrize("ranges", [True, False])
def test_http_with_and_without_ranges(ranges, web):
    web.ranges = ranges
    assert list(lodtool.open(f"{web.url}/a?version=2").raw()) == reference.read(SENTENCES)


def test_a_look_fetches_little(web):
    web.files["/large"] = reference.chunk(noise(500, 40_000)) * 5
    assert lodtool.inspect(f"{web.url}/large")[0].records == 2500
    assert len(list(lodtool.scan(f"{web.url}/large", records=slice(1001, 1002)))) == 1
    assert sum(web.served) < len(web.files["/large"]) / 10


def test_a_walk_over_small_chunks_takes_few_requests(web):
    web.files["/small"] = reference.chunk(noise(2, 5000)) * 3000
    assert lodtool.validate(f"{web.url}/small")[0].records == 6000
    assert len(web.served) < 20 and sum(web.served) < 1.1 * len(web.files["/small"])


def test_a_dropped_connection_is_retried_or_reported(web):
    web.drops = 1
    assert lodtool.validate(f"{web.url}/a")[0].valid
    for web.ranges in (True, False):
        web.drops = 100
        with pytest.raises(UsageError, match="cannot read"):
            lodtool.validate(f"{web.url}/a")


def test_credentials_never_appear(web):
    base = web.url.replace("//", "//user:hunter2@")
    assert "hunter2" not in run("validate", "--json", f"{base}/a?signature=hunter2").out
    command = [*COMMAND, "count", "--debug", f"{base}/missing?signature=hunter2"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 2 and b"hunter2" not in done.stderr


def test_a_file_system_with_no_atomic_upload():
    import fsspec

    shards = lodtool.split(SENTENCES, "memory://set", parts=2)
    with pytest.raises(lodtool.DataError):
        lodtool.merge(CORPUS / "damaged/flipped_bit.recordio", "memory://set/bad")
    assert len(fsspec.filesystem("memory").ls("/set")) == 2
    assert list(lodtool.open(shards).raw()) == reference.read(SENTENCES)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not servers.find_seaweed():
        pytest.skip("SeaweedFS is not installed")
    server = servers.S3(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def test_s3_gives_the_local_findings(s3):
    files = sorted(
        [*CORPUS.glob("damaged/*"), *CORPUS.glob("invalid/*")], key=lambda path: path.name
    )
    for path in files:
        s3.fs.pipe(f"data/faulty/{path.name}", path.read_bytes())
    expected = findings(lodtool.validate(files))
    assert findings(lodtool.validate("s3://data/faulty")) == expected
    assert findings(lodtool.validate("s3://data/faulty/*.recordio")) == expected


def test_s3_gives_the_local_bytes(s3, tmp_path):
    path = reference.write(tmp_path / "a.recordio", noise(400, 100_000), per_chunk=300)
    lodtool.merge(path, "s3://data/a.recordio")
    assert s3.fs.cat("data/a.recordio") == path.read_bytes()
    lodtool.split("s3://data/a.recordio", "s3://data/parts", parts=5)
    remote = lodtool.split("s3://data/a.recordio", "s3://data/parts", parts=3, force=True)
    assert [f"s3://{name}" for name in s3.fs.ls("data/parts")] == remote
    for url, local in zip(remote, lodtool.split(path, tmp_path / "parts", parts=3), strict=True):
        with open(local, "rb") as shard:
            assert s3.fs.cat(url) == shard.read()
    lodtool.convert(SENTENCES, "s3://data/a.parquet")
    lodtool.convert("s3://data/a.parquet", tmp_path / "back.recordio")
    assert reference.read(tmp_path / "back.recordio") == reference.read(SENTENCES)


def test_a_model_on_s3_finds_its_program(s3):
    for path in (CORPUS / "params/proto").iterdir():
        s3.fs.pipe(f"data/model/{path.name}", path.read_bytes())
    assert "conv2d_0.w_0" in lodtool.open("s3://data/model/model.pdiparams").names


def test_s3_outputs_are_guarded(s3):
    lodtool.merge(SENTENCES, "s3://data/only")
    with pytest.raises(UsageError, match="--force"):
        lodtool.merge(SENTENCES, "s3://data/only")
    with pytest.raises(UsageError, match="is an input"):
        lodtool.merge("s3://data/only", "s3a://data/only", force=True)
    with pytest.raises(lodtool.DataError):
        lodtool.merge(CORPUS / "damaged/flipped_bit.recordio", "s3://data/only", force=True)
    assert s3.fs.cat("data/only") == SENTENCES.read_bytes()
    assert "no such file" in run("count", "s3://data/absent", code=2).err
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "hunter2"}
    assert "hunter2" not in run("count", "s3://data/only", code=2, env=wrong).err


def test_a_cluster_reads_and_writes_s3_itself(s3, tmp_path):
    pytest.importorskip("distributed")
    path = reference.write(
        tmp_path / "a", [reference.record(*r) for r in sentences(500)], per_chunk=70
    )
    lodtool.merge(path, "s3://data/in/a")
    with servers.dask_cluster() as client:
        assert lodtool.validate("s3://data/in", scheduler=client)[0].records == 500
        shards = lodtool.split("s3://data/in", "s3://data/out", parts=3, scheduler=client)
    assert list(lodtool.open(shards).raw()) == reference.read(path)


def test_a_server_that_stops_leaves_no_partial_object(s3):
    environment = os.environ | {"AWS_MAX_ATTEMPTS": "1"}
    command = [*COMMAND, "merge", "-", "-o", "s3://data/partial"]
    chunk = reference.chunk(noise(10, 100_000))
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as merge:
        merge.stdin.write(chunk * 60)
        s3.stop()
        said = merge.communicate(chunk * 40, timeout=300)[1].decode()
    assert merge.returncode == 2 and "s3://data/partial: cannot write" in said
    s3.start()
    assert not s3.fs.exists("data/partial")

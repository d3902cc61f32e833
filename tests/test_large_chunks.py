"""Chunks that several workers share, with the spans made small so that there are many seams."""

from pathlib import Path

import numpy as np
import pytest

import lodtool
from lodtool.formats.inputs import Inputs
from lodtool.formats.recordio_out import RecordIOSink
from lodtool.storage import feed, parts, spans
from lodtool.wire.chunks import Layout, encode_chunk
from lodtool.wire.records import Records

from . import reference
from .support import run, sentences

SPAN = 40_000
RNG = np.random.default_rng(0)


def blob(size):
    return reference.record(reference.tensor(RNG.integers(256, size=size, dtype="uint8")))


SMALL = [reference.record(*record) for record in sentences(1500)]
# Each of these holds whole framed records, for a guess to fall for.
DECOYS = [
    reference.record(reference.tensor(np.frombuffer(reference.framed([blob(90)] * 300), "uint8")))
    for _ in range(12)
]
SHAPES = {
    "small": SMALL,
    "large": [blob(size) for size in (10, 300_000, 32768 - 36, 5, 70_000, 0, 150_000)],
    "on block edges": [blob(32768 - 34)] * 9,
    "decoys": DECOYS,
    "not tensors": [RNG.bytes(size) for size in RNG.integers(0, 900, 700)],
}


def copy_records(batch):
    return list(map(bytes, batch.records()))


def read(path, jobs=1, records=None):
    found = []
    with Inputs(path, jobs=jobs) as inputs:
        for done in inputs.map(copy_records, inputs.plan(SPAN, records)):
            assert done.place.record == len(found) + (records.start if records else 0)
            found += done.value
    return found


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for module in (feed, parts, spans):
        monkeypatch.setattr(module, "WINDOW_BYTES", 50_000)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", [{}, {"snappy": False}, {"block": 5000}], ids=str)
def test_parts_join_up(shape, layout, tmp_path):
    records = SHAPES[shape]
    path = reference.write(tmp_path / "a", records, per_chunk=10**6, **layout)
    assert read(path) == read(path, jobs=2) == records
    assert read(path, records=slice(2, 6)) == records[2:6]


@pytest.mark.parametrize("snappy", [True, False])
def test_long_parts_are_read_and_summed_in_pieces(snappy, tmp_path, monkeypatch):
    monkeypatch.setattr("lodtool.formats.recordio.LARGE_SPAN", 100_000)
    records = [blob(size) for size in RNG.integers(0, 90_000, 300)]
    path = reference.write(tmp_path / "a", records, per_chunk=10**6, snappy=snappy)
    with Inputs(path) as inputs:
        plan = [(inputs.readers[0], span) for span in inputs.readers[0].skim()]
        assert plan[0][1].size > 3 * plan[-2][1].size
        assert [one for done in inputs.map(copy_records, plan) for one in done.value] == records
    data = bytearray(path.read_bytes())
    data[500_000] ^= 1
    path.write_bytes(data)
    assert lodtool.validate(path)[0].totals == {"checksum": 1}


def test_guesses_are_right_for_ordinary_records(tmp_path, monkeypatch):
    verdicts, accepts = [], parts.Seams.accepts
    monkeypatch.setattr(
        parts.Seams, "accepts", lambda *a: verdicts.append(accepts(*a)) or verdicts[-1]
    )
    read(reference.write(tmp_path / "a", SMALL, per_chunk=10**6))
    assert len(verdicts) > 3 and all(verdicts)


@pytest.mark.parametrize("snappy", [True, False])
@pytest.mark.parametrize(
    ("change", "rule"), [("flip", "checksum"), ("count", "framing"), ("cut", "framing")]
)
def test_faults(snappy, change, rule, tmp_path):
    payload = reference.framed(SMALL)[: -9 if change == "cut" else None]
    stored = reference.snappy_stream(payload) if snappy else payload
    data = bytearray(reference.sealed(stored, len(SMALL) + (change == "count"), snappy))
    data[len(data) // 2] ^= change == "flip"
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(lodtool.DataError) as caught:
        read(tmp_path / "a")
    assert (caught.value.rule, caught.value.location.chunk) == (rule, 0)


@pytest.fixture
def six_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("lodtool.formats.recordio_out.SMALL_SPAN", SPAN)
    records = [blob(size) for size in RNG.integers(5000, 20_000, 60)]
    return reference.write(tmp_path / "a", records, per_chunk=10), records


@pytest.mark.parametrize("ahead", [2, 4096])
@pytest.mark.parametrize("way", [{"parts": 4}, {"records": 7}, {"size": 100_000}], ids=str)
def test_chunks_are_cut_alike_by_any_workers(way, ahead, six_chunks, tmp_path, monkeypatch):
    monkeypatch.setattr("lodtool.formats.dicing._AHEAD", ahead)
    path, records = six_chunks
    one, two = (lodtool.split([path, path], tmp_path / str(n), jobs=n, **way) for n in (1, 2))
    assert [record for shard in two for record in reference.read(shard)] == records * 2
    assert [Path(shard).read_bytes() for shard in one] == [Path(s).read_bytes() for s in two]


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("damaged", [(0, 1, 4), (1, 4), (4,)], ids=str)
def test_split_names_the_first_damaged_chunk(damaged, jobs, six_chunks, tmp_path):
    path, _ = six_chunks
    data = bytearray(path.read_bytes())
    with Inputs(path) as inputs:
        for number in damaged:
            data[inputs.readers[0].chunks()[number].stop - 100] ^= 1
    path.write_bytes(data)
    # Four parts cut chunks 1 and 4.
    with pytest.raises(lodtool.DataError) as caught:
        lodtool.split(path, tmp_path / "parts", parts=4, jobs=jobs)
    assert (caught.value.rule, caught.value.location.chunk) == ("checksum", damaged[0])
    assert not (tmp_path / "parts").exists()


def test_a_large_chunk_is_copied_cut_and_checked(tmp_path):
    records = [blob(200_000) if number % 9 == 0 else one for number, one in enumerate(SMALL[:300])]
    bad = reference.record(reference.tensor([1], [[0, 2]]))
    path = reference.write(tmp_path / "a", [*records, bad], per_chunk=10**6)
    assert path.stat().st_size > 6 << 20
    assert [f.location.record for f in lodtool.validate(path)[0].findings] == [1, 300, 300]
    lodtool.merge(path, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()
    shards = lodtool.split(path, tmp_path / "parts", parts=3)
    assert [one for shard in shards for one in reference.read(shard)] == [*records, bad]

    data = bytearray(path.read_bytes())
    data[-100_000] ^= 1
    path.write_bytes(data)
    assert lodtool.validate(path, quick=True)[0].totals == {"checksum": 1}
    with pytest.raises(lodtool.DataError, match="checksum"):
        lodtool.merge(path, tmp_path / "bad")
    with pytest.raises(lodtool.DataError, match="checksum"):
        lodtool.split(path, tmp_path / "bad", parts=3)
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize("dialect", ["fluid", "elasticdl"])
def test_compressing_never_seals_bytes_that_fail_their_checksum(dialect, tmp_path):
    path = tmp_path / "a"
    layout = Layout(dialect, "none")
    path.write_bytes(data := encode_chunk(Records.join([blob(100_000)] * 60), layout))
    lodtool.merge(path, tmp_path / "good", compression="snappy")
    assert lodtool.diff(path, tmp_path / "good").equal

    data[1000] ^= 1
    path.write_bytes(data)
    with pytest.raises(lodtool.DataError, match="checksum"):
        lodtool.merge(path, tmp_path / "bad", compression="snappy")
    with pytest.raises(lodtool.DataError, match="checksum"):
        lodtool.split(path, tmp_path / "bad", parts=3, compression="snappy")
    assert not (tmp_path / "bad").exists()
    piped = run("merge", path, "--compression", "snappy", "-o", "-", code=1)
    assert piped.stdout == RecordIOSink.unfinished

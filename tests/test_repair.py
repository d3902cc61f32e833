import json

import numpy as np
import pytest

import lodtool
from lodtool.wire.chunks import LAYOUTS, Layout, encode_chunk
from lodtool.wire.records import Records

from . import reference
from .support import CORPUS, case_id, cases, run, sentences

RNG = np.random.default_rng(0)


def blob(data):
    return reference.record(reference.tensor(np.frombuffer(data, "uint8")))


def encoded(records):
    return [reference.record(*record) for record in records]


def is_subsequence(kept, original):
    remaining = iter(original)
    return all(record in remaining for record in kept)


@pytest.fixture
def repair(tmp_path):
    """Returns the report, and the records that were saved."""

    def repair(data, **options):
        (tmp_path / "in").write_bytes(data)
        (tmp_path / "out").unlink(missing_ok=True)
        report = lodtool.repair(tmp_path / "in", tmp_path / "out", jobs=1, **options)
        assert (tmp_path / "out").exists() == bool(report.records)
        kept = list(lodtool.open(tmp_path / "out").raw()) if report.records else []
        assert len(kept) == report.records
        return report, kept

    return repair


@pytest.fixture
def no_sync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("case", cases("damaged"), ids=case_id)
def test_corpus(case, repair):
    original = reference.read(CORPUS / case["source"])
    report, kept = repair((CORPUS / case["file"]).read_bytes())
    first, stop = case["may_lose"]
    assert is_subsequence(kept, original) and is_subsequence(
        original[:first] + original[stop:], kept
    )
    if "cut_in_magic" not in case["file"]:
        assert (report.saved == "all") == (kept == original)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids="-".join)
def test_every_cut_and_every_flipped_bit(layout, repair, tmp_path, no_sync):
    decoy = encode_chunk(Records.join([blob(b"decoy")]), layout)
    groups = [
        encoded(sentences(2, batch=1, longest=2)),
        [blob(RNG.bytes(9) + decoy)],
        [blob(b"end")],
    ]
    parts = [encode_chunk(Records.join(group), layout) for group in groups]
    data, original = b"".join(parts), [record for group in groups for record in group]
    boundaries = np.cumsum([len(part) for part in parts]).tolist()
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for changed in (data[:at], flipped):
            report, kept = repair(changed)
            assert is_subsequence(kept, original), at
            if changed is flipped:
                assert (report.saved == "all") == (kept == original), at
                hit = np.searchsorted(boundaries, at, "right")
                assert is_subsequence(
                    [r for g in groups if g is not groups[hit] for r in g], kept
                ), at
            else:
                assert report.saved != "all" or at in boundaries, at
            if lodtool.validate(tmp_path / "in", jobs=1)[0].valid:
                unchanged = list(lodtool.open(tmp_path / "in").raw()) == original
                assert unchanged if changed is flipped else at in boundaries, at


def touching(records, start, stop):
    """The numbers of the records that have a byte in `start:stop` of the payload."""
    bounds = np.cumsum([0, *(4 + len(record) for record in records)])
    return set(np.flatnonzero((bounds[:-1] < stop) & (bounds[1:] > start)).tolist())


def block_offsets(chunk):
    offsets = [27]
    while offsets[-1] < len(chunk):
        offsets.append(offsets[-1] + 7 + int.from_bytes(chunk[offsets[-1] + 1 :][:2], "big"))
    return offsets


@pytest.mark.parametrize("longest", [40, 4000])
def test_a_flipped_bit_costs_one_block(longest, repair, no_sync):
    records = encoded(sentences(20_000 // longest + 10, longest=longest))
    chunk = reference.chunk(records)
    offsets = block_offsets(chunk)
    for block in (0, 3, len(offsets) - 2):
        inside = RNG.integers(7, offsets[block + 1] - offsets[block], 8).tolist()
        for at in [0, 1, 2, 4, 7, 9, *inside]:
            data = bytearray(chunk)
            data[offsets[block] + at] ^= 1 << at % 7
            report, kept = repair(data)
            lost = touching(records, block * 32768, (block + 1) * 32768)
            if kept != records:  # A copy can be changed into another that gives the same bytes.
                assert kept == [one for n, one in enumerate(records) if n not in lost], (block, at)
                assert report.damage[0].record_range == (min(lost), max(lost) + 1)
                assert report.lost_records == len(lost)


@pytest.mark.parametrize("snappy", [True, False])
@pytest.mark.parametrize("decoy", ["record", "records", "chunk", "snappy chunk"])
def test_what_a_tensor_holds_is_never_a_record(decoy, snappy, repair, no_sync):
    def inner():
        fakes = [blob(RNG.bytes(300)) for _ in range(1 if decoy == "record" else 5)]
        return (
            reference.chunk(fakes, "snappy" in decoy)
            if "chunk" in decoy
            else reference.framed(fakes)
        )

    records = [blob(RNG.bytes(RNG.integers(5000, 20_000)) + inner()) for _ in range(20)]
    data = reference.chunk(records[:15], snappy) + reference.chunk(records[15:], snappy)
    saved = 0
    for trial in range(60):
        at = [0, 16, 27, 32802][trial] if trial < 4 else RNG.integers(len(data))
        size = 4096 if trial % 2 == 0 else 1
        damaged = (
            data[:at] + bytes(byte ^ 0x55 for byte in data[at : at + size]) + data[at + size :]
        )
        for changed in (damaged, data[:at]):
            _, kept = repair(changed)
            assert is_subsequence(kept, records), (at, size)
            saved += len(kept)
    assert saved > 60 * (16 if snappy else 6)


@pytest.mark.parametrize("snappy", [True, False])
def test_a_chunk_that_changed_its_length_does_not_expose_its_decoys(snappy, repair, no_sync):
    records = [blob(RNG.bytes(4000) + reference.chunk([blob(RNG.bytes(99))])) for _ in range(40)]
    data = reference.chunk(records[:20], snappy) + reference.chunk(records[20:], snappy)
    for at in range(1000, 60_000, 7000):
        for changed in (data[:at] + b"abc" + data[at:], data[:at] + data[at + 512 :]):
            kept = repair(changed)[1]
            assert is_subsequence(kept, records) and kept[-20:] == records[20:]


def test_records_that_are_not_tensors_resume_only_by_their_lengths(repair):
    records = [RNG.bytes(1000) for _ in range(200)]
    data = bytearray(reference.chunk(records))
    data[40_000] ^= 1
    assert len(repair(data)[1]) == 200 - len(touching(records, 32768, 65536))
    data[40_000:45_000] = b"\xff" * 5000
    assert repair(data)[1] == records[:32]


def test_go_frames_vouch_for_themselves(repair):
    data = bytearray((CORPUS / "dialects/go_many_frames.recordio").read_bytes())
    data[30_000] ^= 1
    report, kept = repair(data)
    assert is_subsequence(kept, reference.read(CORPUS / "valid/sentences.recordio"))
    assert 0 < report.lost_records == 401 - len(kept) < 65


def test_a_lost_header_and_a_cut_file_with_more_appended(repair):
    first, second = encoded(sentences(300)), encoded(sentences(5, seed=1))
    one, other = reference.chunk(first), reference.chunk(second)
    report, kept = repair(bytes(4096) + one[4096:] + other)
    assert kept == first[max(touching(first, 0, 32768)) + 1 :] + second and report.saved == "some"
    report, kept = repair(one[: block_offsets(one)[2] + 50] + other + one)
    assert kept == first[: min(touching(first, 65536, 65537))] + second + first


@pytest.mark.parametrize("layout", [("go", "gzip"), ("elasticdl", "snappy")], ids=str)
@pytest.mark.parametrize("hit", [0, 1, 2])
def test_a_compressed_chunk_with_no_header_left_is_a_loss(layout, hit, repair):
    records = [blob(RNG.bytes(200)) for _ in range(3)]
    parts = [encode_chunk(Records.join([record]), Layout(*layout)) for record in records]
    assert repair(b"".join(part + bytes(100) for part in parts))[0].saved == "all"
    parts[hit][:70] = bytes(70)
    report, kept = repair(b"".join(parts))
    assert (report.saved, kept) == ("some", records[:hit] + records[hit + 1 :])


def test_the_tail_of_a_lost_record_that_was_the_longest_is_no_record(repair):
    tail = reference.framed([blob(b"decoy")])
    records = [blob(RNG.bytes(size) + tail) for size in [9000] * 3 + [18_000] + [9000] * 12]
    data = bytearray(reference.chunk(records))
    data[27:5000] = bytes(4973)
    _, kept = repair(data)
    assert kept and is_subsequence(kept, records)


def test_unverified_records_get_a_file_of_their_own(repair, tmp_path):
    records = encoded(sentences(9))
    report, kept = repair(
        reference.chunk(records, snappy=False)[:-5], unverified=tmp_path / "maybe"
    )
    assert (kept, report.saved, report.unverified) == ([], "nothing", 8)
    assert reference.read(tmp_path / "maybe") == records[:8]
    repair(reference.chunk(records), unverified=tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_drop_invalid(repair):
    path = CORPUS / "invalid/two_faults.recordio"
    assert repair(path.read_bytes())[0].saved == "all"
    report, kept = repair(path.read_bytes(), drop_invalid=True)
    assert kept == [one for n, one in enumerate(reference.read(path)) if n not in (3, 21)]
    assert (report.saved, report.dropped_invalid) == ("some", 2)
    assert (
        len(repair((CORPUS / "dialects/go_opaque.recordio").read_bytes(), drop_invalid=True)[1])
        == 5
    )


def test_mixed_codecs_come_out_as_one(repair, tmp_path):
    repair((CORPUS / "dialects/snappy_then_uncompressed.recordio").read_bytes())
    assert len(reference.read(tmp_path / "out")) == 180


def test_exit_codes_and_report(tmp_path):
    out = ("-o", tmp_path / "out", "--force")
    run("repair", CORPUS / "damaged/garbage_between.recordio", *out)
    report = json.loads(
        run("repair", CORPUS / "damaged/flipped_bit.recordio", *out, "--json", code=3).out
    )
    assert (report["lost_records"], report["damage"][0]["record_range"]) == (29, [178, 207])
    before = (tmp_path / "out").read_bytes()
    assert "HTML" in run("repair", CORPUS / "foreign/page.recordio", *out, code=1).err
    run("repair", "-", *out, stdin=b"nothing of use", code=1)
    assert (tmp_path / "out").read_bytes() == before

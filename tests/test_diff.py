import json
import math
from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, UsageError
from lodtool.ops import compare
from lodtool.ops import diff as diffing
from tests import reference
from tests.support import CORPUS, datasets, random_tensor, run, sentences

SENTENCES = CORPUS / "valid" / "sentences.recordio"


def write(path, records, **options):
    return reference.write(path, [reference.record(*record) for record in records], **options)


@pytest.fixture
def diff(tmp_path):
    """Compare two records of one field."""

    def of(a, b, **options):
        tensors = (x if isinstance(x, LoDTensor) else LoDTensor(x) for x in (a, b))
        paths = [write(tmp_path / name, [(t,)]) for name, t in zip("ab", tensors, strict=True)]
        return lodtool.diff(*paths, **options)

    return of


@given(records=datasets(), seed=st.integers(0, 2**32), chunk=st.integers(1, 20))
def test_agrees_with_a_plain_loop(tmp_path_factory, records, seed, chunk):
    folder, rng, changed = tmp_path_factory.mktemp("diff"), np.random.default_rng(seed), []
    for record in deepcopy(records):
        changed.append(list(record))
        for number, t in enumerate(record):
            if (draw := rng.random()) < 0.15:
                shape = {"levels": len(t.lod), "dtype": t.data.dtype, "row": t.data.shape[1:]}
                changed[-1][number] = random_tensor(rng, int(rng.integers(1, 4)), **shape)
            elif draw < 0.3:
                t.data[rng.random(t.data.shape) < 0.3] = 1
    a, b = write(folder / "a", records), write(folder / "b", changed, per_chunk=chunk)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "_STEP", 1000)
        patch.setattr(diffing, "LARGE_SPAN", 20_000)
        found = lodtool.diff(a, b, limit=7, jobs=1)
    pairs = [
        (index, f"f{number}", x, y)
        for index, both in enumerate(zip(records, changed, strict=True))
        for number, (x, y) in enumerate(zip(*both, strict=True))
        if x != y
    ]
    assert [(d.index, d.field) for d in found.differences] == [pair[:2] for pair in pairs[:7]]
    assert found.differing == len({pair[0] for pair in pairs}) and found.equal == (not pairs)
    for difference, (*_, x, y) in zip(found.differences, pairs, strict=False):
        if difference.kind == "value":
            assert difference.position == np.argwhere(x.data != y.data)[0].tolist()
    assert found.fields.keys() == {pair[1] for pair in pairs}
    for name, totals in found.fields.items():
        own = [(x.data, y.data) for _, field, x, y in pairs if field == name]
        errors = [abs(x.astype(float) - y) for x, y in own if x.shape == y.shape]
        assert (totals.differing, totals.values) == (len(own), sum(map(np.count_nonzero, errors)))
        assert totals.max_abs_error == max((e.max(initial=0) for e in errors), default=0)


def test_encoding_is_not_content(tmp_path):
    lodtool.merge(SENTENCES, tmp_path / "go", dialect="go", compression="gzip")
    assert lodtool.diff(SENTENCES, tmp_path / "go").equal
    packed = CORPUS / "unusual" / "packed_dims.recordio"
    with lodtool.open(packed) as dataset:
        plain = write(tmp_path / "a", dataset)
    assert reference.read(plain) != reference.read(packed) and lodtool.diff(plain, packed).equal


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("by", ["records", "samples"])
def test_named_fields_meet_unnamed_ones(tmp_path, suffix, by):
    lodtool.convert(SENTENCES, tmp_path / f"a.{suffix}", names=["words", "label"])
    assert lodtool.diff(SENTENCES, tmp_path / f"a.{suffix}", by=by, names=["words", "label"]).equal
    # JSON Lines orders its fields by name, so there the positions do not match.
    assert lodtool.diff(SENTENCES, tmp_path / f"a.{suffix}", by=by).equal == (suffix != "jsonl")


def test_nan_equals_nan_and_nothing_else(diff):
    assert diff([math.nan, 0.0, math.inf], [-math.nan, -0.0, math.inf]).equal
    for a, b in ((math.nan, 1.0), (1.0, math.nan), (1.0, math.inf), (-math.inf, math.inf)):
        found = diff([a], [b], atol=1e9, rtol=1e9)
        assert not found.equal and found.to_json()["fields"][0]["max_abs_error"] == "Infinity"
    assert not diff([complex(math.nan, 1)], [complex(math.nan, 2)]).equal


def test_tolerances(diff):
    a, b = [1.0, 100.0], [1.5, 104.0]
    assert diff(a, b, atol=4).equal and diff(a, b, atol=0.5, rtol=0.04).equal
    found = diff(a, b, rtol=0.04)
    assert [d.position for d in found.differences] == [[0]]
    assert found.fields["f0"] == compare.FieldTotals(1, 1, 4.0, 0.5 / 1.5)
    with pytest.raises(UsageError):
        diff(a, b, atol=math.nan)


def test_large_integers_are_exact(diff):
    assert diff([2**63 - 1], [2**63 - 2]).fields["f0"].max_abs_error == 1
    assert diff([2**63 - 1], [-(2**63)]).fields["f0"].max_abs_error == 2.0**64
    assert not diff([2**53 + 1], [2.0**53], ignore_dtype=True).equal


def test_types_shapes_and_lods(diff):
    half = np.array([0.1], "float16")
    found = diff([0.1], half, atol=0.01)
    assert [d.kind for d in found.differences] == ["type"] and found.fields["f0"].max_abs_error
    assert diff([0.1], half, atol=0.01, ignore_dtype=True).equal
    assert diff([1, 2], [[1], [2]]).differences[0].kind == "type"
    assert diff([1, 2], [1]).differences[0].message == "the shape is [2] in A, [1] in B"
    (lod,) = diff(LoDTensor([1, 2], [[0, 1, 2]]), LoDTensor([1, 2], [[0, 2, 2]])).differences
    assert lod.message == "offset 1 of LoD level 0 is 1 in A, 2 in B"
    assert diff(1.5, 2.5).differences[0].describe("record").endswith("f0: 1.5 in A, 2.5 in B")


@pytest.mark.parametrize("jobs", [1, 2])
def test_by_samples_ignores_the_batching(tmp_path, monkeypatch, jobs):
    monkeypatch.setattr(diffing, "LARGE_SPAN", 40_000)
    records = sentences(100, longest=20) * 40
    a, b = write(tmp_path / "a", records, snappy=False, per_chunk=50), tmp_path / "b"
    lodtool.rebatch(a, b, batch_size=7)
    assert lodtool.diff(a, b, by="samples", jobs=jobs).equal
    assert not lodtool.diff(a, b, jobs=jobs).equal
    records[3000] = deepcopy(records[3000])
    records[3000][1].data[2] += 1
    write(a, records[:3500], snappy=False, per_chunk=50)
    found = lodtool.diff(a, b, by="samples", jobs=jobs)
    assert [(d.index, d.field) for d in found.differences] == [(12_002, "f1")]
    assert found.counts == (14_000, 16_000)


def test_records_that_are_not_tensors(tmp_path):
    tensors = reference.record(LoDTensor([1]))
    a = reference.write(tmp_path / "a", [b"same", b"abcd", tensors, b"ab", b"more"])
    b = reference.write(tmp_path / "b", [b"same", b"abXd", tensors, b"abc"])
    found = lodtool.diff(a, b)
    assert [(d.index, d.position) for d in found.differences] == [(1, [2]), (3, [2])]
    assert (found.differing, found.counts) == (2, (5, 4))


def test_damage_is_an_error_and_not_a_difference():
    damaged = CORPUS / "damaged" / "flipped_bit.recordio"
    with pytest.raises(DataError, match=r"flipped_bit.*checksum"):
        lodtool.diff(damaged, damaged)


def test_models_compare_by_name(tmp_path):
    pytest.importorskip("google.protobuf")
    model, expected = CORPUS / "params" / "fluid_separate", CORPUS / "params" / "fluid.expected.npz"
    assert lodtool.diff(model, expected).equal
    with np.load(expected) as saved:
        weights = dict(reversed(list(saved.items())))
    gone, moved = list(weights)[:2]
    weights["extra"], weights[moved] = weights.pop(gone), weights[moved] + 1
    np.savez(tmp_path / "b.npz", **weights)
    kinds = {d.field: d.kind for d in lodtool.diff(model, tmp_path / "b.npz").differences}
    assert kinds == {gone: "missing", "extra": "missing", moved: "value"}


def test_selected_rows(tmp_path):
    folder = CORPUS / "variables"
    lodtool.convert(folder / "table_shard0", tmp_path / "a.npz")
    assert lodtool.diff(folder / "table_shard0", tmp_path / "a.npz").equal
    assert (
        "table_shard0.rows" in lodtool.diff(folder / "table_shard0", folder / "table_shard1").fields
    )


def test_command_line(tmp_path):
    assert run("diff", SENTENCES, "-", stdin=SENTENCES.read_bytes()).out == "same: 401 records\n"
    a, b = (write(tmp_path / str(x), [(LoDTensor([[1, x]]),)]) for x in (2, 0))
    assert "record 0, field f0, at [0, 1]: 2 in A, 0 in B" in run("diff", a, b, code=1).out
    printed = json.loads(run("diff", a, b, "--json", code=1).out)
    assert printed["equal"] is False and printed["fields"][0]["max_rel_error"] == "Infinity"

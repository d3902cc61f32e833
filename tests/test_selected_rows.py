import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, SelectedRows
from lodtool.wire.variables import decode_variable, encode_variable
from tests.support import CORPUS, run

VARIABLES = CORPUS / "variables"
SHARDS = [VARIABLES / "table_shard0", VARIABLES / "table_shard1"]
BIG_ID = 2**62 + 1


def table(rows=(), capacity=5, height=0):
    return SelectedRows(rows, height, np.arange(capacity * 2.0).reshape(capacity, 2))


def saved(path, variable):
    path.write_bytes(encode_variable(variable))
    return path


def test_unknown_ids_take_the_next_free_rows():
    one = table(capacity=3)
    assert [one.index(id, grow=True) for id in (10, 8, 8, 6)] == [0, 1, 1, 2]
    assert one.rows.tolist() == [10, 8, 6]
    assert 8 in one and 7 not in one and "8" not in one and 2**70 not in one
    with pytest.raises(DataError, match="not in the table"):
        one.index(7)
    with pytest.raises(DataError, match="too full"):
        one.index(7, grow=True)


def test_get_grows_all_or_nothing_and_reads_zeros_in_test_mode():
    one = table([4], capacity=3)
    with pytest.raises(DataError, match="too full"):
        one.get([1, 2, 3], grow=True)
    assert one.get([[9, 4]], grow=True, test=True).tolist() == [[[0, 0], [0, 1]]]
    assert one.rows.tolist() == [4]
    assert one.get([9, 4, 2, 9], grow=True).tolist() == [[2, 3], [0, 1], [4, 5], [2, 3]]
    assert one.get(2).tolist() == [4, 5] and one.get([]).shape == (0, 2)


@given(st.lists(st.lists(st.integers(-5, 30), max_size=8), max_size=12))
def test_the_table_behaves_as_a_dict(steps):
    one, model = table([3, 1], capacity=40), {3: 0, 1: 1}
    for number, ids in enumerate(steps):
        wanted = [model.setdefault(id, len(model)) for id in ids]
        found = one.indexes(ids, grow=True) if number % 2 else [one.index(i, True) for i in ids]
        assert list(found) == wanted
    assert one.rows.tolist() == list(model)


def test_eight_threads_get_one_index_an_id():
    count = 100_000
    one = SelectedRows([], 0, np.zeros((count, 1), np.float32))

    def grow(seed):
        ids = np.random.default_rng(seed).permutation(count) * 7919
        found = [one.index(id, grow=True) for id in ids[:5000].tolist()]
        found += [at for part in np.split(ids[5000:], 95) for at in one.indexes(part, grow=True)]
        return ids, found

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(grow, range(8)))
    assert len(set(one.rows.tolist())) == len(one.rows) == count
    for ids, found in results:
        assert np.array_equal(one.rows[found], ids)


def test_repeated_ids_add_up_when_dense():
    one = table([2, 0, 2], height=4)
    assert one.complete_shape == (4, 2) and one.index(2) == 0
    assert one.to_dense().tolist() == [[2, 3], [0, 0], [4, 6], [0, 0]]
    with pytest.raises(DataError, match="id -1 has no place"):
        table([-1], height=4).to_dense()


@pytest.mark.parametrize("rows", [[1.5], [2**63], [[1]], [2**64, 1], range(6)])
def test_bad_ids_are_refused(rows):
    with pytest.raises(DataError):
        table(rows)


def test_a_table_survives_pickling_and_its_stream():
    one = table([BIG_ID, -3], height=9)
    assert pickle.loads(pickle.dumps(one)) == one == decode_variable(encode_variable(one))
    assert one != table([BIG_ID, -3], height=8)
    for name in ("sparse", "sequences", "table_shard0"):
        data = (VARIABLES / name).read_bytes()
        assert encode_variable(decode_variable(data)) == data


def test_a_stream_with_two_readings_is_a_table():
    data = encode_variable(LoDTensor(np.ones(2), [[5]]))
    assert decode_variable(data) == SelectedRows([8], 5, np.ones(2))


def test_shards_merge_without_their_capacity(tmp_path):
    lodtool.merge(SHARDS, tmp_path / "all")
    merged = decode_variable((tmp_path / "all").read_bytes())
    assert merged == SelectedRows([7, BIG_ID, 3], 0, np.float32([[1, 2], [3, 4], [5, 6]]))
    assert merged == SelectedRows.merge(decode_variable(path.read_bytes()) for path in SHARDS)


def test_other_tables_do_not_merge(tmp_path):
    paths = [saved(tmp_path / str(height), table([1], height=height)) for height in (5, 9)]
    for inputs, message in [
        (paths, "height 9"),
        ([SHARDS[0], VARIABLES / "sparse"], r"shape \[100\]"),
        ([SHARDS[0], VARIABLES / "sequences"], "no shard"),
        ([VARIABLES / "sparse_missing_values"], r"\(rows\)"),
    ]:
        with pytest.raises(DataError, match=message):
            lodtool.merge(inputs, tmp_path / "all")
    notes = []
    lodtool.merge(paths, tmp_path / "all", allow_mixed=True, notify=notes.append)
    assert lodtool.open(tmp_path / "all")[0][0].height == 9 and "1 row" in notes[0]


def test_pairs_keep_ids_exact(tmp_path):
    pairs = [{"id": 7, "vector": [1, 2]}, {"id": BIG_ID, "vector": [3, 4]}]
    for name, options in (("a.jsonl", {}), ("b.jsonl", {"cast": "float32:float64"})):
        lodtool.convert(SHARDS[0], tmp_path / name, **options)
        assert list(map(json.loads, (tmp_path / name).read_text().splitlines())) == pairs
    assert list(lodtool.scan(SHARDS[0], samples=True)) == pairs
    lodtool.convert(SHARDS, tmp_path / "a.parquet")
    rows = pytest.importorskip("pyarrow.parquet").read_table(tmp_path / "a.parquet")
    assert rows.select(["id", "vector"]).to_pylist() == [*pairs, {"id": 3, "vector": [5, 6]}]


def test_scan_keeps_a_table_whole(tmp_path):
    lodtool.convert(SHARDS[0], tmp_path / "a.jsonl", rows="records")
    assert lodtool.open(tmp_path / "a.jsonl")[0] == lodtool.open(SHARDS[0])[0]
    (nested,) = lodtool.scan(SHARDS[1], nested=True)
    assert nested == {"table_shard1.rows": [3], "table_shard1.values": [[5, 6]]}


@pytest.mark.parametrize("name", ["a.recordio", "a.pdiparams"])
def test_formats_without_tables_refuse_one(tmp_path, name):
    with pytest.raises(DataError, match="cannot hold a SelectedRows"):
        lodtool.convert(SHARDS[0], tmp_path / name)


def test_validate_warns_of_ids_outside_the_height_and_ignores_capacity(tmp_path):
    one = table([1, 12], height=10)
    one.values[2:] = np.nan
    (report,) = lodtool.validate(saved(tmp_path / "emb", one), finite=True)
    assert report.valid and [(f.rule, f.severity) for f in report.findings] == [("rows", "warning")]
    one.values[1] = np.inf
    assert lodtool.validate(saved(tmp_path / "emb", one), finite=True)[0].totals["non-finite"]


def test_inspect_draws_the_ids():
    said = run("inspect", SHARDS[0], "--record", 0).out
    assert "SelectedRows: 2 ids, height 0" in said and f"id {BIG_ID}  3 4" in said

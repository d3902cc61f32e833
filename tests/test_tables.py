"""Parquet and Arrow IPC, both ways, and what pandas, Polars and DuckDB make of them."""

import pickle
import subprocess
import sys

import duckdb
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, UsageError
from lodtool.formats import arrow_files, arrow_in, arrow_out
from lodtool.model.dtypes import DTYPES
from tests import reference
from tests.support import CORPUS, case_id, cases, datasets, random_tensor, run, sentences

both_formats = pytest.mark.parametrize("suffix", ["parquet", "arrow"])


def store(path, records, **options):
    return reference.write(path, [reference.record(*record) for record in records], **options)


def raw(path, **options):
    with lodtool.open(path, **options) as dataset:
        return list(dataset.raw())


def samples(path, **options):
    return list(lodtool.scan(path, samples=True, **options))


def load(path):
    return pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()


def save(table, path, rows=None):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        start = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
        with start(path, table.schema) as writer:
            writer.write_table(table, rows)
    return path


def own_rows(table):
    return table.select([name for name in table.column_names if name[0] != "_"]).to_pylist()


def convert(source, target, **options):
    lodtool.convert(source, target, force=True, **options)
    return target


@pytest.fixture
def small_pieces(monkeypatch):
    """Make small tables take the paths of large ones."""
    monkeypatch.setattr(arrow_files, "PIECE_BYTES", 600)
    monkeypatch.setattr(arrow_files, "_WHOLE_BYTES", 2000)
    monkeypatch.setattr(arrow_in, "PIECE_BYTES", 600)
    for sink in (arrow_out.ParquetSink, arrow_out.ArrowSink):
        monkeypatch.setattr(sink, "span", 500)
        monkeypatch.setattr(sink, "group_bytes", 500)


@pytest.fixture
def mixed(tmp_path):
    """Fields whose types no tool could infer from the values."""
    rng = np.random.default_rng(0)
    kinds = [
        (1, "int64", (1,)),
        (0, "float32", (2, 3)),
        (1, ml_dtypes.bfloat16, (2,)),
        (0, "int32", ()),
    ]
    kinds += [(0, "float16", (1,)), (1, "complex64", (1,))]
    records = [[random_tensor(rng, 3, *kind) for kind in kinds] for _ in range(8)]
    return store(tmp_path / "mixed.recordio", records)


@both_formats
@pytest.mark.parametrize("case", cases("valid"), ids=case_id)
def test_the_corpus_comes_back_byte_for_byte(case, suffix, tmp_path):
    source, table = CORPUS / case["file"], tmp_path / f"t.{suffix}"
    if "rows" in case:
        with pytest.raises(DataError, match="--rows records" if case["rows"] else "--records A:B"):
            convert(source, table)
        assert not list(tmp_path.iterdir())
        if not case["rows"]:
            return
    else:
        assert raw(convert(source, table)) == reference.read(source)
    assert len(load(convert(source, table, rows="records"))) == case["records"]
    assert reference.read(convert(table, tmp_path / "b.recordio")) == reference.read(source)


@settings(max_examples=25)
@given(datasets(), st.sampled_from(["parquet", "arrow"]))
def test_rows_are_the_samples(tmp_path_factory, records, suffix):
    folder = tmp_path_factory.mktemp("table")
    source = store(folder / "a.recordio", records, per_chunk=7)
    table = convert(source, folder / f"t.{suffix}")
    assert own_rows(load(table)) == samples(source)
    assert raw(table) == reference.read(source)


@both_formats
@pytest.mark.parametrize("rows", ["samples", "records"])
def test_every_bit_of_every_dtype_survives(suffix, rows, tmp_path):
    rng, streams = np.random.default_rng(0), []
    for dtype in DTYPES:
        codes = np.arange(1 << 16).astype(f"u{min(dtype.itemsize, 2)}")
        if dtype.itemsize > 2:
            codes = rng.integers(0, 256, dtype.itemsize << 16, np.uint8)
        values = (codes % 2 if dtype.kind == "bool" else codes).view(dtype.numpy)
        desc = bytes([8, dtype.id, 16]) + reference.varint(1 << 16)
        streams.append(reference.tensor(values, desc=desc))
    source = reference.write(tmp_path / "a.recordio", [reference.record(*streams)], snappy=False)
    assert raw(convert(source, tmp_path / f"t.{suffix}", rows=rows)) == reference.read(source)


@both_formats
@pytest.mark.parametrize("rows", ["samples", "records"])
@pytest.mark.parametrize("row", [(0,), (2, 0), (0, 3), (1, 1), (1, 2, 1)])
def test_odd_row_shapes(suffix, rows, row, tmp_path):
    rng = np.random.default_rng(0)
    records = [[random_tensor(rng, 2, levels, row=row) for levels in (0, 1)] for _ in range(3)]
    source = store(tmp_path / "a.recordio", records)
    assert raw(convert(source, tmp_path / f"t.{suffix}", rows=rows)) == reference.read(source)


@both_formats
@pytest.mark.parametrize("sizes", [[], [0], [0, 0], [0, 2, 0, 0, 1, 0], [0, 9, 30, 0, 0, 1] * 9])
def test_records_without_samples_keep_their_places(suffix, sizes, small_pieces, tmp_path):
    records = [(LoDTensor(np.full((size, 4), n)),) for n, size in enumerate(sizes)]
    source = store(tmp_path / "a.recordio", records, per_chunk=4)
    table = convert(source, tmp_path / f"t.{suffix}")
    assert len(load(table)) == sum(sizes)
    assert raw(table) == reference.read(source)
    with lodtool.open(table) as dataset:
        assert len(dataset) == len(sizes)
        assert dataset[::-1] == records[::-1]


@both_formats
@pytest.mark.parametrize("rows", ["samples", "records"])
def test_records_without_fields(suffix, rows, tmp_path):
    source = store(tmp_path / "a.recordio", [(), ()])
    assert raw(convert(source, tmp_path / f"t.{suffix}", rows=rows)) == reference.read(source)


@both_formats
def test_whole_records_may_change_rank_and_levels(suffix, tmp_path):
    rng = np.random.default_rng(0)
    kinds = [(0, ()), (0, ()), (2, (3,)), (2, (4,)), (1, (3,)), (0, (2, 2))]
    records = [(random_tensor(rng, 2, levels, row=row),) for levels, row in kinds]
    source = store(tmp_path / "a.recordio", [*records, (LoDTensor(7),)])
    table = convert(source, tmp_path / f"t.{suffix}", rows="records")
    assert raw(table) == reference.read(source)
    with pytest.raises(UsageError, match="whole records"):
        raw(table, batch_size=2)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
@pytest.mark.parametrize("rows", [5, 1000])
def test_records_across_row_groups_and_pieces(suffix, rows, small_pieces, tmp_path):
    records = sentences(40, batch=7)
    source = store(tmp_path / "a.recordio", records)
    table = save(load(convert(source, tmp_path / "t.arrow")), tmp_path / f"u.{suffix}", rows)
    assert raw(table, jobs=3) == reference.read(source)
    assert list(lodtool.scan(table, records=slice(17, -4))) == list(lodtool.scan(source))[17:-4]
    order = np.random.default_rng(0).permutation(40)
    with lodtool.open(table) as dataset:
        assert [dataset[n] for n in order] == [records[n] for n in order]
        assert pickle.loads(pickle.dumps(dataset))[:] == records
        assert all(t.data.flags.writeable and t.data.flags.aligned for r in dataset for t in r)
    with lodtool.open(table, batch_size=50) as dataset:
        assert [dataset[n][0].samples for n in (5, 0, 3)] == [30, 50, 50]


@both_formats
def test_the_bytes_do_not_depend_on_jobs(suffix, small_pieces, tmp_path):
    source = store(tmp_path / "a.recordio", sentences(60), per_chunk=3)
    one, three = (convert(source, tmp_path / f"{n}.{suffix}", jobs=n) for n in (1, 3))
    assert one.read_bytes() == three.read_bytes()


def with_pyarrow(source, target):
    table = pq.read_table(source)
    pq.write_table(table.filter(pa.compute.field("f3") > 30).sort_by("f3"), target)


def with_pandas(source, target):
    frame = pd.read_parquet(source)
    frame[frame.f3 > 30].sort_values("f3", kind="stable").to_parquet(target)


def with_polars(source, target):
    frame = pl.read_parquet(source)
    frame.filter(pl.col("f3") > 30).sort("f3", maintain_order=True).write_parquet(target)


def with_duckdb(source, target):
    query = f"FROM '{source}' WHERE f3 > 30 ORDER BY f3, _record, _sample"
    duckdb.sql(query).write_parquet(str(target))


@pytest.mark.parametrize("tool", [with_pyarrow, with_pandas, with_polars, with_duckdb])
def test_a_filtered_and_sorted_table_keeps_its_samples_and_types(tool, mixed, tmp_path):
    tool(convert(mixed, tmp_path / "t.parquet"), tmp_path / "u.parquet")
    back = convert(tmp_path / "u.parquet", tmp_path / "b.recordio")
    assert samples(back) == sorted(
        (s for s in samples(mixed) if s["f3"] > 30), key=lambda s: s["f3"]
    )
    with lodtool.open(back) as new, lodtool.open(mixed) as old:
        types = [[(t.data.dtype, t.data.shape[1:], len(t.lod)) for t in d[0]] for d in (new, old)]
    assert types[0] == types[1]


@pytest.mark.parametrize("rows", ["samples", "records"])
def test_a_table_that_duckdb_copied_restores_the_records(rows, mixed, tmp_path):
    table = convert(mixed, tmp_path / "t.parquet", rows=rows)
    duckdb.read_parquet(str(table)).write_parquet(str(tmp_path / "u.parquet"))
    assert not pq.read_schema(tmp_path / "u.parquet").field("f1").metadata
    assert raw(tmp_path / "u.parquet") == reference.read(mixed)


def test_joined_tables_keep_their_records_apart(tmp_path):
    source = store(tmp_path / "a.recordio", sentences(1))
    table = load(convert(source, tmp_path / "t.parquet"))
    joined = save(pa.concat_tables([table] * 3), tmp_path / "u.parquet")
    assert raw(joined) == reference.read(source) * 3


def test_changed_columns_are_not_forced_into_their_old_types(mixed, tmp_path):
    frame, out = pl.read_parquet(convert(mixed, tmp_path / "t.parquet")), tmp_path / "u.parquet"
    frame.with_columns(pl.col("f3").cast(pl.Float64), f1=pl.col("f0")).write_parquet(out)
    with lodtool.open(out) as dataset:
        record = dataset[0]
    assert record[1] == record[0] and record[3].data.dtype == np.float64
    frame.with_columns(pl.col("f4").cast(pl.Float32) + 1e-4).write_parquet(out)
    with pytest.raises(DataError, match=r"row 0 of column f4 has .*not a float16.*_layout"):
        raw(out)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
def test_other_tools_columns(suffix, tmp_path):
    lists = [[1, 2], [], [3], [4, 5, 6], [7]]
    columns = {
        "list": pa.array(lists, pa.list_(pa.int16())),
        "large": pa.array(lists, pa.large_list(pa.uint8())),
        "deep": pa.array([[one, [0]] for one in lists]),
        "fixed": pa.array([[n, -n] for n in range(5)], pa.list_(pa.float32(), 2)),
        "frames": pa.array([[[n, 1]] * n for n in range(5)], pa.list_(pa.list_(pa.int8(), 2))),
        "flag": pa.array([True, False, False, True, True]),
        "flags": pa.array([[bool(n % 2) for n in one] for one in lists]),
        "_id": pa.array([2**63 - 1, 5, 5, 5, -1]).dictionary_encode(),
        "blank": pa.array([[]] * 5),
    }
    if suffix != "parquet":
        columns["view"] = pa.array(lists, pa.list_view(pa.int64()))
    table = pa.table(columns)
    table = pa.concat_tables([table.slice(1, 3), table.slice(0, 0), table.slice(2)])
    path = save(table, tmp_path / f"t.{suffix}", 2)
    assert samples(path) == table.to_pylist()
    assert lodtool.count(path) == 6
    with lodtool.open(path, batch_size=4, fields=["frames", "fixed"]) as dataset:
        (frames, fixed), last = dataset
    assert (frames.data.dtype, frames.data.shape) == (np.int8, (8, 2))
    assert frames.lod[0].tolist() == [0, 1, 3, 6, 8]
    assert (fixed.data.shape, fixed.lod, last[0].samples) == ((4, 2), [], 2)


def test_a_tensor_extension_keeps_its_shape(tmp_path):
    images = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    with lodtool.open(save(table, tmp_path / "t.arrow"), batch_size=2) as dataset:
        assert dataset[:] == [(LoDTensor(images),)]


def test_tables_that_pandas_polars_and_duckdb_made(tmp_path):
    data = {"words": [[1, 2], [3]], "score": [0.5, 1.5]}
    pd.DataFrame(data, index=[7, 3]).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(data).to_feather(tmp_path / "b.feather")
    pl.DataFrame(data).write_parquet(tmp_path / "c.parquet")
    pl.DataFrame(data).write_ipc(tmp_path / "d.arrow", compression="zstd")
    pl.DataFrame(data).write_ipc_stream(tmp_path / "e.arrows")
    duckdb.from_arrow(pa.table(data)).write_parquet(str(tmp_path / "f.parquet"))
    assert samples(sorted(tmp_path.iterdir())) == pa.table(data).to_pylist() * 6


@both_formats
def test_a_column_that_is_no_tensor_is_named(suffix, tmp_path):
    table = pa.table({"text": ["a"], "ids": [[1]], "tags": [["b"]], "label": [0]})
    path = save(table, tmp_path / f"t.{suffix}")
    with pytest.raises(DataError, match=r"text \(string\), tags .*--fields ids,label"):
        samples(path)
    assert samples(path, fields=["label", "ids"]) == [{"label": 0, "ids": [1]}]
    assert lodtool.count(path) == 1
    with pytest.raises(UsageError, match="the fields are text, ids"):
        samples(path, fields=["nothing"])


@both_formats
@pytest.mark.parametrize("bad", [None, [None], [[1], [2, None]]])
def test_a_null_is_named_by_row_and_column(suffix, bad, small_pieces, tmp_path):
    values = [[[1, 2], [3]]] * 70 + [bad] + [[[4]]] * 9
    path = save(pa.table({"n": range(80), "x": values}), tmp_path / f"t.{suffix}", 30)
    with pytest.raises(DataError, match=rf"t\.{suffix}: row 70 of column x has a null"):
        convert(path, tmp_path / "b.recordio", batch_size=8)
    assert not lodtool.validate(path)[0].valid


@pytest.mark.parametrize(
    ("tensor", "rule", "words"),
    [
        ({"shape": [3], "lod": [], "data": [1, 2]}, "tensor", "row 1 of column t has the shape"),
        ({"shape": [-1, -2], "lod": [], "data": [1, 2]}, "tensor", "negative dim"),
        ({"shape": [2], "lod": [[0, 3]], "data": [1, 2]}, "lod-height", "ends at 3"),
    ],
)
def test_whole_tensors_are_checked(tensor, rule, words, tmp_path):
    good = {"shape": [1], "lod": [[0, 1]], "data": [5]}
    path = save(pa.table({"t": [good, tensor]}), tmp_path / "t.parquet")
    (finding,) = lodtool.validate(path)[0].findings
    assert finding.rule == rule and words in finding.message


def test_a_record_that_no_lod_can_describe(tmp_path):
    table = pa.table({"x": [[[1]], [[]], [], [[2]]]})
    path = save(table, tmp_path / "t.parquet")
    with pytest.raises(DataError, match=r"row 2 of column x .*--batch-size"):
        raw(path)
    with lodtool.open(path, batch_size=2) as dataset:
        assert pa.table(dataset).to_pylist() == table.to_pylist()


def test_names_that_clash(tmp_path):
    source = store(tmp_path / "a.recordio", sentences(1))
    with pytest.raises(DataError, match="_record for itself"):
        convert(source, tmp_path / "t.parquet", names=["_record", "label"])
    with pytest.raises(DataError, match="two columns are named a"):
        raw(save(pa.table([[1], [2]], ["a", "a"]), tmp_path / "t.arrow"))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
def test_damage_is_an_error_and_never_a_crash(suffix, tmp_path):
    source = store(tmp_path / "a.recordio", sentences(3, longest=6))
    path = convert(source, tmp_path / "t.parquet")
    if suffix != "parquet":
        path = save(load(path), tmp_path / f"t.{suffix}")
    whole, refused = path.read_bytes(), 0
    path.write_bytes(whole[:-30])
    with pytest.raises(DataError, match="damaged or unfinished"):
        raw(path)
    for at in range(8, len(whole), 11):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x85]) + whole[at + 1 :])
        refused += not lodtool.validate(path, jobs=1)[0].valid
    assert refused > 10


def test_a_changed_parquet_value_fails_its_checksum(tmp_path):
    values = np.random.default_rng(0).random((5000, 1))
    path = convert(store(tmp_path / "a.recordio", [(LoDTensor(values),)]), tmp_path / "t.parquet")
    path.write_bytes(path.read_bytes().replace(values[2500].tobytes(), bytes(8)))
    assert lodtool.validate(path)[0].totals == {"checksum": 1}


@both_formats
def test_reading_commands_take_tables(suffix, tmp_path):
    source = CORPUS / "valid" / "documents.recordio"
    table = convert(source, tmp_path / f"t.{suffix}")
    (summary,), (original,) = lodtool.inspect(table), lodtool.inspect(source)
    assert (summary.format, summary.records, summary.fields) == (suffix, 25, original.fields)
    assert lodtool.validate(table, finite=True)[0].valid
    assert lodtool.count(table, samples=True) == len(load(table))
    lodtool.merge([table, table], tmp_path / "m.recordio")
    assert reference.read(tmp_path / "m.recordio") == reference.read(source) * 2
    lodtool.split(table, tmp_path / "parts", parts=3)
    assert raw(tmp_path / "parts") == reference.read(source)


@both_formats
def test_a_sparse_table_becomes_ids_and_vectors(suffix, tmp_path):
    source = CORPUS / "variables" / "table_shard0"
    with lodtool.open(source) as dataset:
        ((sparse,),) = dataset
    table = load(convert(source, tmp_path / f"t.{suffix}"))
    assert table["id"].type == pa.int64() and table["id"].to_pylist() == sparse.rows.tolist()
    assert table["vector"].to_pylist() == sparse.values[: len(sparse.rows)].tolist()


@both_formats
def test_pipes(suffix, tmp_path):
    source = CORPUS / "valid" / "documents.recordio"
    table = run("convert", "-", "--to", suffix, "-o", "-", stdin=source.read_bytes()).stdout
    run("convert", "-", "-o", tmp_path / "b.recordio", stdin=table)
    assert reference.read(tmp_path / "b.recordio") == reference.read(source)
    changing = CORPUS / "valid" / "changing_fields.recordio"
    part = run("convert", changing, "--to", suffix, "-o", "-", code=1).stdout
    run("count", "-", stdin=part, code=1)


def test_a_missing_extra_gives_its_install_command(tmp_path):
    script = "import sys; sys.modules['pyarrow'] = None; from lodtool.cli.main import run; run()"
    source = CORPUS / "valid" / "deep.recordio"
    command = [sys.executable, "-c", script, "convert", source, "-o", tmp_path / "t.parquet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "[arrow]" in done.stderr


def test_duckdb_and_polars_query_a_dataset(mixed):
    wanted = samples(mixed)
    assert len(wanted) == 24
    with lodtool.open(mixed) as dataset:
        assert pa.table(dataset).to_pylist() == pl.DataFrame(dataset).to_dicts() == wanted
        found = duckdb.sql("SELECT f0, f4 FROM dataset WHERE f3 > 30").fetchall()
    assert found == [(s["f0"], s["f4"]) for s in wanted if s["f3"] > 30]


def test_a_stream_fails_at_a_bad_record():
    with (
        lodtool.open(CORPUS / "valid" / "changing_fields.recordio") as dataset,
        pytest.raises(pa.ArrowException, match="record 2"),
    ):
        pa.table(dataset)

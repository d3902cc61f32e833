"""Datasets and models as .npz and safetensors."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import lodtool
from lodtool import DataError, LoDTensor
from lodtool.model.dtypes import DTYPES
from tests import reference
from tests.support import CORPUS, case_id, cases, datasets, run, sentences

both = pytest.mark.parametrize("name", ["a.npz", "a.safetensors"])
WORDS = {
    "w.values": np.arange(6).reshape(6, 1),
    "w.offsets.0": [0, 2, 2, 6],
    "w.records": [0, 2, 3],
}


def load(path):
    return dict(np.load(path)) if path.suffix == ".npz" else load_file(path)


def written(path, records):
    return reference.write(path, [reference.record(*record) for record in records])


@both
@pytest.mark.parametrize("case", cases("valid"), ids=case_id)
def test_datasets_come_back_byte_for_byte(tmp_path, case, name):
    path = CORPUS / case["file"]
    if case.get("warning") == "schema":
        with pytest.raises(DataError, match="one schema"):
            lodtool.convert(path, tmp_path / name)
        return
    wide = any(field.dtype == "complex128" for field in lodtool.inspect(path)[0].fields)
    if wide and name != "a.npz":
        with pytest.raises(DataError, match="no complex128"):
            lodtool.convert(path, tmp_path / name)
        return
    lodtool.convert(path, tmp_path / name)
    lodtool.convert(tmp_path / name, tmp_path / "b.recordio")
    assert reference.read(tmp_path / "b.recordio") == reference.read(path)


@both
@settings(max_examples=15)
@given(datasets())
def test_any_dataset_is_read_by_range_and_by_number(tmp_path, name, records):
    lodtool.convert(written(tmp_path / "a.recordio", records), tmp_path / name, force=True)
    with lodtool.open(tmp_path / name) as dataset:
        assert list(dataset) == records and dataset[-1] == records[-1]


@both
def test_the_layout_is_flat_values_and_offsets(tmp_path, name):
    records = sentences(3000, longest=200)
    path = written(tmp_path / "a.recordio", records)
    lodtool.convert(path, tmp_path / name, names=["words", "label"])
    arrays, words = load(tmp_path / name), LoDTensor.merge(record[0] for record in records)
    assert LoDTensor(arrays.pop("words.values"), [arrays.pop("words.offsets.0")]) == words
    assert arrays.pop("words.records").tolist() == list(range(0, 12001, 4))
    assert arrays.keys() == {"label.values", "label.records"}
    lodtool.convert(tmp_path / name, tmp_path / "b.recordio", records=slice(5, -5))
    assert reference.read(tmp_path / "b.recordio") == reference.read(path)[5:-5]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_dataset_can_be_made_with_numpy(tmp_path, save):
    save(tmp_path / "a.npz", **WORDS)
    lines = list(lodtool.scan(tmp_path / "a.npz", nested=True))
    assert lines == [{"w": [[0, 1], []]}, {"w": [[2, 3, 4, 5]]}]


@pytest.mark.parametrize(
    "change",
    [
        {"w.records": [0, 2]},
        {"w.records": [1, 3]},
        {"w.records": np.empty(0, np.int64)},
        {"w.offsets.0": [0, 3, 2, 6]},
        {"w.offsets.0": [0, 2, 2, 2**62]},
        {"w.offsets.0": [0.0, 2, 2, 6]},
        {"w.offsets.2": [0, 6]},
        {"w.values": 3},
        {"w.dims": [[2], [4]]},
        {"w.values": np.arange(6), "w.dims": [[3], [3]], "w.starts": [0, 3, 6]},
        {"w.values": np.arange(6), "w.dims": [[2, 2], [4, 1]], "w.starts": [0, 2, 6]},
        {"x.values": [1], "x.records": [0, 1]},
    ],
)
def test_offsets_that_do_not_fit_are_reported(tmp_path, change):
    np.savez(tmp_path / "a.npz", **WORDS | change)
    assert [finding.rule for finding in lodtool.validate(tmp_path / "a.npz")[0].findings] == [
        "tensor"
    ]


@both
def test_every_dtype_lod_and_table_of_a_model_comes_back(tmp_path, name):
    folder = tmp_path / "model"
    folder.mkdir()
    for dtype in DTYPES:
        if dtype.name != "complex128" or name == "a.npz":
            desc = bytes([8, dtype.id, 16, 3])
            (folder / dtype.name).write_bytes(reference.tensor(np.ones(3, dtype.numpy), desc=desc))
    for variable in ("sequences", "sparse"):
        (folder / variable).write_bytes((CORPUS / "variables" / variable).read_bytes())
    lodtool.convert(folder, tmp_path / name)
    assert list(lodtool.scan(tmp_path / name)) == list(lodtool.scan(folder))
    if name == "a.npz":
        assert np.load(tmp_path / name)["bfloat16"].view(ml_dtypes.bfloat16).tolist() == [1] * 3
    else:
        with safe_open(tmp_path / name, "np") as file:
            assert file.get_slice("bfloat16").get_dtype() == "BF16"


@both
def test_a_table_loses_its_capacity(tmp_path, name):
    lodtool.convert(CORPUS / "variables" / "table_shard1", tmp_path / name, names=["emb"])
    arrays = {key: array.tolist() for key, array in load(tmp_path / name).items()}
    assert arrays == {"emb.rows": [3], "emb.values": [[5, 6]]}


def test_arrays_from_other_tools(tmp_path):
    grid = np.arange(6).reshape(2, 3)
    arrays = {"f": np.asfortranarray(grid), "big": grid.astype(">i8"), "one": np.float32(2)}
    np.savez(tmp_path / "a.npz", **arrays, text=["a"], objects=np.array([{}]))
    assert lodtool.open(tmp_path / "a.npz", fields=list(arrays))[0] == tuple(
        map(LoDTensor, arrays.values())
    )
    with pytest.raises(DataError, match=r"field text: .*--fields"):
        lodtool.count(tmp_path / "a.npz")
    for number, key in enumerate("ba", 1):
        save_file({key: grid * number}, tmp_path / f"{number}.safetensors", {"lodtool": "?"})
    lodtool.convert(tmp_path / "*.safetensors", tmp_path / "a.pdiparams")
    assert lodtool.open(tmp_path / "a.pdiparams")[0] == (LoDTensor(grid * 2), LoDTensor(grid))


@both
def test_damage_is_reported_and_never_a_crash(tmp_path, name):
    path = tmp_path / name
    lodtool.convert(CORPUS / "variables" / "table_shard1", path)
    data, original = path.read_bytes(), lodtool.open(path)[0]
    for at in range(len(data)):
        if at % 5 == 0:
            path.write_bytes(data[:at])
            assert not lodtool.validate(path)[0].valid
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        (report,) = lodtool.validate(path, jobs=1)
        if name == "a.npz" and report.valid and len(found := lodtool.open(path)[0]) == 1:
            assert np.array_equal(getattr(found[0], "values", [[5, 6]]), original[0].values)


def test_a_name_cannot_leave_the_archive(tmp_path):
    with pytest.raises(DataError, match="not safe"):
        lodtool.convert(CORPUS / "variables" / "sequences", tmp_path / "a.npz", names=["../x"])


def test_a_failed_npz_in_a_pipe_is_not_whole(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.ones(2), b=np.array([1e300]))
    arguments = "-o", "-", "--to", "npz", "--cast", "float64:float32"
    run(
        "validate", "-", stdin=run("convert", tmp_path / "a.npz", *arguments, code=1).stdout, code=1
    )


def test_a_dataset_in_arrays_is_no_model(tmp_path):
    path = CORPUS / "valid/sentences.recordio"
    lodtool.convert(path, tmp_path / "a.npz")
    assert lodtool.stats(tmp_path / "a.npz").headline() == lodtool.stats(path).headline()

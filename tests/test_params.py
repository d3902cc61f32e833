import json
import os
import pickle
import shutil
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import lodtool
from lodtool import DataError, LoDTensor, SelectedRows, UsageError, extras
from lodtool.storage.sources import FileHandle
from tests import reference
from tests.support import CORPUS, case_id, cases, run

PROTO = CORPUS / "params" / "proto" / "model.pdiparams"
SEPARATE = CORPUS / "params" / "fluid_separate"
VOCABULARY = struct.pack("<QQ2siQ3si", 2, 2, b"hi", 5, 3, "你".encode(), 0)


def nested(number, data):
    return bytes([number << 3 | 2]) + reference.varint(len(data)) + data


def variable(name, dims=(), kind=7, dtype=5, persistable=True):
    desc = bytes([8, dtype]) + b"".join(b"\x10" + reference.varint(dim) for dim in dims)
    detail = {7: nested(3, nested(1, desc)), 8: nested(2, desc)}.get(kind, b"")
    fields = nested(1, name.encode()) + nested(2, bytes([8, kind]) + detail)
    return nested(3, fields + bytes([0x18, persistable]))


def protobuf(*blocks):
    return b"".join(nested(1, b"\x08\x00" + b"".join(block)) for block in blocks)


def tensor_type(dims):
    return {"TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, dims, "NCHW", [], 0]}}


def parameter(name, dims, **more):
    return {"#": "p", "A": [0, 1, 1, name], "O": tensor_type(dims), **more}


def data_op(name, dims, persistable):
    flag = {"N": "persistable", "AT": {"D": [{"D": persistable}]}}
    named = {"N": "name", "AT": {"D": name}}
    return {"#": "1.data", "A": [named], "OA": [flag], "O": [tensor_type(dims)]}


def json_program(*ops):
    return json.dumps({"program": {"regions": [{"blocks": [{"ops": ops}]}]}}).encode()


def ones(*sizes):
    return b"".join(reference.tensor(np.ones(size, np.float32)) for size in sizes)


def lay(folder, files):
    """Write the files, and return the first one's path."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files))


def names(path):
    return [field.name for field in lodtool.inspect(path)[0].fields]


def rules(path, **options):
    return [finding.rule for finding in lodtool.validate(path, **options)[0].findings]


@pytest.mark.parametrize("case", cases("params"), ids=case_id)
@pytest.mark.parametrize(("name", "load"), [("a.npz", np.load), ("a.safetensors", load_file)])
def test_weights_export_as_paddle_loads_them_and_come_back(tmp_path, case, name, load):
    path, wanted = CORPUS / case["file"], np.load(CORPUS / case["expected"])
    assert rules(path, finite=True) == [] and lodtool.count(path) == 1
    lodtool.convert(path, tmp_path / name)
    found = load(tmp_path / name)
    assert sorted(found) == sorted(wanted)
    assert all(LoDTensor(found[key]) == LoDTensor(wanted[key]) for key in wanted)
    lodtool.convert(tmp_path / name, tmp_path / "a.pdiparams")
    original = path if path.is_file() else CORPUS / "params" / "fluid_combined" / "__params__"
    if path.is_file():
        assert (tmp_path / "a.pdiparams").read_bytes() == original.read_bytes()
    else:
        assert lodtool.open(tmp_path / "a.pdiparams")[0] == lodtool.open(path)[0]


@pytest.mark.parametrize("case", cases("variable"), ids=case_id)
def test_corpus_variables(case):
    path = CORPUS / case["file"]
    assert rules(path) == [case["finding"]["rule"]] if "finding" in case else not rules(path)
    if "scan" in case:
        ((printed,),) = (record.values() for record in lodtool.scan(path))
        wanted = dict(case["scan"])
        assert np.array_equal(np.float32(printed.pop("data")), np.float32(wanted.pop("data")))
        assert printed == wanted


def test_state_dict_keys_survive_safetensors(tmp_path):
    (case,) = (case for case in cases("params") if "keys" in case)
    wanted = np.load(CORPUS / case["expected"])
    lodtool.convert(PROTO, tmp_path / "a.safetensors", keys="structured")
    assert load_file(tmp_path / "a.safetensors").keys() == case["keys"].keys()
    lodtool.convert(tmp_path / "a.safetensors", tmp_path / "a.pdiparams")
    assert (tmp_path / "a.pdiparams").read_bytes() == PROTO.read_bytes()
    lodtool.convert(tmp_path / "a.safetensors", tmp_path / "a.pdparams")
    state = pickle.loads((tmp_path / "a.pdparams").read_bytes())
    assert state.pop("StructuredToParameterName@@") == case["keys"]
    assert all(LoDTensor(state[k]) == LoDTensor(wanted[n]) for k, n in case["keys"].items())
    assert all(array.flags.writeable for array in state.values())


def test_pdparams_without_keys_and_with_narrow_floats(tmp_path):
    with pytest.raises(DataError, match="--keys variables"):
        lodtool.convert(SEPARATE, tmp_path / "a.pdparams")
    path = lay(tmp_path, {"w": reference.tensor(np.array([1.5], ml_dtypes.bfloat16))})
    lodtool.convert(path, tmp_path / "a.pdparams", keys="variables")
    assert LoDTensor(pickle.loads((tmp_path / "a.pdparams").read_bytes())["w"]) == LoDTensor(
        np.uint16([0x3FC0])
    )
    path = lay(tmp_path, {"w": reference.tensor(np.uint16([1]))})
    with pytest.raises(DataError, match="as bfloat16"):
        lodtool.convert(path, tmp_path / "b.pdparams", keys="variables")


def test_without_a_program_fields_are_numbered_and_keep_their_order(tmp_path):
    path, notes = lay(tmp_path, {"a.pdiparams": ones(*range(12)), "a.json": b'{"lr": 1}'}), []
    assert "no program" in lodtool.inspect(path)[0].notes[0]
    lodtool.convert(path, tmp_path / "a.npz", notify=notes.append)
    lodtool.convert(tmp_path / "a.npz", tmp_path / "b.pdiparams")
    assert (tmp_path / "b.pdiparams").read_bytes() == path.read_bytes() and "numbered" in notes[0]


def test_protobuf_names_come_from_all_blocks_in_string_order(tmp_path):
    top = [variable("fc_2", [-1]), variable("feed", kind=9), variable("x", persistable=False)]
    program = protobuf(top, [variable("fc_10", [1]), variable("fc_2", [2]), variable("Z")])
    assert names(lay(tmp_path, {"params": ones((), 1, 2), "model": program})) == [
        "Z",
        "fc_10",
        "fc_2",
    ]


@pytest.mark.parametrize(
    ("declared", "says"),
    [
        ([variable("a", [1])], "saves 1 variable and this holds 2.*tensor 1"),
        ([variable(n, [-1]) for n in "abc"], "saves 3 variables and this holds 2.* c .*missing"),
        ([variable("a", [1]), variable("b", [3])], r"b as float32 \[3\] but tensor 1 is .*\[2\]"),
        ([variable("a", [1], dtype=3), variable("b", [2])], "a as int64"),
        ([variable("a", [1, -1]), variable("b", [2])], r"a as float32 \[1, -1\]"),
    ],
)
def test_a_disagreement_gives_both_counts_and_the_first_mismatch(tmp_path, declared, says):
    path = lay(tmp_path, {"m.pdiparams": ones(1, 2), "m.pdmodel": protobuf(declared)})
    assert rules(path) == ["program"]
    with pytest.raises(DataError, match=says):
        lodtool.convert(path, tmp_path / "a.npz")


def test_json_programs(tmp_path):
    def found(sizes, *ops):
        return names(lay(tmp_path, {"m.pdiparams": ones(*sizes), "m.json": json_program(*ops)}))

    saved, unsaved = parameter("w", [2], OA=[1]), parameter("u", [2], OA=[0])
    ops = saved, saved, unsaved, data_op("mean", [1], True), data_op("x", [1], False)
    assert found([1, 2], *ops) == ["mean", "w"]
    doubtful = [parameter(name, [size]) for name, size in zip("abc", (1, 2, 2), strict=True)]
    assert found([2, 2], *doubtful) == ["b", "c"]
    assert found([1, 2], *doubtful) == ["f0", "f1"]
    assert found([2], parameter("a__non_persistable", [2]), doubtful[1]) == ["b"]


def test_meta_joins_the_programs_of_all_methods(tmp_path):
    files = {"m.pdiparams": ones(1, 2), "m.pdmodel": protobuf([variable("b", [2])])}
    path = lay(tmp_path, files | {"m.infer.pdmodel": protobuf([variable("a", [1])])})
    assert rules(path) == ["program"]
    (tmp_path / "m.meta").touch()
    assert names(path) == ["a", "b"]


def test_a_stale_program_of_the_other_form_is_passed_over(tmp_path):
    files = {"m.pdiparams": ones(1), "m.json": json_program(parameter("old", [9], OA=[1]))}
    assert names(lay(tmp_path, files | {"m.pdmodel": protobuf([variable("new", [1])])})) == ["new"]


@pytest.mark.parametrize("program", [True, False])
@pytest.mark.parametrize("between", ["a.npz", "a.safetensors"])
def test_a_vocabulary_comes_back_byte_for_byte(tmp_path, program, between):
    path = lay(tmp_path, {"m.pdiparams": ones(1) + VOCABULARY + ones(2)})
    if program:
        declared = variable("a", [1]), variable("f1", kind=27), variable("z", [2])
        lay(tmp_path, {"m.pdmodel": protobuf(declared)})
    lodtool.convert(path, tmp_path / between)
    lodtool.convert(tmp_path / between, tmp_path / "b.pdiparams")
    assert (tmp_path / "b.pdiparams").read_bytes() == path.read_bytes()
    lodtool.convert(path, tmp_path / "a.pdparams", keys="variables")
    assert pickle.loads((tmp_path / "a.pdparams").read_bytes())["f1"] == {"hi": 5, "你": 0}


def test_info_may_be_partial_and_runs_no_code(tmp_path):
    info = {"a": {"structured_name": "fc.w"}, "b": {}, "pruned": {"structured_name": "x"}}
    files = {"m.pdmodel": protobuf([variable("a", [1]), variable("b", [2])])}
    files["m.pdiparams.info"] = pickle.dumps(info, 2)
    path, notes = lay(tmp_path, {"m.pdiparams": ones(1, 2), **files}), []
    lodtool.convert(path, tmp_path / "a.npz", keys="structured", notify=notes.append)
    assert list(np.load(tmp_path / "a.npz")) == ["fc.w", "b"] and "such as b" in notes[0]
    lay(tmp_path, {"m.pdiparams.info": f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()})
    (report,) = lodtool.validate(path)
    assert report.valid and "os.mkdir" in report.findings[0].message
    assert not (tmp_path / "ran").exists()


def test_a_folder_is_one_record_with_subfolders_and_other_things(tmp_path):
    files = {"b": ones(1), "enc/l0/w": ones(2), "README": b"text", "other/__model__": b""}
    lay(tmp_path, files | {"other/w": ones(1), "logs/a.txt": b"\0\0\0\0"})
    os.symlink(tmp_path, tmp_path / "enc" / "loop")
    notes = []
    assert lodtool.open(tmp_path, notify=notes.append).names == ["b", "enc/l0/w"]
    assert notes == [f"{tmp_path}: skipped what is not data: README, logs, other"]


def test_a_folder_must_hold_what_its_program_saves(tmp_path):
    folder = shutil.copytree(SEPARATE, tmp_path / "m", copy_function=shutil.copyfile)
    assert names(folder / "fc_1.w_0") == ["fc_1.w_0"]
    (folder / "fc_2.w_0").write_bytes(b"version https://git-lfs")
    assert rules(folder) == ["magic"]
    (folder / "fc_2.w_0").write_bytes((SEPARATE / "fc_2.w_0").read_bytes()[:-1])
    assert rules(folder) == rules(folder / "fc_2.w_0") == ["tensor"]
    (folder / "fc_2.w_0").unlink()
    with pytest.raises(DataError, match=r"saves 23 variables and this holds 22.*fc_2\.w_0"):
        lodtool.count(folder)


def test_the_program_settles_a_file_with_two_readings(tmp_path):
    path = lay(tmp_path, {"v": reference.tensor(np.ones(2, np.float32), [[5]])})
    assert isinstance(lodtool.open(path)[0][0], SelectedRows)
    lay(tmp_path, {"__model__": protobuf([variable("v", [2])])})
    assert isinstance(lodtool.open(path)[0][0], LoDTensor)
    lay(tmp_path, {"__model__": protobuf([variable("v", [1000], kind=8)])})
    assert isinstance(lodtool.open(path)[0][0], SelectedRows)


def test_every_cut_and_flip_is_read_or_reported(tmp_path):
    data = ones(1) + reference.tensor(np.ones(2, np.int8), [[0, 2]])
    for at in range(len(data)):
        cut = rules(lay(tmp_path, {"a.pdiparams": data[:at]}))
        assert cut == ([] if at == len(ones(1)) else ["tensor" if at else "empty"])
        for name in ("a.pdiparams", "a"):
            flipped = data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]
            assert set(rules(lay(tmp_path, {name: flipped}))) <= {
                *("tensor", "magic", "lod-start", "lod-order", "lod-height")
            }


def test_damaged_programs_and_foreign_files_are_named(tmp_path):
    assert rules(CORPUS / "foreign" / "pointer.pdiparams") == ["magic"]
    path = lay(tmp_path, {"m.pdiparams": ones(1), "m.pdmodel": b"version https://git-lfs"})
    with pytest.raises(DataError, match=r"m\.pdmodel: .*LFS"):
        lodtool.inspect(path)
    with pytest.raises(DataError, match="name its weights"):
        lodtool.inspect(PROTO.with_suffix(".pdmodel"))


def test_the_program_is_never_the_output(tmp_path):
    path = lay(tmp_path, {"m.pdiparams": ones(1), "m.pdmodel": protobuf([variable("a", [1])])})
    with pytest.raises(UsageError, match="is the input"):
        lodtool.convert(path, tmp_path / "m.pdmodel", to="npz", force=True)


def test_a_missing_extra_gives_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(extras.MODULES, "models", ("not_installed",))
    bare = lay(tmp_path, {"a.pdiparams": ones(1), "a.safetensors": b""})
    lodtool.convert(bare, tmp_path / "a.npz")
    for path in (PROTO, CORPUS / "variables" / "sparse.varmsg", tmp_path / "a.safetensors"):
        with pytest.raises(UsageError, match=r"pip install '\.\[models\]'"):
            lodtool.inspect(path)


def test_a_large_file_is_inspected_by_its_headers_and_streams(tmp_path, monkeypatch):
    path, read = lay(tmp_path, {"a.pdiparams": ones(*[1 << 18] * 32)}), []
    original = FileHandle.read_into

    def counting(self, offset, target):
        read.append(len(target))
        original(self, offset, target)

    monkeypatch.setattr(FileHandle, "read_into", counting)
    assert len(names(path)) == 32 and sum(read) < 1 << 18
    for name, options in [
        ("a.safetensors", {}),
        ("a.npz", {}),
        ("a.pdparams", {"keys": "variables"}),
        ("b.pdiparams", {"cast": "float32:float64"}),
    ]:
        tracemalloc.start()
        lodtool.convert(path, tmp_path / name, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10 << 20, name


def test_nan_is_found_and_a_cast_names_the_variable(tmp_path):
    path = lay(tmp_path, {"a": ones(1), "b": reference.tensor(np.float32([np.nan, 1e9]))}).parent
    (finding,) = lodtool.validate(path, finite=True)[0].findings
    assert (finding.rule, finding.location.field) == ("non-finite", "b")
    with pytest.raises(DataError, match="field b: --cast would lose"):
        lodtool.convert(path, path / ".a.npz", cast="float32:float16")


def test_weights_pass_through_pipes_json_and_recordio(tmp_path):
    done = run("convert", "-", "-o", "-", "--to", "safetensors", stdin=PROTO.read_bytes())
    assert "numbered" in done.err
    back = run("convert", "-", "-o", "-", "--to", "pdiparams", stdin=done.stdout)
    assert back.stdout == PROTO.read_bytes()
    for name in ("a.jsonl", "a.recordio"):
        lodtool.convert(PROTO, tmp_path / name)
        lodtool.convert(tmp_path / name, tmp_path / f"{name}.pdiparams")
        assert (tmp_path / f"{name}.pdiparams").read_bytes() == PROTO.read_bytes()
    with pytest.raises(DataError, match="each variable once"):
        lodtool.convert(CORPUS / "valid" / "clicks.recordio", tmp_path / "b.pdiparams")


def test_inspect_lists_many_variables_with_their_keys(tmp_path):
    assert "bn.weight" in run("inspect", PROTO.parent).out
    said = run("inspect", lay(tmp_path, {"a.pdiparams": ones(*range(100))})).out
    assert ["f99", "float32", "[99]", "0"] in map(str.split, said.splitlines())

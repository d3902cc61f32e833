import json

import ml_dtypes
import numpy as np
import pytest

import lodtool
from lodtool import DataError, LoDTensor

from . import reference
from .support import CORPUS, case_id, cases, run

CLEAN = b'{"words":[4,8],"label":0}\n{"words":[15,16,23],"label":1}\n'


@pytest.fixture
def write(tmp_path):
    def write(text, **options):
        (tmp_path / "in").write_bytes(text.encode() if isinstance(text, str) else text)
        lodtool.write(tmp_path / "in", tmp_path / "out", force=True, **options)
        return list(lodtool.open(tmp_path / "out"))

    return write


def dumps(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("case", cases("valid"), ids=case_id)
def test_scan_then_write_gives_the_same_records(case, raw, write, tmp_path):
    lines = list(lodtool.scan(CORPUS / case["file"], raw=raw))
    assert raw or lines == case.get("scan", lines)
    write(dumps(lines))
    assert reference.read(tmp_path / "out") == reference.read(CORPUS / case["file"])


def test_the_forms(write, tmp_path):
    write(CLEAN, batch_size=2, fields=["words", "label"])
    assert run("scan", tmp_path / "out").out == (
        '{"f0":{"dtype":"int64","shape":[5,1],"lod":[[0,2,5]],"data":[4,8,15,16,23]},'
        '"f1":{"dtype":"int64","shape":[2,1],"lod":[],"data":[0,1]}}\n'
    )
    assert run("scan", tmp_path / "out", "--nested").out == '{"f0":[[4,8],[15,16,23]],"f1":[0,1]}\n'
    assert run("scan", tmp_path / "out", "--samples", "--names", "words,label").stdout == CLEAN


@pytest.mark.parametrize("name", ["documents", "deep", "empty_sequences"])
def test_nested_lists_come_back(name, write):
    path = CORPUS / f"valid/{name}.recordio"
    fields = [
        f"{f.name}:{f.dtype}{f.shape[1:]}/{f.lod_levels}" for f in lodtool.inspect(path)[0].fields
    ]
    assert write(dumps(lodtool.scan(path, nested=True)), nested=True, field=fields) == list(
        lodtool.open(path)
    )


@pytest.mark.parametrize(
    "records", [slice(5, 9), slice(-3, None), slice(390, 420), slice(9, 2), slice(900, None)]
)
def test_ranges_span_inputs(records):
    paths = [CORPUS / "valid/sentences.recordio", CORPUS / "valid/documents.recordio"]
    assert (
        list(lodtool.scan(paths, records=records, fields=["f1"]))
        == list(lodtool.scan(paths, fields=["f1"]))[records]
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"])
def test_floats_read_back_the_same(name, write, tmp_path):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    codes = np.arange(min(256**dtype.itemsize, 65536), dtype=f"u{dtype.itemsize}")
    if name == "float32":
        # The last one's shortest text rounds wrongly by way of float64.
        codes = np.append(codes * 65537, np.uint32(0x15AE43FD))
    with np.errstate(invalid="ignore"):
        tensor = LoDTensor(codes.view(dtype)[~np.isnan(codes.view(dtype))])
    path = reference.write(tmp_path / "a", [reference.record(tensor)])
    assert write(dumps(lodtool.scan(path))) == [(tensor,)]


def test_floats_take_the_shortest_text(tmp_path):
    values = [np.array([0.1, np.nan, -np.inf], dtype) for dtype in ("f2", "f4", "f8")]
    path = reference.write(tmp_path / "a", [reference.record(*map(reference.tensor, values))])
    assert run("scan", path).out.count('[0.1,"NaN","-Infinity"]') == 3


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
        CLEAN.rstrip(),
        b'{"label":0,"words":[4,8]}\n{"words": [15, 16, 23], "label": 1}\n',
    ],
)
def test_files_as_people_save_them(text, write):
    assert write(text, batch_size=2) == write(CLEAN, batch_size=2)


def test_late_lines_widen_the_type(write, tmp_path):
    text = '{"a":1,"b":[],"pad":"%s"}\n' % ("x" * 3000) * 1000 + '{"a":1.5,"b":[[0.5]]}\n'
    ((a, b),) = write(text, fields=["a", "b"], batch_size=2000)
    assert (a.data.dtype, a.data[-1, 0], a.data[0, 0]) == (np.float64, 1.5, 1)
    assert (b.data.tolist(), len(b.lod)) == ([[0.5]], 2)
    options = ("--fields", "a,b", "--batch-size", 2000, "-o", "-")
    assert run("write", *options, stdin=text.encode()).stdout == (tmp_path / "out").read_bytes()


def test_fields_follow_natural_order_or_the_declarations(write):
    line = '{"x10":10,"x2":2,"x1":1}'
    assert [t.data.item() for t in write(line)[0]] == [1, 2, 10]
    assert [t.data.item() for t in write(line, field=["x2:int8", "x10:int8", "x1:int8"])[0]] == [
        2,
        10,
        1,
    ]


def test_declared_rows(write):
    expected = [(LoDTensor(np.arange(4, dtype="f4").reshape(1, 2, 2)),)]
    assert write('{"a":[[0,1],[2,3]]}', field=["a:float32[2,2]"]) == expected
    assert write('{"a":[0,1,2,3]}', field=["a:float32[2,2]"]) == expected
    assert write('{"a":[7]}', field=["a:int8"]) == [(LoDTensor(np.int8([[7]]), [[0, 1]]),)]


@pytest.mark.parametrize(
    ("line", "field", "says"),
    [
        ('{"b":1}', [], "field a: the key is missing"),
        ('{"a":1,"b":1}', [], "field b.*--fields"),
        ('{"a":null}', [], "field a.*null"),
        ('{"a":"7"}', [], "field a.*string"),
        ('{"a":true}', [], "field a.*true"),
        ('{"a":[1]}', [], "field a.*a list"),
        ('{"a":9223372036854775808}', [], "field a.*does not fit int64"),
        ('{"a":99999999999999999999}', [], "field a.*does not fit int64"),
        ('{"a":9007199254740993}\n{"a":0.5}', [], "field a.*does not fit float64"),
        ('{"a":300}', ["a:uint8"], "field a.*does not fit uint8"),
        ('{"a":1.5}', ["a:int32"], "field a.*--field"),
        ('{"a":1e9}', ["a:float16"], "field a.*does not fit float16"),
        ('{"a":1}\r{"a":1}', [], "CR alone"),
        ('{"a":', [], "not JSON"),
        ("[" * 5000, [], "not JSON"),
        ("7", [], "expected an object"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_name_line_and_field(line, field, says, write, tmp_path):
    with pytest.raises(DataError, match=f"line 3.*{says}"):
        write('{"a":1}\n\n' + line + '\n{"a":2}\n', field=field, batch_size=8)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("shape", "says"), [([2, 1], "does not match 1 values"), ([2**64 - 1] * 2, "negative dim")]
)
def test_every_lines_shape_is_checked(shape, says, tmp_path):
    good = {"dtype": "int64", "shape": [1, 1], "lod": [], "data": [1]}
    (tmp_path / "in.jsonl").write_text(dumps([{"t": good}, {"t": good | {"shape": shape}}]))
    with pytest.raises(DataError, match=f"line 2, field t: .*{says}"):
        list(lodtool.scan(tmp_path / "in.jsonl"))


def test_bare_nan_as_python_saves_it(write):
    line = {"NaN": [1.5, float("nan"), -float("inf")]}
    assert write(json.dumps(line)) == write('{"NaN":[1.5,"NaN","-Infinity"]}')


def test_utf16_is_named(write):
    with pytest.raises(DataError, match="UTF-16"):
        write(CLEAN.decode().encode("utf-16"))


def test_an_invalid_lod_is_shown_but_not_written(write):
    lines = list(lodtool.scan(CORPUS / "invalid/descending.recordio"))
    assert not lodtool.lod.check(lines[19]["f0"]["lod"])
    with pytest.raises(DataError, match=r"line 20, field f0.*lod-order"):
        write(dumps(lines))


@pytest.mark.parametrize("name", ["documents", "empty_sequences", "deep", "images"])
def test_samples_are_the_same_in_pieces(name, monkeypatch):
    path = CORPUS / "valid" / f"{name}.recordio"
    lines = [list(lodtool.scan(path, records=slice(n, n + 1), samples=True)) for n in (0, -2)]
    monkeypatch.setattr("lodtool.formats.json_text.PIECE_VALUES", 1)
    assert [
        list(lodtool.scan(path, records=slice(n, n + 1), samples=True)) for n in (0, -2)
    ] == lines


def test_lines_are_the_same_in_groups(write, monkeypatch):
    rows = [{"a": [[n] * (n % 3)] * (n % 2 + 1), "b": n / 2 if n > 40 else n} for n in range(50)]
    text = "\n\n".join(map(json.dumps, rows)).encode()
    whole = write(text, batch_size=8)
    monkeypatch.setattr("lodtool.formats.json_lines._GROUP_BYTES", 100)
    monkeypatch.setattr("lodtool.formats.jsonl_in._TEXT_BYTES", 500)
    assert write(text, batch_size=8) == whole
    with pytest.raises(lodtool.DataError, match="line 101, field b"):
        write(text + b'\n\n{"a": [[1]], "b": true}', batch_size=8)

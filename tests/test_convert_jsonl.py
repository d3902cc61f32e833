"""`convert` to and from JSON Lines."""

import json

import pytest

import lodtool
from lodtool import DataError, UsageError
from tests import reference
from tests.support import CORPUS, case_id, cases

SENTENCES = CORPUS / "valid" / "sentences_uncompressed.recordio"


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("case", cases("valid"), ids=case_id)
def test_records_come_back_byte_for_byte(case, tmp_path):
    source, text, back = CORPUS / case["file"], tmp_path / "a.jsonl", tmp_path / "b.recordio"
    assert lodtool.convert(source, text).records == len(lines(text)) == case["records"]
    lodtool.convert(text, back)
    assert reference.read(back) == reference.read(source)


def test_samples_come_back_in_records_of_the_batch_size(tmp_path):
    text, back = tmp_path / "a.ndjson", tmp_path / "b.recordio"
    lodtool.convert(SENTENCES, text, rows="samples", names=["words", "label"])
    wanted = list(lodtool.scan(SENTENCES, samples=True))
    assert lines(text) == [{"words": s["f0"], "label": s["f1"]} for s in wanted]
    lodtool.convert(text, back, batch_size=7, fields=["words", "label"])
    assert list(lodtool.scan(back, samples=True)) == wanted
    assert len(reference.read(back)) == -(-len(wanted) // 7)


def test_names_fields_records_and_casts_pass_through_a_table(tmp_path):
    rows = [{"id": 2**53 + n, "x": [n / 2] * n, "note": "text"} for n in range(6)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"fields": ["x", "id"], "records": slice(1, None), "cast": ["float64:float16"]}
    lodtool.convert(tmp_path / "a.jsonl", tmp_path / "t.parquet", batch_size=2, **options)
    lodtool.convert(tmp_path / "t.parquet", tmp_path / "b.jsonl")
    first, _ = lines(tmp_path / "b.jsonl")
    assert list(first) == ["x", "id"] and first["id"]["data"] == [2**53 + 2, 2**53 + 3]
    data = [1, 1, 1.5, 1.5, 1.5]
    assert first["x"] == {"dtype": "float16", "shape": [5, 1], "lod": [[0, 2, 5]], "data": data}


def test_refusals_leave_no_output(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": [1]}\n{"x": [null]}\n')
    with pytest.raises(DataError, match="line 2, field x: found null"):
        lodtool.convert(tmp_path / "a.jsonl", tmp_path / "t.arrow")
    with pytest.raises(DataError, match="3 samples but field f0 has 12"):
        uneven = CORPUS / "valid" / "uneven_fields.recordio"
        lodtool.convert(uneven, tmp_path / "b.jsonl", rows="samples")
    with pytest.raises(UsageError, match="--dialect does not apply"):
        lodtool.convert(SENTENCES, tmp_path / "b.jsonl", dialect="go")
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]

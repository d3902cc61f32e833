import json
import re

import numpy as np
import pytest

import lodtool

from . import reference
from .support import CORPUS, case_id, cases, run, sentences


def matching(report, wanted):
    return [f for f in report.to_json()["findings"] if wanted.items() <= f.items()]


@pytest.mark.parametrize("case", cases("valid", "unusual", "dialect"), ids=case_id)
def test_sound_files_from_the_real_writers(case):
    path = CORPUS / case["file"]
    (report,) = lodtool.validate(path)
    assert report.valid and report.records == case["records"] == lodtool.count(path)
    assert set(report.totals) == {case.get("warning")} - {None}
    assert lodtool.validate(path, strict=True)[0].valid == ("warning" not in case)
    assert lodtool.validate(path, finite=True)[0].totals["non-finite"] or "finite_fault" not in case
    (summary,) = lodtool.inspect(path)
    assert summary.chunks == case.get("chunks", summary.chunks)
    assert summary.dialect == case.get("dialect", "fluid")


@pytest.mark.parametrize("case", cases("invalid", "damaged", "damaged dialect"), ids=case_id)
def test_faulty_files(case):
    (report,) = lodtool.validate(CORPUS / case["file"])
    assert not report.valid and matching(report, case["finding"])
    assert re.search(case.get("says", ""), " ".join(f.message for f in report.findings))
    if case["kind"] == "invalid":
        blamed = {f.location.record for f in report.findings if f.severity == "error"}
        assert blamed == {case["finding"]["record"], *case.get("also", ())}


@pytest.mark.parametrize("case", cases("absolute"), ids=case_id)
def test_absolute_offsets(case):
    (report,) = lodtool.validate(CORPUS / case["file"], absolute=True)
    assert matching(report, case["finding"]) if "finding" in case else report.valid


@pytest.mark.parametrize("case", cases("foreign"), ids=case_id)
def test_other_formats_are_named(case, tmp_path):
    (tmp_path / "data").write_bytes((CORPUS / case["file"]).read_bytes())
    with pytest.raises(lodtool.DataError, match=case["says"]):
        lodtool.inspect(tmp_path / "data")


def test_no_records_is_an_error_unless_allowed():
    path = CORPUS / "invalid/nothing.recordio"
    assert lodtool.validate(path)[0].totals == {"empty": 1}
    assert lodtool.validate(path, allow_empty=True)[0].valid


def test_the_list_is_capped_and_the_totals_are_not(tmp_path):
    bad = [reference.record(reference.tensor([1, 2], [[0, 3]])), b"junk"] * 2000
    (report,) = lodtool.validate(reference.write(tmp_path / "a", bad))
    assert report.totals == {"lod-height": 2000, "tensor": 2000}
    assert [f.location.record for f in report.findings] == list(range(100))


def test_fluid_records_that_are_not_tensors_never_pass(tmp_path):
    path = reference.write(tmp_path / "a", [b"text"] * 3)
    assert not lodtool.validate(path)[0].valid
    assert lodtool.validate(path, container=True)[0].valid
    (report,) = lodtool.validate(CORPUS / "dialects/go_opaque.recordio")
    assert (report.valid, report.checked) == (True, "container")


def test_one_bad_record_among_go_tensors_is_an_error(tmp_path):
    with lodtool.Writer(tmp_path / "a", dialect="go") as out:
        out.write([np.arange(3)])
        out.write_raw(b"text")
    assert lodtool.validate(tmp_path / "a")[0].totals == {"tensor": 1}


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda r: reference.chunk(r) + reference.chunk([]), "no records"),
        (lambda r: reference.chunk(r, block=60000), "body"),
        (lambda r: reference.sealed(b"snappy\0" * 2 + reference.chunk(r)[20:], len(r)), "magic"),
    ],
)
def test_layouts_that_fluid_would_misread(make, says, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=50000, dtype="uint8")
    (tmp_path / "a").write_bytes(make([reference.record(reference.tensor(noise))]))
    (report,) = lodtool.validate(tmp_path / "a")
    assert report.valid and report.findings[0].rule == "fluid-misreads"
    assert says in report.findings[0].message


def test_a_schema_change_between_inputs_is_a_warning(tmp_path):
    words = reference.write(tmp_path / "a", [reference.record(*sentences(1)[0])])
    first, second = lodtool.validate([words, CORPUS / "valid/images.recordio"])
    assert (first.totals, second.totals, second.valid) == ({}, {"schema": 4}, True)


def test_the_command_reads_a_pipe_and_prints_json():
    data = (CORPUS / "invalid/too_few_rows.recordio").read_bytes()
    report = json.loads(run("validate", "-", "--json", stdin=data, code=1).out)
    assert [report["findings"][0][key] for key in ("rule", "record", "chunk")] == [
        "lod-height",
        13,
        1,
    ]

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, SelectedRows, from_message, to_message
from lodtool.wire.varmsg import routing_of
from tests.support import CORPUS, run

DENSE = LoDTensor(np.full((512, 8, 4, 2), 31.9, np.float32), [[1, 3, 8]])
SPARSE = SelectedRows(range(564), 1000, np.full((564, 128), 32.7, np.float32))
OTHERS = [LoDTensor(np.bool_(True)), LoDTensor(np.empty((0, 3))), SelectedRows([], 0, [[1]])]


@pytest.mark.parametrize("variable", [DENSE, SPARSE, *OTHERS])
def test_both_forms_come_back(variable):
    assert from_message(to_message("w", variable)) == ("w", variable)
    message, attachment = to_message("w", variable, attach=True)
    assert from_message(message, attachment) == ("w", variable) and len(message) < 40


def test_the_attachment_is_laid_out_as_brpc_has_it():
    values, rows = SPARSE.values.tobytes(), SPARSE.rows.tobytes()
    parts = struct.pack("<iq", 8, len(values)), values, struct.pack("<iq", 9, len(rows)), rows
    assert to_message("w", SPARSE, attach=True)[1] == b"".join(parts)


def test_routing_fields_travel():
    message = to_message("w", np.ones(1), trainer_id=3, table_name="t")
    assert routing_of(message) == {
        "out_varname": "",
        "profile": 0,
        "trainer_id": 3,
        "table_name": "t",
    }
    with pytest.raises(lodtool.UsageError):
        to_message("w", DENSE, trainer="x")


@pytest.mark.parametrize("name", ["dense.varmsg", "sparse.varmsg"])
def test_files_from_fluids_schema_come_back_byte_for_byte(tmp_path, name):
    lodtool.convert(CORPUS / "variables" / name, tmp_path / name)
    assert (tmp_path / name).read_bytes() == (CORPUS / "variables" / name).read_bytes()


def test_a_message_is_known_in_a_pipe():
    assert '"rows":[0,1,2' in run("scan", "-", stdin=to_message("w", SPARSE)).out


def test_faults_are_named():
    message, attachment = to_message("w", SPARSE, attach=True)
    for arguments, says in [
        ((message,), "attachment may be missing"),
        ((message, attachment[:-1]), "attached field 9"),
        ((message, attachment * 2), "once each"),
        ((b"\x0a\x01w\x10\x02",), "NCCL"),
        ((b"",), "no varname"),
        ((to_message("w", DENSE)[:-1],), "cut short"),
    ]:
        with pytest.raises(DataError, match=says):
            from_message(*arguments)


@given(st.integers(0, 40), st.binary(min_size=1, max_size=10))
def test_any_damage_parses_or_is_a_data_error(at, noise):
    message = to_message("w", LoDTensor(np.ones((3, 1), np.float32), [[0, 3]]))
    try:
        name, variable = from_message(message[:at] + noise + message[at + len(noise) :])
    except DataError:
        return
    assert from_message(to_message(name, variable)).variable == variable


def test_a_model_is_not_one_message(tmp_path):
    model = CORPUS / "params" / "proto" / "model.pdiparams"
    with pytest.raises(DataError, match="--fields"):
        lodtool.convert(model, tmp_path / "a.varmsg")
    lodtool.convert(model, tmp_path / "a.varmsg", fields=["conv2d_0.w_0"])
    assert from_message((tmp_path / "a.varmsg").read_bytes()).name == "conv2d_0.w_0"

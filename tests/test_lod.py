import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lodtool import DataError, LodError, LoDTensor, lod
from lodtool.model.column import Column
from lodtool.model.rules import RULES, first_faults

from .support import datasets

THREE = [[0, 2], [0, 1, 3], [0, 2, 4, 5]]


def lists(levels):
    return [level.tolist() for level in levels]


def test_absolute_and_back():
    assert lists(lod.to_absolute(THREE)) == [[0, 5], [0, 2, 5], [0, 2, 4, 5]]
    assert lists(lod.to_relative(lod.to_absolute(THREE))) == THREE


def test_relative_form_refuses_to_guess_the_owner_of_an_empty_sequence():
    assert lists(lod.to_relative([[0, 5], [0, 0, 5, 5]])) == [[0, 3], [0, 0, 5, 5]]
    with pytest.raises(DataError, match="empty sequence at row 2"):
        lod.to_relative([[0, 2, 5], [0, 2, 2, 5]])


def test_lengths_and_back():
    assert lists(lod.to_lengths(THREE)) == [[2], [1, 2], [2, 2, 1]]
    assert lists(lod.from_lengths([[2], [1, 2], [2, 2, 1]])) == THREE


def test_sub_lod_and_append():
    levels = [[0, 2, 4, 5], [0, 1, 6, 8, 10, 11], [0, 2, 5, 7, 10, 12, 15, 17, 20, 24, 26, 29]]
    lengths, rows = lod.sub_lod(levels, 1, 2, level=0)
    assert (lists(lengths), rows) == ([[2], [2, 2], [2, 3, 4, 2]], (15, 26))
    longer = lod.append([[0, 2], [0, 1, 6], [0, 2, 5, 7, 10, 12, 15]], lengths)
    assert lists(longer) == [[0, 2, 4], [0, 1, 6, 8, 10], [0, 2, 5, 7, 10, 12, 15, 17, 20, 24, 26]]


def test_expand():
    assert LoDTensor([0, 1]).expand([[0, 3, 5]], level=0) == LoDTensor([0, 0, 0, 1, 1], [[0, 3, 5]])
    assert LoDTensor([7, 8]).expand(THREE, level=1) == LoDTensor([7, 7, 8, 8, 8], THREE)


def test_split_and_merge():
    whole = LoDTensor(np.arange(20), [[0, 2, 4, 5, 6], [0, 1, 6, 8, 13, 15, 20]])
    a, b = whole.split(2)
    assert a == LoDTensor(np.arange(13), [[0, 2, 4], [0, 1, 6, 8, 13]])
    assert b == LoDTensor(np.arange(13, 20), [[0, 1, 2], [0, 2, 7]])
    assert LoDTensor.merge([a, b]) == whole != a
    assert [part.samples for part in whole.split(3)] == [1, 1, 2]
    assert len(whole.split(9)) == 4


@pytest.mark.parametrize(
    ("levels", "height", "absolute", "rule"),
    [
        ([], 3, False, None),
        ([[0, 1, 3, 3, 4, 5]], 5, False, None),
        ([[0, 1, 3, 2, 5]], None, False, "lod-order"),
        ([[0]], None, False, "lod-short"),
        ([[1, 5]], 5, False, "lod-start"),
        (THREE, 9, False, "lod-height"),
        ([[0, 3], [0, 1, 3]], 3, False, "lod-levels"),
        ([[0, 2]], 0, False, "lod-height"),
        ([[0, 2**32 + 5]], 5, False, "lod-height"),
        ([[0, 5], [0, 2, 5]], 5, True, None),
        ([[0, 5], [0, 3, 2, 5]], 5, True, "lod-order"),
        ([[0, 3, 5], [0, 2, 5]], 5, True, "lod-levels"),
        ([[0, 2], [0, 2, 5]], None, True, "lod-height"),
    ],
)
def test_rules(levels, height, absolute, rule):
    assert next((f.rule for f in lod.faults(levels, height, absolute=absolute)), None) == rule
    assert (lod.check_abs if absolute else lod.check)(levels, height) is (rule is None)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: LoDTensor([1, 2], [0, 2]),
        lambda: LoDTensor([1, 2], [[0, 1.5]]),
        lambda: LoDTensor([[1], [2, 3]]),
        lambda: LoDTensor(["a"]),
        lambda: LoDTensor.from_lengths([1, 2], [[3]]),
        lambda: LoDTensor([1, 2], [[0, 2]]).slice(0, 2),
        lambda: LoDTensor([1, 2], [[0, 3]]).slice(0, 1),
        lambda: LoDTensor(1.0).split(2),
        lambda: LoDTensor([1, 2]).expand([[0, 3]]),
        lambda: LoDTensor.merge([LoDTensor(np.ones((1, 2, 3))), LoDTensor(np.ones((1, 3, 2)))]),
        lambda: LoDTensor.merge([LoDTensor([1]), LoDTensor([1.0])]),
    ],
)
def test_mistakes_are_lod_errors(mistake):
    with pytest.raises(LodError):
        mistake()


def test_repr_is_brief():
    assert repr(LoDTensor([4, 8], [[0, 2]])) == "LoDTensor(int64[2], lod=[[0, 2]], data=[4, 8])"
    assert len(repr(LoDTensor(np.arange(10**5), [np.arange(10**5 + 1)]))) < 130


LEVEL = st.one_of(
    st.lists(st.integers(-1, 4), max_size=4),
    st.lists(st.integers(0, 3), min_size=1, max_size=3).map(lambda ends: [0, *sorted(ends)]),
)


@settings(max_examples=300)
@given(st.data(), st.integers(1, 3), st.booleans())
def test_bulk_rules_equal_the_plain_ones(data, depth, absolute):
    one = st.tuples(st.lists(LEVEL, min_size=depth, max_size=depth), st.integers(0, 3))
    cases = data.draw(st.lists(one, min_size=1, max_size=6))
    column = Column.from_tensors([LoDTensor(np.zeros(height), levels) for levels, height in cases])
    found = [RULES[rule] for rule in first_faults(column.levels, column.heights, absolute)]
    faults = [lod.faults(levels, height, absolute=absolute) for levels, height in cases]
    assert found == [each[0].rule if each else "" for each in faults]


@given(datasets())
def test_a_column_is_its_tensors_merged(records):
    tensors = [record[0] for record in records]
    column = Column.from_tensors(tensors)
    assert column.merged() == LoDTensor.merge(tensors)
    assert Column.from_tensor(column.merged(), column.samples).tensors() == tensors
    assert LoDTensor.merge(column.merged().split(3)) == column.merged()

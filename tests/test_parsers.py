"""The lock-step parser against the plain one, and both against independent bytes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lodtool import DataError, LoDTensor, limits, lod
from lodtool.model.column import Column
from lodtool.wire import lockstep
from lodtool.wire.columns import encode_columns
from lodtool.wire.records import Records
from lodtool.wire.tensors import parse_record
from lodtool.wire.values import decode_record, encode_tensor

from . import reference
from .support import datasets


def assert_parsers_agree(records):
    parsed = lockstep.parse_records(Records.join(records))
    found = dict.fromkeys(parsed.broken.tolist())
    for group in parsed.groups:
        columns = [column.tensors() for column in group.columns]
        for at, number in enumerate(group.index.tolist()):
            assert number not in found
            found[number] = tuple(column[at] for column in columns)
    for number, record in enumerate(records):
        try:
            expected = decode_record(record)
        except DataError:
            expected = None
        assert found[number] == expected


@given(datasets(min_records=15))
def test_decoding_and_encoding_are_exact(records):
    encoded = [reference.record(*record) for record in records]
    assert [decode_record(one) for one in encoded] == records
    assert_parsers_agree(encoded)
    (group,) = lockstep.parse_records(Records.join(encoded)).groups
    assert list(map(bytes, encode_columns(group.columns, len(records)))) == encoded


@settings(max_examples=150)
@given(datasets(min_records=20), datasets(min_records=15), st.randoms(use_true_random=False))
def test_mixed_and_mangled_records(first, second, random):
    encoded = [bytearray(reference.record(*record)) for record in first + second]
    random.shuffle(encoded)
    for record in random.sample(encoded, random.randrange(20)):
        at = random.randrange(min(len(record), 90))
        record[at : at + random.choice([0, 1, 1, 1, 999])] = [
            random.choice([0, 1, 8, 16, 128, 255])
        ]
    assert_parsers_agree([*map(bytes, encoded), b"", b"\0", bytes(4)])


def one_sample(random, tallest):
    heights = [random.choice([0, 1, 2, random.randrange(tallest + 1)]) for _ in range(3)]
    return (
        LoDTensor(np.ones((heights[0], 1), "int64"), [[0, heights[0]]]),
        LoDTensor(np.ones((heights[1], 200), "uint8")),
        LoDTensor(np.ones(heights[2], "float16"), [[0, heights[2]]]),
    )


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.sampled_from([127, 130]), st.integers(0, 2))
def test_stencils_take_only_what_the_plain_parser_and_rules_accept(random, tallest, changes):
    records = [one_sample(random, tallest) for _ in range(20)]
    encoded = [bytearray(reference.record(*record)) for record in records]
    (group,) = lockstep.parse_records(Records.join(encoded)).groups
    assert list(map(bytes, encode_columns(group.columns, 20))) == encoded
    for record in random.sample(encoded, changes):
        at = random.randrange(min(len(record), 110))
        record[at : at + random.choice([0, 1, 1, 1, 1, 999])] = [random.choice([0, 1, 2, 128])]
    assert_parsers_agree(list(map(bytes, encoded)))

    framed = Records.join(encoded)
    for group in lockstep.parse_records(framed).groups:
        for column in group.columns:
            valid = [lod.check(tensor.lod, tensor.height) for tensor in column.tensors()]
            assert (column.first_faults() == 0).tolist() == valid
    if schema := lockstep.stencilled_schema(framed):
        for record in encoded:
            assert tuple(t.type for t in parse_record(bytes(record), 0, len(record))) == schema
            assert all(lod.check(t.lod, t.height) for t in decode_record(bytes(record)))
    else:
        assert changes or max(t.height for record in records for t in record) > 127


def test_an_invalid_lod_is_encoded_as_it_is():
    for offsets in ([1, 2], [0, 1], [0, 1, 2], [2]):
        tensors = [LoDTensor([7, 8], [[0, 2]]), LoDTensor([7, 8], [offsets]), LoDTensor([9], [[0]])]
        for count in (2, 3):
            encoded = encode_columns([Column.from_tensors(tensors[:count])], count)
            assert list(map(bytes, encoded)) == [reference.record(t) for t in tensors[:count]]


def test_dims_of_every_width():
    shapes = [(1, 1, 1), (127, 0, 128), (0, 16384, 3), (0, 2**21, 2), (300, 2, 1), (0, 2**30, 1)]
    descs = [b"\x08\x14" + b"".join(b"\x10" + reference.varint(d) for d in s) for s in shapes]
    streams = [
        reference.tensor(np.zeros(np.prod(shape), "uint8"), desc=desc)
        for shape, desc in zip(shapes, descs, strict=True)
    ]
    for count in range(1, len(streams) + 1):
        assert_parsers_agree([reference.record(stream) for stream in streams[:count]] * 15)


@pytest.mark.parametrize("name", reference.DTYPE_IDS)
def test_every_dtype(name):
    tensor = LoDTensor(np.array([[0], [1]]).astype(getattr(ml_dtypes, name, name)), [[0, 2]])
    assert b"".join(encode_tensor(tensor)) == reference.tensor(tensor.data, tensor.lod)
    assert decode_record(reference.record(tensor)) == (tensor,)


@pytest.mark.parametrize(
    ("record", "says"),
    [
        (reference.u32(limits.MAX_FIELDS + 1), "over the limit"),
        (reference.record(reference.tensor([1], [[0, 1]] * 65)), "65 levels"),
        (reference.record(reference.tensor(np.zeros([1] * 10))), "10 dims"),
        (reference.record(reference.tensor(np.zeros((2**40, 0)))), "empty shape"),
    ],
    ids=["fields", "levels", "rank", "empty"],
)
def test_limits(record, says):
    with pytest.raises(DataError, match=says):
        decode_record(record)
    assert len(lockstep.parse_records(Records.join([record] * 20)).broken) == 20

"""`convert --cast` against exact arithmetic, and `convert --from-abs`."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import lodtool
from lodtool import DataError, LoDTensor, UsageError, lod
from lodtool.model import casts
from lodtool.model.dtypes import BY_NAME, DTYPES
from tests import reference
from tests.support import CORPUS, random_tensor, run

POWERS = [
    2**n + step for n in (3, 4, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)
]
INTEGERS = [sign * n for n in (0, 1, 2, 448, 449, 57344, 65504, *POWERS) for sign in (1, -1)]
FLOATS = [0.5, 1 / 3, 464.0, 465.0, 61439.0, 61440.0, 65519.0, 65520.0, 3.4e38, 3.5e38, 1e300]
FLOATS += [1e-3, 1e-8, 1e-45, 5e-324, 0.0, math.inf, math.nan]


@cache
def edge_values(dtype):
    if dtype.kind == "bool":
        return np.array([False, True])
    if dtype.kind == "int":
        bounds = np.iinfo(dtype.numpy)
        return np.array([n for n in INTEGERS if bounds.min <= n <= bounds.max], dtype.numpy)
    reals = [*map(float, INTEGERS), *FLOATS, *(-x for x in FLOATS)]
    if dtype.kind == "complex":
        reals += [1j, 2 + 1e-30j, complex(1, 1e300), complex(1, math.inf), complex(1, math.nan)]
    with np.errstate(all="ignore"):
        return np.array(reals).astype(dtype.numpy)


def plain(values, dtype):
    return (values.astype(np.float64) if dtype.kind == "float" else values).tolist()


def nearest(number, dtype):
    """Round half to even. None if the result would not be finite."""
    info = ml_dtypes.finfo(dtype.numpy)
    step = Fraction(2) ** (max(math.frexp(number)[1] - 1, info.minexp) - info.nmant)
    rounded = round(Fraction(number) / step) * step
    return float(rounded) if abs(rounded) <= float(info.max) else None


def expected(number, old, new):
    """The new value, or None if the cast must be refused."""
    if new.kind == "complex":
        half = BY_NAME[f"float{new.itemsize * 4}"]
        parts = [expected(part, old, half) for part in (number.real, number.imag)]
        return None if None in parts else complex(*parts)
    if number.imag != 0:
        return None
    number = number.real
    if not math.isfinite(number):
        lacks_it = math.isinf(number) and new.name == "float8_e4m3fn"
        return number if new.kind == "float" and not lacks_it else None
    if new.kind == "float":
        rounded = nearest(number, new)
        return rounded if old.kind in ("float", "complex") or rounded == number else None
    low, high = (0, 1) if new.kind == "bool" else (np.iinfo(new.numpy).min, np.iinfo(new.numpy).max)
    return int(number) if number == int(number) and low <= number <= high else None


@pytest.mark.parametrize("old", DTYPES, ids=lambda dtype: dtype.name)
def test_every_pair_of_dtypes(old):
    values, wrong = edge_values(old), []
    for new in DTYPES:
        result, lost = casts.cast(values, old, new)
        assert result.dtype == new.numpy
        for number, got, refused in zip(plain(values, old), plain(result, new), lost, strict=True):
            wanted = expected(number, old, new)
            if refused != (wanted is None) or not (
                refused or got == wanted or str(got) == str(wanted)
            ):
                wrong.append((new.name, number, "refused" if refused else got, wanted))
    assert not wrong


def convert(tmp_path, records, **options):
    source = reference.write(tmp_path / "a.recordio", [reference.record(*r) for r in records])
    lodtool.convert(source, tmp_path / "b.recordio", **options)
    return reference.read(tmp_path / "b.recordio")


def test_casts_change_only_their_dtypes_and_do_not_chain(tmp_path):
    def record(*dtypes):
        return [LoDTensor(np.arange(3).astype(dtype), [[0, 1, 3]]) for dtype in dtypes]

    casts = ["float64:float32", "float32:bfloat16"]
    found = convert(tmp_path, [record("float64", "float32", "int64")], cast=casts)
    assert found == [reference.record(*record("float32", ml_dtypes.bfloat16, "int64"))]


@pytest.mark.parametrize(
    ("value", "cast"),
    [(70000.0, "float64:float16"), (0.5, "float64:int64"), (2**53 + 1, "int64:float64")],
)
def test_a_lost_value_names_its_record_and_nothing_is_written(value, cast, tmp_path):
    columns = [[1, 2], [], [], [value, 3], [value]]
    records = [(LoDTensor([True]), LoDTensor(np.array(c, cast.split(":")[0]))) for c in columns]
    with pytest.raises(DataError, match=f"record 3, field f1: .*{value}"):
        convert(tmp_path, records, cast=[cast])
    assert not (tmp_path / "b.recordio").exists()


@pytest.mark.parametrize("cast", ["float32", "float32:half", "a:b:c", "int8:int8:int8", ""])
def test_a_malformed_cast(cast, tmp_path):
    with pytest.raises(UsageError, match="--cast"):
        convert(tmp_path, [], cast=[cast])


def test_absolute_lods_become_relative(tmp_path):
    rng, records = np.random.default_rng(0), []
    for _ in range(20):
        lengths = [rng.integers(1, 4, 3)]
        for _ in range(2):
            lengths.append(rng.integers(1, 4, lengths[-1].sum()))
        deep = LoDTensor.from_lengths(np.arange(lengths[-1].sum()), lengths)
        records.append([deep, random_tensor(rng, 3), random_tensor(rng, 3, levels=0)])
    absolute = [[LoDTensor(t.data, lod.to_absolute(t.lod)) for t in record] for record in records]
    assert absolute != records
    assert convert(tmp_path, absolute, from_abs=True) == [reference.record(*r) for r in records]


@pytest.mark.parametrize("name", ["descending", "ends_differ", "not_nested"])
def test_a_bad_absolute_lod_is_refused_as_validate_words_it(name, tmp_path):
    source = CORPUS / "absolute" / f"{name}.recordio"
    with pytest.raises(DataError) as caught:
        lodtool.convert(source, tmp_path / "b.recordio", from_abs=True)
    assert caught.value.to_finding() == lodtool.validate(source, absolute=True)[0].findings[0]


def test_both_from_the_command_line(tmp_path):
    source, target = CORPUS / "absolute" / "good.recordio", tmp_path / "b.parquet"
    command = "convert", source, "-o", target
    run(*command, "--records", ":1", code=1)
    assert "record 1, field f0: LoD level 1 has an empty" in run(*command, "--from-abs", code=1).err
    with lodtool.open(source) as old:
        (before,) = old[0]
    run(*command, "--records", ":1", "--from-abs", "--cast", f"{before.data.dtype}:complex64")
    with lodtool.open(target) as new:
        assert new[:] == [
            (LoDTensor(before.data.astype(np.complex64), lod.to_relative(before.lod)),)
        ]

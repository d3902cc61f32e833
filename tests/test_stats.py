import json
import math
import pickle
import sys
from collections import Counter
from fractions import Fraction
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtool
from lodtool import DataError, LoDTensor, UsageError
from lodtool.formats.inputs import Inputs
from lodtool.model import dtypes
from lodtool.model.summaries import Lengths, Values
from lodtool.ops.stats import summarise
from tests import reference
from tests.support import CORPUS, case_id, cases, datasets, run, sentences

VALID = CORPUS / "valid"


def write(path, records, **options):
    return reference.write(path, [reference.record(*record) for record in records], **options)


def summary(values, parts=1):
    total = Values()
    for part in np.array_split(values, parts):
        total.merge(Values.of(part, dtypes.from_numpy(values.dtype)))
    return total


@given(records=datasets())
def test_agrees_with_numpy(tmp_path_factory, records):
    found = lodtool.stats(write(tmp_path_factory.mktemp("stats") / "a", records), jobs=1)
    assert found.records == len(records)
    assert found.batch_sizes == Counter(record[0].samples for record in records)
    for field, tensors in zip(found.fields, zip(*records, strict=True), strict=True):
        values = np.concatenate([t.data.ravel() for t in tensors]).astype(np.float64)
        assert (field.values.count, field.values.zeros) == (len(values), (values == 0).sum())
        assert field.bytes == sum(array.nbytes for t in tensors for array in (t.data, *t.lod))
        if len(values):
            assert (field.values.min, field.values.max) == (values.min(), values.max())
            assert field.values.mean == pytest.approx(values.mean(), rel=1e-12)
            assert field.values.std == pytest.approx(values.std(), rel=1e-12)
        for number, level in enumerate(field.levels):
            batches = [np.diff(t.lod[number]) for t in tensors]
            lengths = np.concatenate(batches)
            assert level.counts == Counter(lengths.tolist())
            assert level.padded == sum(len(batch) * batch.max() for batch in batches)
            for rank in (0, 25, 50, 99, 100):
                assert level.percentile(rank) == pytest.approx(np.percentile(lengths, rank))


@pytest.mark.parametrize("parts", [1, 300])
@pytest.mark.parametrize(
    ("offset", "dtype"), [(1e6, "float32"), (1e9, "float64"), (-1e12, "float64"), (2**40, "int64")]
)
def test_a_large_offset_costs_no_digits(offset, dtype, parts):
    values = (offset + 3 * np.random.default_rng(0).standard_normal(200_000)).astype(dtype)
    found, wide = summary(values, parts), values.astype(np.float64)
    assert found.mean == pytest.approx(wide.mean(), rel=1e-14)
    assert found.std == pytest.approx((wide - offset).std(), rel=1e-12)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integer_extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, high, high - 1, 0, high] * 100, dtype)
    found = summary(values, 7)
    assert (found.min, found.max) == (low, high)
    assert found.mean == pytest.approx(values.astype(np.float64).mean(), rel=1e-14)
    assert found.std == pytest.approx(values.astype(np.float64).std(), rel=1e-14)


@pytest.mark.parametrize("scale", [sys.float_info.max, 1e200, 1e-200, 1e-310])
def test_floats_whose_squares_do_not_fit(scale):
    unit = np.array([1, -1, 1, 0.5])
    found = summary(unit * scale, 2)
    assert found.mean / scale == pytest.approx(unit.mean())
    assert found.std / scale == pytest.approx(unit.std())


def test_equal_values_have_no_spread():
    found = summary(np.full(1000, 0.1), 3)
    assert (found.total, found.std) == (1000 * Fraction(0.1), 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_nan_and_inf_are_counted_apart(dtype):
    found = summary(np.array([1, math.nan, math.inf, -math.inf, 3, 0], dtypes.BY_NAME[dtype].numpy))
    assert (found.count, found.nan, found.inf, found.zeros) == (6, 1, 2, 1)
    assert (found.min, found.max, found.mean) == (0, 3, 4 / 3)
    assert summary(np.array([math.nan])).std is None


@given(st.lists(st.integers(0, 40) | st.integers(0, 10**7), min_size=1), st.integers(3, 50))
def test_a_histogram_holds_every_length_once(lengths, most):
    bins = Lengths(Counter(lengths)).histogram(most)
    assert len(bins) <= most
    assert sum(count for *_, count in bins) == len(lengths)
    assert all(count == sum(low <= n <= high for n in lengths) for low, high, count in bins)


def test_an_outlier_does_not_flatten_the_histogram():
    bins = Lengths(Counter([*range(100)] * 10 + [10**6])).histogram(12)
    assert bins[0] == (0, 9, 100) and bins[-1] == (100, 10**6, 1)


@pytest.mark.parametrize("case", cases("valid"), ids=case_id)
def test_every_valid_file_gives_strict_json(case):
    found = lodtool.stats(CORPUS / case["file"]).to_json()
    assert json.loads(json.dumps(found, allow_nan=False))["records"] == case["records"]


def test_figures_do_not_depend_on_the_workers(tmp_path):
    rng = np.random.default_rng(1)
    records = [(LoDTensor(rng.standard_normal((4, 20_000))),) for _ in range(30)]
    path = write(tmp_path / "a", records, snappy=False, per_chunk=3)
    assert lodtool.stats(path, jobs=1) == lodtool.stats(path, jobs=3)
    with Inputs(path, jobs=1) as inputs:
        job = pickle.loads(pickle.dumps(partial(summarise, None, False)))
        assert max(len(pickle.dumps(done.value)) for done in inputs.map(job)) < 2000


def test_classes(tmp_path):
    records = sentences(400)
    records = [(*r, LoDTensor(np.arange(4) + 4 * i)) for i, r in enumerate(records)]
    path, names = write(tmp_path / "a", records), ["words", "label", "id"]

    def counted(field):
        return Counter(value for r in records for value in r[field].data.ravel().tolist())

    assert [f.classes for f in lodtool.stats(path).fields] == [None, counted(1), None]
    chosen = lodtool.stats(path, names=names, label="words")
    assert [f.classes for f in chosen.fields] == [counted(0), None, None]
    with pytest.raises(UsageError, match="no field tag"):
        lodtool.stats(path, label="tag")
    with pytest.raises(DataError, match="f0 is float32"):
        lodtool.stats(VALID / "images.recordio", label="f0")


def test_irregular_datasets():
    assert lodtool.stats(VALID / "uneven_fields.recordio").samples is None
    changing = lodtool.stats(VALID / "changing_fields.recordio")
    with lodtool.open(VALID / "changing_fields.recordio") as dataset:
        kinds = Counter(
            (f"f{i}", t.data.dtype.name, t.data.ndim, len(t.lod))
            for record in dataset
            for i, t in enumerate(record)
        )
    assert {(f.name, f.dtype, *f.type[1:3]): f.records for f in changing.fields} == kinds
    with pytest.raises(DataError, match=r"record \d+, field f\d.*lod-order"):
        lodtool.stats(CORPUS / "invalid" / "descending.recordio")


def test_a_model_has_a_row_a_variable():
    pytest.importorskip("google.protobuf")
    found = lodtool.stats(CORPUS / "params" / "fluid_separate")
    with np.load(CORPUS / "params" / "fluid.expected.npz") as expected:
        assert found.model and {f.name for f in found.fields} == set(expected)
        for field in found.fields:
            wide = expected[field.name].astype(np.float64)
            assert field.shape == list(wide.shape) and field.classes is None
            assert field.values.std == pytest.approx(wide.std())


def test_a_sparse_table_counts_only_its_used_rows():
    path = CORPUS / "variables" / "table_shard0"
    with lodtool.open(path) as dataset:
        (table,) = dataset[0]
    (field,) = lodtool.stats(path).fields
    assert field.values.count == table.values[: len(table.rows)].size < table.values.size


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    path, plot = VALID / "documents.recordio", tmp_path / "a.svg"
    lodtool.stats(path, plot=plot, names=["$\\x$", "<b>"])
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert "$\\x$, level 1" in plot.read_text()
    with pytest.raises(UsageError, match="--force"):
        lodtool.stats(path, plot=plot)
    with pytest.raises(UsageError, match=r"\.png or \.svg"):
        lodtool.stats(path, plot=tmp_path / "a.gif")
    lodtool.stats(path, plot=tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_command_line():
    path = VALID / "sentences.recordio"
    out = run("stats", path, "--names", "words,\x1b[31mlabel").out
    assert "401 records, 3,205 samples" in out and "2 classes" in out and "\x1b" not in out
    assert max(map(len, out.splitlines())) <= 80
    piped = run("stats", "-", "--json", stdin=path.read_bytes()).out
    assert json.loads(piped) == lodtool.stats(path).to_json()

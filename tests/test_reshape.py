"""`rebatch` and `shuffle`, alone and mixed with the other commands that move samples."""

import shutil
import tempfile
import tracemalloc
from collections import Counter
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import lodtool
from lodtool import DataError, LoDTensor, UsageError
from lodtool.model.ranges import to_offsets
from lodtool.ops import rebatch as rebatching
from lodtool.ops import shuffle as shuffling
from lodtool.storage import forks
from lodtool.storage.piles import Piles, Strings, deal
from tests import reference
from tests.support import CORPUS, datasets, run, sentences

VALID = CORPUS / "valid"


def write(path, records, **options):
    return reference.write(path, [reference.record(*record) for record in records], **options)


def nested(tensor):
    values = tensor.data.tolist()
    for level in reversed(tensor.lod):
        values = [values[a:b] for a, b in pairwise(level)]
    return values


def as_lists(records):
    return [list(zip(*map(nested, record), strict=True)) for record in records]


def batches(path):
    with lodtool.open(path) as dataset:
        return as_lists(dataset)


def flat(lists):
    return [item for one in lists for item in one]


def cut(items, sizes):
    offsets = to_offsets(np.array(sizes)).tolist()
    return [items[a:b] for a, b in pairwise(offsets)]


def permuted(items, seed):
    """The documented order."""
    return [items[i] for i in np.argsort(np.random.PCG64(seed).random_raw(len(items)))]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Many spans and tasks of small records, the second half of them with a single sample."""
    records = sentences(100, batch=3, longest=50) * 60 + sentences(100, batch=1, longest=50) * 150
    encoded = {id(record): reference.record(*record) for record in records[:100] + records[-100:]}
    path = tmp_path_factory.mktemp("large") / "a.recordio"
    reference.write(path, [encoded[id(record)] for record in records], snappy=False, per_chunk=8000)
    return path, as_lists(records[:100]) * 60 + as_lists(records[-100:]) * 150


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=60),
    size=st.none() | st.integers(1, 7),
    rows=st.integers(1, 20),
    shortest=st.integers(0, 3),
    longest=st.integers(3, 9),
    drop_last=st.booleans(),
)
def test_rebatch_follows_a_plain_loop(
    tmp_path_factory, lengths, size, rows, shortest, longest, drop_last
):
    folder = tmp_path_factory.mktemp("rebatch")
    records = [(LoDTensor([i]), LoDTensor(np.full(n, i), [[0, n]])) for i, n in enumerate(lengths)]
    paths = [write(folder / str(i), records[i : i + 7]) for i in range(0, len(records), 7)]
    kept = [i for i, n in enumerate(lengths) if shortest <= n <= longest]
    expected = [[]]
    for i in kept:
        last = expected[-1]
        if last and (len(last) == size or sum(lengths[j] for j in [*last, i]) > rows):
            expected.append([])
        expected[-1].append(i)
    is_full = len(expected[-1]) == size or sum(lengths[j] for j in expected[-1]) >= rows
    dropped = expected.pop() if not kept or (drop_last and not is_full) else []
    options = {"min_length": shortest, "max_length": longest, "drop_last": drop_last, "jobs": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rebatching, "_TASK_BYTES", 1)
        patch.setattr(rebatching, "TASK_RECORDS", 2)
        if not expected:
            with pytest.raises(DataError, match="nothing would be left"):
                lodtool.rebatch(paths, folder / "out", batch_size=size, max_rows=rows, **options)
            return
        done = lodtool.rebatch(paths, folder / "out", batch_size=size, max_rows=rows, **options)
    assert batches(folder / "out") == [[(i, [i] * lengths[i]) for i in one] for one in expected]
    assert done.too_short == sum(n < shortest for n in lengths)
    assert done.too_long == sum(n > longest for n in lengths)
    assert done.over_budget == sum(lengths[i] > rows for i in flat(expected))
    assert (done.records, done.dropped_last) == (len(expected), len(dropped))


def test_lengths_count_rows_through_every_level(tmp_path):
    path = VALID / "documents.recordio"
    lodtool.rebatch(path, tmp_path / "out", batch_size=5, max_length=6)
    wanted = [sample for sample in flat(batches(path)) if len(flat(sample[0])) <= 6]
    assert flat(batches(tmp_path / "out")) == wanted


def test_rebatch_does_not_depend_on_the_workers(large, tmp_path, monkeypatch):
    path, before = large
    lodtool.rebatch(path, tmp_path / "1", batch_size=100, jobs=1)
    lodtool.rebatch(path, tmp_path / "2", batch_size=100, jobs=2)
    # With no room in the shared memory, results take the pipe.
    monkeypatch.setattr(forks, "_SLOT_BYTES", 100_000)
    lodtool.rebatch(path, tmp_path / "3", batch_size=100, jobs=3)
    assert len({(tmp_path / name).read_bytes() for name in "123"}) == 1
    assert batches(tmp_path / "2") == cut(flat(before), [100] * 330)


@pytest.mark.parametrize(
    "command",
    [lambda *paths: lodtool.rebatch(*paths, batch_size=4), lodtool.shuffle],
    ids=["rebatch", "shuffle"],
)
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("valid/varying_shapes.recordio", r"record \d+: .*rows of shape"),
        ("valid/changing_fields.recordio", r"record \d+"),
        ("valid/uneven_fields.recordio", "but field f0 has"),
        ("invalid/descending.recordio", "lod-order"),
        ("damaged/flipped_bit.recordio", "checksum"),
        ("dialects/go_opaque.recordio", "not tensors"),
        ("variables/sparse", "SelectedRows"),
    ],
)
def test_unfit_data_leaves_no_output(tmp_path, command, name, message):
    with pytest.raises(DataError, match=message):
        command(CORPUS / name, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_no_invalid_lod_is_built(tmp_path):
    path = write(tmp_path / "a", [(LoDTensor([7], [[0, 1, 1], [0, 1]]),)])
    with pytest.raises(DataError, match=r"record 1 of the output.*lod-short"):
        lodtool.rebatch(path, tmp_path / "out", batch_size=1)
    lodtool.rebatch(path, tmp_path / "out", batch_size=1, min_length=1)
    assert batches(tmp_path / "out") == [[([[7]],)]]


def test_bad_options(tmp_path):
    paths = VALID / "images.recordio", tmp_path / "out"
    for options in ({}, {"batch_size": 0}, {"max_rows": 1, "min_length": 3, "max_length": 2}):
        with pytest.raises(UsageError):
            lodtool.rebatch(*paths, **options)
    for options in ({"seed": -1}, {"by": "rows"}, {"memory": "512"}, {"memory": "lots"}):
        with pytest.raises(UsageError):
            lodtool.shuffle(*paths, **options)
    with pytest.raises(DataError, match="no field has a LoD"):
        lodtool.rebatch(*paths, max_rows=10)


def test_shuffled_positions_are_uniform(tmp_path):
    path = write(tmp_path / "a", [(LoDTensor([0]),), (LoDTensor([1, 2, 3]),)])
    orders, runs = Counter(), 720
    for seed in range(runs):
        lodtool.shuffle(path, tmp_path / "out", seed=seed, force=True, jobs=1)
        orders[tuple(sample for (sample,) in flat(batches(tmp_path / "out")))] += 1
    assert orders.keys() == set(permutations(range(4)))
    # Chi-squared with 23 degrees of freedom passes 49.7 once in a thousand times.
    assert sum((count - runs / 24) ** 2 / (runs / 24) for count in orders.values()) < 49.7


def test_a_spilled_shuffle_mixes_the_whole_file(tmp_path):
    count = 100_000
    path = write(tmp_path / "a", [(LoDTensor(part),) for part in np.split(np.arange(count), 100)])
    assert lodtool.shuffle(path, tmp_path / "out", seed=3, memory="1MB").spilled
    origins = np.array(flat(batches(tmp_path / "out")))[:, 0]
    assert sorted(origins) == list(range(count))
    cells = np.histogram2d(origins, np.arange(count), 10)[0]
    # The same for 81 degrees of freedom. A buffer shuffle scores in the hundreds of thousands.
    assert ((cells - 1000) ** 2 / 1000).sum() < 126


@pytest.mark.parametrize("by", ["samples", "records"])
def test_a_seed_gives_the_same_bytes_at_any_jobs_and_memory(large, tmp_path, monkeypatch, by):
    path, before = large
    spill = tmp_path / "spill"
    spill.mkdir()
    monkeypatch.setattr(shuffling, "_TASK_BYTES", 300_000)
    for name, jobs, memory in (("a", 1, "1GB"), ("b", 3, "2GB"), ("c", 2, "1MB")):
        options = {"by": by, "jobs": jobs, "memory": memory, "temp_dir": spill}
        done = lodtool.shuffle(path, tmp_path / name, seed=9, **options)
        assert bool(done.spilled) == (memory == "1MB") and not list(spill.iterdir())
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1
    by_samples = cut(permuted(flat(before), 9), list(map(len, before)))
    assert batches(tmp_path / "a") == (by_samples if by == "samples" else permuted(before, 9))


def test_a_giant_record_is_put_together_in_pieces(tmp_path, monkeypatch):
    path = VALID / "documents.recordio"
    lodtool.rebatch(path, tmp_path / "one", batch_size=10**6)
    lodtool.shuffle(tmp_path / "one", tmp_path / "whole", seed=1)
    monkeypatch.setattr(shuffling, "_TASK_SAMPLES", 7)
    lodtool.shuffle(tmp_path / "one", tmp_path / "pieces", seed=1)
    assert len(*batches(tmp_path / "pieces")) > 14
    assert (tmp_path / "pieces").read_bytes() == (tmp_path / "whole").read_bytes()


def test_an_interrupted_shuffle_leaves_no_files(large, tmp_path):
    def interrupt(done, total):
        if list(tmp_path.glob(".lodtool-*/*")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lodtool.shuffle(
            large[0], tmp_path / "a", memory="1MB", temp_dir=tmp_path, progress=interrupt
        )
    assert not list(tmp_path.iterdir())


def test_shuffle_keeps_empty_batches(tmp_path):
    for sizes in ([0, 2, 0, 0, 1, 0], [0, 0]):
        path = write(tmp_path / "a", [(LoDTensor(np.ones((size, 3))),) for size in sizes])
        lodtool.shuffle(path, tmp_path / "out", seed=1, force=True)
        assert reference.read(tmp_path / "out") == reference.read(path)


def test_any_records_shuffle_whole(tmp_path):
    records = [b"x" * size for size in range(50)]
    done = lodtool.shuffle(reference.write(tmp_path / "a", records), tmp_path / "b", by="records")
    assert reference.read(tmp_path / "b") == permuted(records, done.seed)


def test_the_layout_is_kept(tmp_path):
    path = CORPUS / "dialects" / "go_gzip.recordio"
    lodtool.shuffle(path, tmp_path / "a", seed=1)
    lodtool.rebatch(path, tmp_path / "b", batch_size=3)
    for found in lodtool.inspect([tmp_path / "a", tmp_path / "b"]):
        assert (found.dialect, found.compression) == ("go", ["gzip"])


def through_piles(keys, size, memory, folder):
    """The order in which numbered strings of `size` bytes come back."""
    order = []
    with Piles(memory, str(folder)) as piles:
        for start in range(0, len(keys), 500):
            numbers = np.arange(start, min(start + 500, len(keys)))
            data, sizes = np.repeat(numbers, size // 8).view(np.uint8), np.full(len(numbers), size)
            piles.add(deal(Strings(data, to_offsets(sizes)[:-1], sizes), keys[numbers]))
        for strings in piles.in_order():
            order.append(strings.data[strings.starts[:, None] + np.arange(8)].view(np.int64))
    return np.concatenate(order).ravel()


def test_piles_stay_within_their_memory_at_any_depth(tmp_path):
    # Keys that share their top byte make one pile of everything, which must be dealt again.
    keys = np.random.PCG64(0).random_raw(20_000) >> np.uint64(8)
    tracemalloc.start()
    order = through_piles(keys, 2048, 10_000_000, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert order.tolist() == np.argsort(keys).tolist()
    assert peak < 10_000_000 and not list(tmp_path.iterdir())


def test_equal_keys_fall_in_a_random_order(tmp_path):
    keys = np.tile(np.random.PCG64(0).random_raw(400), 2)
    order = through_piles(keys, 8, 10**9, tmp_path)
    assert order.tolist() == through_piles(keys, 8, 4000, tmp_path).tolist()
    assert 160 < (order[0::2] < order[1::2]).sum() < 240


def test_command_line(tmp_path):
    path = VALID / "sentences.recordio"
    first = run("shuffle", "-", "-o", "-", stdin=path.read_bytes())
    lodtool.shuffle(path, tmp_path / "a", seed=int(first.err.split()[1]))
    assert first.stdout == (tmp_path / "a").read_bytes()
    short = sum(len(words) < 3 for words, _ in flat(batches(path)))
    done = run("rebatch", path, "--max-rows", 30, "--min-length", 3, "-o", tmp_path / "b")
    assert f"dropped {short} samples under --min-length" in done.err


def can_be_a_record(batch, levels):
    """CheckLoD wants a sequence at every level."""
    for field, count in zip(zip(*batch, strict=True), levels, strict=True):
        for _ in range(count - 1):
            if not (field := flat(field)):
                return False
    return True


@settings(max_examples=30, stateful_step_count=8)
class Reshaping(RuleBasedStateMachine):
    """The files, read in order, always hold what a plain list of lists of samples holds."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.steps = 0

    def teardown(self):
        shutil.rmtree(self.folder)

    def fresh(self, suffix=".recordio"):
        self.steps += 1
        return self.folder / f"{self.steps}{suffix}"

    @initialize(records=datasets(max_records=25))
    def start(self, records):
        self.paths, self.model = [write(self.fresh(), records, per_chunk=7)], as_lists(records)
        self.levels = [len(tensor.lod) for tensor in records[0]]

    def step(self, command, model, suffix=".recordio", **options):
        output = self.fresh(suffix)
        if all(can_be_a_record(batch, self.levels) for batch in model):
            command(self.paths, output, jobs=1, **options)
            self.paths, self.model = [output], model
        else:
            with pytest.raises(DataError, match="lod-short"):
                command(self.paths, output, jobs=1, **options)

    @precondition(lambda self: len(self.model) > 1)
    @rule(parts=st.integers(2, 4))
    def split(self, parts):
        folder = self.fresh("")
        lodtool.split(self.paths, folder, parts=min(parts, len(self.model)), jobs=1)
        self.paths = sorted(folder.iterdir())

    @rule(compression=st.sampled_from(["none", "snappy"]), dialect=st.sampled_from(["fluid", "go"]))
    def merge(self, compression, dialect):
        self.step(lodtool.merge, self.model, compression=compression, dialect=dialect)

    @rule(size=st.integers(1, 9))
    def rebatch(self, size):
        samples, before = flat(self.model), self.paths
        model = [samples[at : at + size] for at in range(0, len(samples), size)]
        self.step(lodtool.rebatch, model, batch_size=size)
        assert lodtool.diff(before, self.paths, by="samples", jobs=1).equal

    @rule(seed=st.integers(0, 2**64))
    def shuffle_samples(self, seed):
        model = cut(permuted(flat(self.model), seed), list(map(len, self.model)))
        self.step(lodtool.shuffle, model, seed=seed)

    @rule(seed=st.integers(0, 2**64))
    def shuffle_records(self, seed):
        self.step(lodtool.shuffle, permuted(self.model, seed), seed=seed, by="records")

    @rule(suffix=st.sampled_from([".recordio", ".jsonl", ".parquet", ".arrow"]))
    def convert(self, suffix):
        before = self.paths
        self.step(lodtool.convert, self.model, suffix)
        assert lodtool.diff(before, self.paths, jobs=1).equal

    @invariant()
    def holds_the_model(self):
        assert batches(self.paths) == self.model


TestReshaping = Reshaping.TestCase

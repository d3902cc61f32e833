"""PyTorch's and Paddle's loaders, and Hugging Face's tables."""

import numpy as np
import pytest

import lodtool
from lodtool import LoDTensor

pytestmark = pytest.mark.filterwarnings("ignore")
COUNT = 120


@pytest.fixture(params=["recordio", "parquet"])
def dataset(request, tmp_path):
    """Sample `n` has the label `n`, and as its words `n` repeated `n % 7` times."""
    with lodtool.Writer(tmp_path / "a.recordio") as out:
        for labels in np.arange(COUNT).reshape(-1, 8):
            words = LoDTensor.from_lengths(np.repeat(labels, labels % 7)[:, None], [labels % 7])
            out.write([words, labels[:, None]])
    path = tmp_path / f"b.{request.param}"
    lodtool.convert(tmp_path / "a.recordio", path)
    with lodtool.open(path) as dataset:
        yield dataset


def assert_one_shuffled_epoch(loader):
    seen = []
    for (words, lengths), labels in loader:
        words, lengths, labels = np.asarray(words), np.asarray(lengths), np.asarray(labels)
        assert np.array_equal(lengths, labels[:, 0] % 7)
        used = np.arange(lengths.max()) < lengths[:, None]
        assert np.array_equal(words[..., 0], used * labels)
        seen += labels[:, 0].tolist()
    assert seen != sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("by", ["samples", "records"])
def test_a_pytorch_loader(dataset, method, by):
    data = pytest.importorskip("torch.utils.data")
    source, size = (dataset.samples(), 32) if by == "samples" else (dataset, 2)
    options = {"num_workers": 2, "multiprocessing_context": method, "collate_fn": lodtool.collate}
    assert_one_shuffled_epoch(data.DataLoader(source, size, shuffle=True, **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_paddle_loader(dataset, workers):
    paddle = pytest.importorskip("paddle")
    options = {"batch_size": 32, "num_workers": workers, "collate_fn": lodtool.collate}
    assert_one_shuffled_epoch(paddle.io.DataLoader(dataset.samples(), shuffle=True, **options))


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_dlpack_shares_the_rows(name):
    tensor = LoDTensor(np.zeros((3, 2), np.float32), [[0, 1, 3]])
    shared = pytest.importorskip(name).from_dlpack(tensor)
    tensor.data[2, 1] = 5
    assert shared.tolist() == [[0, 0], [0, 0], [0, 5]]


def test_hugging_face_tables_both_ways(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"ids": [n] * n, "image": [[n, 1, 2], [3, 4, 5]], "label": n % 2} for n in range(9)]
    features = {
        "ids": datasets.Sequence(datasets.Value("int32")),
        "image": datasets.Array2D((2, 3), "uint8"),
        "label": datasets.ClassLabel(names=["no", "yes"]),
    }
    table = datasets.Dataset.from_list(rows, datasets.Features(features))
    table.save_to_disk(tmp_path / "saved", num_shards=2)
    table.to_parquet(tmp_path / "hub.parquet")
    for source in ("saved", "hub.parquet"):
        assert list(lodtool.scan(tmp_path / source, samples=True)) == rows
    with lodtool.Writer(tmp_path / "a.recordio") as out:
        out.write([LoDTensor.from_lengths(np.ones((3, 2), np.float32), [[1, 2]])])
    lodtool.convert(tmp_path / "a.recordio", tmp_path / "t.parquet")
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "t.parquet"), cache_dir=tmp_path / "c")
    assert list(loaded["f0"]) == [[[1, 1]], [[1, 1], [1, 1]]]

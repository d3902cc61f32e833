"""Paddle itself saves models, and loads what lodtool makes of them."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import lodtool

paddle = pytest.importorskip("paddle")

INPUT = np.random.default_rng(0).random((2, 3, 4, 4), np.float32)


class Net(paddle.nn.Layer):
    def __init__(self, recurrent=False):
        super().__init__()
        self.conv = paddle.nn.Conv2D(3, 4, 3)
        self.norm = paddle.nn.BatchNorm2D(4)
        # More than ten, so that the order of the names is not that of the layers.
        self.stack = paddle.nn.Sequential(*(paddle.nn.Linear(16, 16) for _ in range(12)))
        # An LSTM has a parameter that is not saved. Paddle 3 writes one only as JSON.
        self.lstm = paddle.nn.LSTM(4, 3) if recurrent else None

    def forward(self, image):
        features = self.stack(self.norm(self.conv(image)).flatten(1))
        return self.lstm(features.reshape([-1, 4, 4]))[0] if self.lstm else features


class TwoMethods(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = paddle.nn.Linear(2, 3), paddle.nn.Linear(2, 5)

    def forward(self, x):
        return self.first(x)

    def infer(self, x):
        return self.second(x)


def predict(model):
    model.eval()
    return model(paddle.to_tensor(INPUT)).numpy()


def save(folder):
    net = Net(recurrent=paddle.framework.use_pir_api())
    net(paddle.to_tensor(INPUT))  # Moves the norm's statistics from their first values.
    np.save(f"{folder}/prediction.npy", predict(net))
    paddle.jit.save(net, f"{folder}/net", [paddle.static.InputSpec([None, 3, 4, 4])])
    two = TwoMethods()
    for method in ("forward", "infer"):
        spec = [paddle.static.InputSpec([None, 2])]
        setattr(two, method, paddle.jit.to_static(getattr(two, method), spec, full_graph=True))
    paddle.jit.save(two, f"{folder}/two", combine_params=True)
    np.savez(f"{folder}/two.npz", **{one.name: one.numpy() for one in two.parameters()})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders by the form of their programs, which Paddle chooses as it starts."""
    folders = {form: tmp_path_factory.mktemp(form) for form in ("json", "pdmodel")}
    for form, folder in folders.items():
        flags = {"FLAGS_enable_pir_api": str(int(form == "json"))}
        subprocess.run([sys.executable, __file__, folder], env=os.environ | flags, check=True)
    return folders


def test_paddle_loads_an_exported_state_dict(saved, tmp_path):
    lodtool.convert(saved["pdmodel"] / "net.pdiparams", tmp_path / "net.pdparams")
    net, wanted = Net(), np.load(saved["pdmodel"] / "prediction.npy")
    assert not np.allclose(predict(net), wanted)
    net.set_state_dict(paddle.load(str(tmp_path / "net.pdparams")))
    np.testing.assert_array_equal(predict(net), wanted)


@pytest.mark.parametrize("between", ["net.npz", "net.safetensors"])
def test_paddle_loads_a_rewritten_combined_file(saved, tmp_path, between):
    original = saved["json"] / "net.pdiparams"
    lodtool.convert(original, tmp_path / between)
    lodtool.convert(tmp_path / between, tmp_path / "net.pdiparams")
    shutil.copy(saved["json"] / "net.json", tmp_path)
    assert (tmp_path / "net.pdiparams").read_bytes() == original.read_bytes()
    found = predict(paddle.jit.load(str(tmp_path / "net")))
    np.testing.assert_allclose(found, np.load(saved["json"] / "prediction.npy"), atol=1e-6)


@pytest.mark.parametrize("form", ["json", "pdmodel"])
def test_the_methods_of_a_model_share_one_file(saved, form):
    wanted = np.load(saved[form] / "two.npz")
    with lodtool.open(saved[form] / "two.pdiparams") as model:
        assert dict(zip(model.names, model[0], strict=True)) == {
            name: lodtool.LoDTensor(array) for name, array in wanted.items()
        }


def test_paddle_reads_bfloat16_and_a_merged_table(saved, tmp_path):
    path = saved["pdmodel"] / "net.pdiparams"
    lodtool.convert(path, tmp_path / "net.pdparams", cast="float32:bfloat16")
    assert paddle.load(str(tmp_path / "net.pdparams"))["conv.weight"].dtype == paddle.bfloat16
    corpus = os.path.join(os.path.dirname(__file__), "..", "corpus", "variables")
    lodtool.merge(f"{corpus}/table_shard*", tmp_path / "table")
    table = paddle.load(str(tmp_path / "table"))
    assert table.rows() == [7, 2**62 + 1, 3]
    assert np.array(table.get_tensor()).tolist() == [[1, 2], [3, 4], [5, 6]]


if __name__ == "__main__":
    save(sys.argv[1])

import numpy as np
import pytest

from gidnet import Detector, train
from gidnet.demo import add_sensor_noise, add_target, generate_clouds, write_demo_set

TINY = ["crops=[32,64]", "batch=2", "architecture={widths: [16,16], encoder_blocks: [0,0], decoder_blocks: [1]}"]


@pytest.fixture(autouse=True)
def in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def demo_set(tmp_path_factory):
    return write_demo_set(tmp_path_factory.mktemp("d") / "демо set", train=20, test=6, size=64)


@pytest.fixture(scope="session")
def tiny_arguments(demo_set):
    """A very small network on the demo set. More KEY=VALUE changes may follow."""
    return ["--data", str(demo_set), "--device", "cpu", "--set", *TINY]


@pytest.fixture(scope="session")
def trained(tiny_arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train.main([*tiny_arguments, "lr=0.02", "--out", str(out), "--epochs", "20"])
    return out


@pytest.fixture(scope="session")
def detector():
    return Detector()


@pytest.fixture(scope="session")
def scene():
    def make(points, height=200, width=260, seed=0):
        rng = np.random.default_rng(seed)
        frame = generate_clouds(rng, height, width)
        for x, y in points:
            add_target(frame, x, y, peak=110)
        return add_sensor_noise(frame, rng)

    return make

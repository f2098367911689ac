import os
import shutil
import tempfile
from pathlib import Path

import matplotlib
import pytest

# Ultralytics reads these on import. With them and a font at hand, it leaves the network and the user's settings alone.
_HOME = tempfile.TemporaryDirectory()
os.environ.update(YOLO_CONFIG_DIR=_HOME.name, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit it, and share the converted models
    os.environ["XDG_CACHE_HOME"] = f"{_HOME.name}/cache"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning OpenMP threads would starve the other pytest-xdist workers


@pytest.fixture(scope="session")
def private_ultralytics():
    from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

    if USER_CONFIG_DIR.is_relative_to(_HOME.name):
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), USER_CONFIG_DIR / "Arial.ttf")
        SETTINGS.update(sync=False, datasets_dir=f"{_HOME.name}/datasets", runs_dir=f"{_HOME.name}/runs")


@pytest.fixture(scope="session")
def shared():
    """The directory of real benchmark data beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("the real data sets are not beside the checkout")
    return directory


@pytest.fixture(scope="session")
def write_tiny_detector():
    """Writes a checkpoint of two layers and a head, which converts several times as fast as a real network."""

    def write(path, names=("vehicle", "ship", "tank"), head="Detect"):
        import torch
        from ultralytics.nn.tasks import DetectionModel, OBBModel

        layers = {
            "backbone": [[-1, 1, "Conv", [8, 3, stride]] for stride in (2, 4)],
            "head": [[[1], 1, head, ["nc", 1] if head == "OBB" else ["nc"]]],
        }
        torch.manual_seed(0)
        network = (OBBModel if head == "OBB" else DetectionModel)({"nc": len(names), **layers}, verbose=False)
        network.names = dict(enumerate(names))
        task = "obb" if head == "OBB" else "detect"
        torch.save({"model": network.eval(), "train_args": {"imgsz": 64, "task": task}}, path)
        return path

    return write


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))

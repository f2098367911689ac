import os
import subprocess
import sys

import numpy as np
import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def always(private_ultralytics):
    pass


@pytest.fixture(scope="session")
def python():
    """Run a fresh interpreter and return what it printed."""

    def run(*args, cwd, check=True, **env):
        done = subprocess.run(
            [sys.executable, *map(str, args)], cwd=cwd, env=os.environ | env, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A data.yaml of eight generated scenes, with upright or oriented labels."""
    from smalltargets.formats.yolo import format_labels
    from smalltargets.io.images import write_image
    from ultralytics_aclc.demo import SIDE, draw_scene

    def make(oriented=False):
        root, random = tmp_path_factory.mktemp("данные set"), np.random.default_rng(0)
        (root / "labels").mkdir()
        for number in range(8):
            image, objects = draw_scene(random)
            write_image(root / "images" / f"{number}.png", image)
            objects = objects.with_coords(objects.corners) if oriented else objects
            (root / "labels" / f"{number}.txt").write_text(format_labels(objects, (SIDE, SIDE)))
        (root / "data.yaml").write_text("train: images\nval: images\nnames: [vehicle, ship, tank]\n")
        return root / "data.yaml"

    return make


@pytest.fixture
def random_batch():
    def make(side=64, images=2, boxes=12, oriented=False):
        random = torch.Generator().manual_seed(1)
        count = images * boxes
        shape = torch.rand(count, 5, generator=random) * torch.tensor([0.8, 0.8, 0.2, 0.2, 1.5])
        shape += torch.tensor([0.1, 0.1, 0.04, 0.04, 0])
        return {
            "img": torch.rand(images, 3, side, side, generator=random),
            "resized_shape": [(side, side)] * images,
            "batch_idx": torch.arange(images).repeat_interleave(boxes).float(),
            "cls": torch.randint(3, (count, 1), generator=random).float(),
            "bboxes": shape if oriented else shape[:, :4],
        }

    return make

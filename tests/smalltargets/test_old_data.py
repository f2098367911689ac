"""Data that earlier releases prepared must keep opening. Add a zip for each new format, and never replace one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from smalltargets.datasets import open_split
from smalltargets.sirst import find_dataset, read_sample


@pytest.fixture
def prepared(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(("kind", "name"), [("visdrone", "car"), ("dota", "ship"), ("sirst", "target")])
def test_format_1_gives_its_scenes_and_objects(prepared, kind, name, split):
    opened = open_split(prepared / kind / "data.yaml", split)
    [scene] = opened.scenes
    assert scene.size == (80, 48) and opened.names[scene.objects.classes[0]] == name
    np.testing.assert_allclose(scene.objects.xyxy, [[20, 10, 32, 18]], atol=1e-3)


def test_format_1_gives_its_deep_frames_and_masks(prepared):
    splits = find_dataset(prepared / "sirst").splits
    frame, mask = read_sample(splits["test"][0])
    assert set(splits) == {"train", "val", "test"} and mask.sum() == 96 and np.ptp(frame) == 300

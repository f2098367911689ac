import shutil

import numpy as np
import pytest

from smalltargets.datasets import open_split
from smalltargets.io.images import read_image
from smalltargets.sirst import find_dataset


@pytest.fixture
def frames(write_file, tmp_path):
    """Five sequences of two 16-bit frames with 0/1 masks."""
    image = np.random.default_rng(0).integers(7000, 7100, (40, 50)).astype(np.uint16)
    mask = np.zeros((40, 50), np.uint8)
    mask[10:12, 20:23] = mask[12, 23] = 1
    image[mask > 0] = 7400
    for name in (f"{sequence}_{frame:03}" for sequence in "abcde" for frame in range(2)):
        write_file(f"own/images/{name}.tif", image)
        write_file(f"own/masks/{name}.png", mask)
    return tmp_path / "own"


def test_own_frames_keep_their_depth_and_sequences(frames, tmp_path, run):
    run("prepare", "sirst", frames, out := tmp_path / "out")
    splits = find_dataset(out).splits
    assert [len({sample.name[0] for sample in splits[split]}) for split in ("train", "val", "test")] == [3, 1, 1]
    sample = splits["val"][0]
    assert (read_image(sample.image) == read_image(frames / "images/a_000.tif")).all()
    assert np.unique(read_image(sample.mask)).tolist() == [0, 255]
    scene = open_split(out / "data.yaml").scenes[0]
    assert scene.objects.coords == pytest.approx(np.array([[20, 10, 24, 13]]), abs=1e-3)
    assert read_image(scene.image).dtype == np.uint8 and read_image(scene.image)[10, 20] == 255


def test_yolo_val_never_comes_from_the_test_list(frames, tmp_path, write_file, run):
    write_file("own/trainval.txt", "a_000\na_001\nb_000\nc_000\n")
    write_file("own/test.txt", "d_000.png\n")
    summary = run("prepare", "sirst", frames, out := tmp_path / "out")
    assert summary["left_out"] == {"image in no list": 5}
    assert {split: len(samples) for split, samples in find_dataset(out).splits.items()} == {"train": 4, "test": 1}
    train, val, test = (
        {scene.name[0] for scene in open_split(out, split).scenes} for split in ("train", "val", "test")
    )
    assert (train | val, train & val, test) == (set("abc"), set(), {"d"})


def test_zips_give_the_same_as_directories(frames, tmp_path, run, read_contents):
    run("prepare", "sirst", frames, tmp_path / "a")
    run("prepare", "sirst", shutil.make_archive(str(tmp_path / "whole"), "zip", tmp_path, "own"), tmp_path / "b")
    shutil.make_archive(str(tmp_path / "parts/images"), "zip", frames, "images")
    shutil.make_archive(str(tmp_path / "parts/masks"), "zip", frames / "masks")
    run("prepare", "sirst", tmp_path / "parts", tmp_path / "c")
    assert read_contents(tmp_path / "a") == read_contents(tmp_path / "b") == read_contents(tmp_path / "c")


def test_mask_of_another_shape_is_refused(frames, tmp_path, write_file, get_failure):
    write_file("own/masks/c_001.png", np.zeros((50, 40), np.uint8))
    assert "c_001" in get_failure("prepare", "sirst", frames, tmp_path / "out")


def test_published_sirst(shared, tmp_path, run):
    summary = run("prepare", "sirst", shared / "data/SIRST", tmp_path / "out")
    assert [counts["images"] for counts in summary["counts"].values()] == [341, 86]
    assert summary["counts"]["test"]["objects"] == 109
    assert any("Misc_111" in note for note in summary["notes"])

"""Held-out data stays held out."""

import shutil
import unicodedata
from collections import Counter

import cv2
import numpy as np
import pytest

from smalltargets.datasets import open_split
from smalltargets.errors import DatasetError
from smalltargets.sirst import find_dataset
from smalltargets.splits import assign_by_ratio

RATIO = {"train": 6, "val": 2, "test": 2}


@pytest.fixture
def write_frames(write_file):
    def write(names, is_recording=False):
        for index, name in enumerate(names):
            pixels = np.random.default_rng(0 if is_recording else index).integers(255, size=(8, 8), dtype=np.uint8)
            write_file(f"source/images/{name}.png", cv2.resize(pixels, (32, 32)))
            write_file(f"source/masks/{name}.png", np.eye(32, dtype=np.uint8))

    return write


def read_splits(directory):
    return {sample.name: split for split, samples in find_dataset(directory).splits.items() for sample in samples}


@pytest.mark.parametrize("seed", range(20))
def test_sizes_follow_the_ratio_and_earlier_items_keep_their_split(seed):
    rng = np.random.default_rng(seed)
    sequences = {
        f"s{key}": [f"s{key}_{frame}" for frame in range(rng.integers(1, 5))] for key in range(rng.integers(20, 90))
    }
    assigned = assign_by_ratio(sequences, RATIO, seed)
    assert all(
        abs(count / len(assigned) - RATIO[split] / 10) < 0.09 for split, count in Counter(assigned.values()).items()
    )
    assert all(len({assigned[name] for name in names}) == 1 for names in sequences.values())
    sequences |= {f"new{key}": [f"new{key}"] for key in range(30)}
    assert assign_by_ratio(sequences, RATIO, seed, assigned).items() >= assigned.items()


def test_in_a_large_set_no_record_of_earlier_splits_is_needed():
    small, large = (assign_by_ratio({str(key): [str(key)] for key in range(count)}, RATIO, 0) for count in (400, 700))
    assert large.items() >= small.items()


@pytest.mark.parametrize("is_recording", [False, True])
def test_preparing_again_moves_no_frame(tmp_path, write_frames, run, is_recording):
    write_frames([f"frame_{index}" for index in range(30)] + ["sky_1"], is_recording)
    run("prepare", "sirst", tmp_path / "source", tmp_path / "out", "--ratio", "8:2")
    before = read_splits(tmp_path / "out")
    assert 4 <= Counter(before.values())["val"] <= 8
    assert not is_recording or [before[f"frame_{index}"] for index in range(30)] == ["train"] * 24 + ["val"] * 6
    write_frames([f"frame_{index}" for index in range(40)], is_recording)
    run("prepare", "sirst", tmp_path / "source", tmp_path / "out", "--ratio", "8:2")
    assert read_splits(tmp_path / "out").items() > before.items()


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("training.txt", "testing.txt", "test"),
        ("ImageSets/Main/train.txt", "ImageSets/Main/test.txt", "test"),
        ("train.txt", "Valid.TXT", "val"),
        ("splits/mine_train.txt", "splits/mine_test.txt", "test"),
        ("train.csv", "test.csv", "test"),
    ],
)
def test_lists_are_found_and_read_as_users_write_them(tmp_path, write_file, write_frames, train, held_out, split):
    write_frames(["a.jpg", "café", "day 2/a", "id"])
    write_file(
        f"source/{train}", unicodedata.normalize("NFD", "file name\r\n# by day\r\na.jpg\r\n\r\nimages/CAFÉ.png,\r\n")
    )
    write_file(f"source/{held_out}", "id\nday 2\\a.png\n")
    assert read_splits(tmp_path / "source") == {"a.jpg": "train", "café": "train", "id": split, "day 2/a": split}


def test_split_directories_of_masks_are_honoured(tmp_path, write_frames):
    write_frames(["train/a", "test/a"])
    assert read_splits(tmp_path / "source") == {"train/a": "train", "test/a": "test"}
    for split in ("train", "test"):
        for kind in ("images", "masks"):
            shutil.copytree(tmp_path / "source" / kind / split, tmp_path / "other" / split / kind)
    assert read_splits(tmp_path / "other") == {"train/a": "train", "test/a": "test"}


def test_an_unfinished_preparation_is_refused(tmp_path, write_file, write_frames, get_failure):
    write_frames("abcde")
    write_file("source/masks/e.png", "damaged")
    get_failure("prepare", "sirst", tmp_path / "source", tmp_path / "out")
    with pytest.raises(DatasetError, match="did not finish"):
        find_dataset(tmp_path / "out")


def test_an_edited_data_yaml_decides_which_scenes_are_scored(dota_source, tmp_path, write_file, run):
    run("prepare", "dota", dota_source, out := tmp_path / "out")
    edited = write_file(
        "out/other.yaml", (out / "data.yaml").read_text().replace("val: images/val", "val: [images/train]")
    )
    assert [scene.name for scene in open_split(edited).scenes] == ["P1", "P2"]

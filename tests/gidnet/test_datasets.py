import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from gidnet.blobs import find_blobs
from gidnet.training.splits import split_training_clips
from smalltargets.errors import InputError
from smalltargets.io.masks import read_mask
from smalltargets.sirst import Sample, find_dataset, read_sample


@pytest.fixture
def data(demo_set, tmp_path):
    return shutil.copytree(demo_set, tmp_path / "data")


def get_names(directory, split):
    return [sample.name for sample in find_dataset(directory).splits[split]]


def test_mask_encodings_give_the_same_targets(tmp_path):
    mask = np.zeros((9, 9), np.uint8)
    mask[3:5, 3:6] = 1
    fringed = mask * 255 + (cv2.dilate(mask, np.ones((3, 3))) - mask) * 40
    palette = Image.fromarray(mask).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0])
    arrays = (mask, mask * 255, np.dstack([mask * 255] * 3), fringed, mask.astype(np.uint16) * 65535, mask > 0)
    for image in (palette, *map(Image.fromarray, arrays)):
        image.save(tmp_path / "mask.png")
        assert (read_mask(tmp_path / "mask.png") == mask).all()


def test_a_larger_mask_is_resized_and_named_but_another_aspect_is_refused(tmp_path, caplog):
    sample = Sample("odd", tmp_path / "image.png", tmp_path / "mask.png")
    Image.new("L", (325, 220)).save(sample.image)
    Image.new("L", (592, 400)).save(sample.mask)
    assert read_sample(sample)[1].shape == (220, 325)
    assert "odd" in caplog.text
    Image.new("L", (400, 400)).save(sample.mask)
    with pytest.raises(InputError, match="aspect ratio"):
        read_sample(sample)


@pytest.mark.parametrize(
    "text",
    [
        "scene_020.png\r\n\r\nscene_021.PNG\r\n",
        "\ufeffname\nSCENE_020 \n scene_021",
        'images/scene_020.png\n"images\\scene_021.png",\n',
    ],
)
def test_lists_as_users_save_them(data, text):
    (data / "test.txt").write_bytes(text.encode())
    assert get_names(data, "test") == ["scene_020", "scene_021"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("ghost", "ghost has no image"), ("scene_000", "scene_000 is in both"), ("\n", "lists no images")],
)
def test_bad_lists_name_the_cause(data, text, message):
    (data / "test.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        find_dataset(data)


def test_a_wrapped_directory_without_lists_is_found(data):
    for listing in data.glob("*.txt"):
        listing.unlink()
    assert len(get_names(data.parent, "train")) == 26


def test_validation_is_a_slice_of_the_training_list(demo_set):
    train, val = split_training_clips(demo_set, 0.25)
    assert 4 <= len(val) <= 6
    assert sorted(sample.name for sample in train + val) == get_names(demo_set, "train")


@pytest.mark.parametrize(
    ("name", "train", "test", "targets"),
    [("SIRST", 341, 86, 109), ("NUDT-SIRST", 663, 664, 945), ("IRSTD-1k-256", 800, 201, None)],
)
def test_published_sets(shared, name, train, test, targets):
    splits = find_dataset(shared / "data" / name).splits
    assert {split: len(samples) for split, samples in splits.items()} == {"train": train, "test": test}
    if targets:
        assert sum(len(find_blobs(read_sample(sample)[1])) for sample in splits["test"]) == targets

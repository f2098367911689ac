import cv2
import numpy as np
import pytest

from smalltargets.errors import LabelError
from smalltargets.io.masks import read_mask

INSTANCES = np.zeros((64, 64), np.uint8)
INSTANCES[10:14, 10:14], INSTANCES[30:33, 40:43], INSTANCES[50:55, 8:12] = 1, 2, 3
TARGETS = INSTANCES > 0
OUTLINES = (cv2.dilate(INSTANCES, np.ones((3, 3), np.uint8)) > 0) & ~TARGETS
CORNER = np.pad(np.ones((2, 2), bool), (0, 62))
COLOURS = np.array([(0, 0, 0), (0, 0, 128), (0, 255, 0), (60, 0, 0)], np.uint8)

ENCODINGS = {
    "numbered": INSTANCES,
    "16-bit numbers": np.array([0, 1, 300, 26001], np.uint16)[INSTANCES],
    "grey levels": np.array([0, 20, 128, 255], np.uint8)[INSTANCES],
    "colours": COLOURS[INSTANCES],
    "void region": np.where(CORNER, 255, TARGETS).astype(np.uint8),
    "void outlines": np.where(OUTLINES, 255, INSTANCES).astype(np.uint8),
    "VOC's palette": np.where(OUTLINES[..., None], (192, 224, 224), COLOURS[INSTANCES]).astype(np.uint8),
    "faint edges": np.where(OUTLINES, 9, TARGETS * 255).astype(np.uint8),
    "grey edges": np.where(OUTLINES, 100, TARGETS * 255).astype(np.uint8),
    "alpha alone": np.dstack([np.zeros((64, 64, 3)), TARGETS * 255]).astype(np.uint8),
    "white under alpha": np.dstack([np.full((64, 64, 3), 255), TARGETS * 255]).astype(np.uint8),
    "grey background": np.where(TARGETS, 255, 30).astype(np.uint8),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_targets(write_file, encoding):
    assert (read_mask(write_file("mask.png", ENCODINGS[encoding])) == TARGETS).all()


def test_jpeg_ringing_is_no_target(write_file):
    assert (read_mask(write_file("mask.jpg", TARGETS * np.uint8(255))) == TARGETS).all()


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("mask.png", ~TARGETS * np.uint8(255), "must be brighter"),
        (
            "mask.png",
            np.where(np.eye(64) * ~CORNER[::-1, ::-1] * (np.arange(64) == 3), 1, TARGETS * 255),
            "either may be",
        ),
        ("mask.png", np.random.default_rng(0).choice(3, (64, 64), p=(0.9, 0.07, 0.03)), "noise"),
        ("mask.jpg", TARGETS * 3, "JPEG noise"),
    ],
)
def test_an_ambiguous_mask_is_refused(write_file, name, pixels, message):
    with pytest.raises(LabelError, match=message):
        read_mask(write_file(name, pixels.astype(np.uint8)))

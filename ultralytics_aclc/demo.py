"""Draws the scenes of aerial-demo.yaml: vehicles on a road, ships on water and storage tanks on land."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from smalltargets.files import write_text
from smalltargets.formats.yolo import format_labels
from smalltargets.io.images import write_image
from smalltargets.objects import Objects

SIDE = 192
VEHICLE, SHIP, TANK = range(3)
_SPLITS = {"train": 256, "val": 32}
_OUTLINES = {  # in units of half the object's length
    VEHICLE: np.array([(-1, -0.5), (1, -0.5), (1, 0.5), (-1, 0.5)]),
    SHIP: np.array([(-1, -0.3), (0.5, -0.3), (1, 0), (0.5, 0.3), (-1, 0.3)]),
    TANK: np.array(cv2.ellipse2Poly((0, 0), (100, 100), 0, 0, 360, 20)) / 100,
}
_HALF_LENGTHS = {VEHICLE: (6, 9), SHIP: (10, 18), TANK: (6, 12)}


def write_dataset(root: Path) -> None:
    """Write the scenes in YOLO's layout. The validation images, whose presence marks the set as whole, come last."""
    random = np.random.default_rng(0)
    (root / "images").mkdir(parents=True, exist_ok=True)
    for split, count in _SPLITS.items():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            images = Path(scratch, split)
            for number in range(count):
                image, objects = draw_scene(random)
                write_image(images / f"{split}{number:03}.jpg", image)
                write_text(root / "labels" / split / f"{split}{number:03}.txt", format_labels(objects, (SIDE, SIDE)))
            if not (root / "images" / split).exists():
                images.rename(root / "images" / split)


def draw_scene(random: np.random.Generator) -> tuple[np.ndarray, Objects]:
    """A BGR image of a coast with a road along it, and the boxes of what stands there."""
    heading = random.uniform(0, 2 * np.pi)
    y, x = np.mgrid[:SIDE, :SIDE] - SIDE / 2
    inland = y * np.cos(heading) - x * np.sin(heading) + random.uniform(10, 40)  # distance from the shore
    ground = np.select([inland < 0, abs(inland - 35) < 15], [SHIP, VEHICLE], TANK)  # what belongs at each pixel
    colours = np.array([(85, 85, 85), (110, 75, 35), (70, 115, 95)]) + random.normal(0, 8, (3, 3))
    texture = cv2.resize(random.normal(0, 7, (12, 12, 3)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    image = (colours[ground] + texture + random.normal(0, 3, texture.shape)).clip(0, 255).astype(np.uint8)

    boxes, classes = np.empty((0, 4)), []
    for centre in random.integers(SIDE, size=(48, 2)):
        kind = int(ground[centre[1], centre[0]])
        angle = heading if kind == VEHICLE else random.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        outline = _OUTLINES[kind] @ turn * random.uniform(*_HALF_LENGTHS[kind])
        low, high = centre + outline.min(0), centre + outline.max(0)
        if low.min() < 0 or high.max() > SIDE or ((boxes[:, :2] < high + 2) & (boxes[:, 2:] > low - 2)).all(1).any():
            continue
        paint = random.integers(150, 256, 3) * (random.permutation([0.2, 1, 1]) if kind == VEHICLE else 1)
        for scale, shade in ((1, 1), (0.45, 0.6)):  # the body, then its roof
            points = np.round((centre - 0.5 + outline * scale) * 16).astype(np.int32)
            cv2.fillConvexPoly(image, points, (paint * shade).tolist(), cv2.LINE_AA, shift=4)
        boxes = np.vstack((boxes, [*low, *high]))
        classes.append(kind)
    return image, Objects(boxes, classes)

"""Per-pixel training labels, and how boxes become them."""

import math

import cv2
import numpy as np

from gidnet.data.clips import Boxes

BACKGROUND = 0
TARGET = 1
BODY = 2  # part of an object for the confidence channel; ignored by the outline channel
IGNORED = 3

_MARGIN = 2  # pixels around a box that are ignored
_TARGET_LEVEL, _BODY_LEVEL = 0.5, 0.3  # fractions of the object's peak contrast
_MIN_PEAK_TO_NOISE = 3.0
_MAX_BORDER_FRACTION = 0.1  # of the margin's outer edge; above it, the bright region is scenery

Window = tuple[slice, slice]


def convert_boxes(image: np.ndarray, boxes: Boxes) -> np.ndarray:
    """Each box's bright pixels are its target, their convex hull its body, and the rest of it and a margin ignored.

    Where the object does not separate from the scenery by brightness, the middle of the box is its body.
    """
    labels = np.zeros(image.shape, np.uint8)
    for box in (*boxes.xyxy, *boxes.ignored_xyxy):
        labels[_get_window(box, _MARGIN)] = IGNORED
    for box in boxes.xyxy:
        window = _get_window(box, _MARGIN)
        patch, patch_labels = image[window], labels[window]
        if min(patch.shape) < 3:
            continue
        contrast = patch - np.median(_get_border(patch))
        peak = contrast[1:-1, 1:-1].max()
        noise = np.median(np.abs(np.diff(_get_border(patch))))
        if peak <= _MIN_PEAK_TO_NOISE * noise:  # nothing visible to learn
            continue
        for level in (_BODY_LEVEL, _TARGET_LEVEL):
            bright = contrast > level * peak
            if _get_border(bright).mean() <= _MAX_BORDER_FRACTION and (body := _find_body(bright, contrast)).any():
                patch_labels[body & (patch_labels != TARGET)] = BODY
                patch_labels[body & (contrast > _TARGET_LEVEL * peak)] = TARGET
                break
        else:
            centre, half_size = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 6
            middle = labels[_get_window(np.r_[centre - half_size, centre + half_size], 0)]
            middle[middle == IGNORED] = BODY
    return labels


def measure_box_polarity(image: np.ndarray, boxes: Boxes) -> int:
    """The number of boxes whose object is brighter than its margin, minus the number whose object is darker."""
    votes = 0
    for box in boxes.xyxy:
        if min((patch := image[_get_window(box, _MARGIN)]).shape) >= 3:
            border, inner = _get_border(patch), patch[1:-1, 1:-1]
            votes += int(np.sign((inner.max() - border.max()) - (border.min() - inner.min())))
    return votes


def _find_body(bright: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """The hull of the bright regions, leaving out specks of noise and regions that continue outside the margin."""
    regions = cv2.connectedComponents(bright.view(np.uint8))[1].astype(int)
    count = regions.max() + 1
    energy = np.bincount(regions.ravel(), (contrast * bright).ravel(), count)
    is_inside = np.bincount(_get_border(regions), minlength=count) == 0
    energy *= is_inside if is_inside.any() else 1
    hull = np.zeros(bright.shape, np.uint8)
    if energy.any():
        points = cv2.findNonZero((energy > 0.15 * energy.max())[regions].view(np.uint8))
        cv2.fillConvexPoly(hull, cv2.convexHull(points), 1)
    return hull > 0


def _get_window(box_xyxy: np.ndarray, margin: int) -> Window:
    left, top = (max(math.floor(value) - margin, 0) for value in box_xyxy[:2])
    right, bottom = (max(math.ceil(value) + margin, 0) for value in box_xyxy[2:])
    return slice(top, bottom), slice(left, right)


def _get_border(patch: np.ndarray) -> np.ndarray:
    """The outermost pixels, in order around the patch."""
    return np.concatenate((patch[0], patch[1:-1, -1], patch[-1, ::-1], patch[-2:0:-1, 0]))

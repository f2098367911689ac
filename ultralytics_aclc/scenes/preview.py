"""A scene with its detections drawn on it."""

from collections.abc import Sequence

import cv2
import numpy as np

from smalltargets.objects import Objects
from ultralytics_aclc.scenes.sources import Source, as_bgr

PREVIEW_SIDE = 2560
LEGEND_ROWS = 20


def draw_preview(
    detections: Objects,
    source: Source,
    names: Sequence[str],
    identities: np.ndarray | None = None,
    counts: np.ndarray | None = None,
) -> np.ndarray:
    """Outlines and a legend, since a name on each box would hide targets this small.

    A video's frame keeps its size, and has each track's number and the `counts` so far.
    """
    image = as_bgr(source.overview)
    while identities is None and max(image.shape) > PREVIEW_SIDE:  # halving is OpenCV's fast way to average
        image = cv2.resize(image, (max(1, image.shape[1] // 2), max(1, image.shape[0] // 2)))
    image = image.copy()
    outlines = (detections.corners * np.divide(image.shape[1::-1], source.size)).astype(np.int32)
    counts = np.bincount(detections.classes, minlength=len(names)) if counts is None else counts
    present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    for class_index in present:
        cv2.polylines(image, list(outlines[detections.classes == class_index]), True, _get_class_colour(class_index))
    for outline, identity in zip(outlines, [] if identities is None else identities.tolist(), strict=False):
        cv2.putText(
            image, str(identity), (outline.min(0) - (0, 2)).tolist(), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (255,) * 3
        )
    for row, class_index in enumerate(present[:LEGEND_ROWS]):
        text, font = f"{names[class_index]} {counts[class_index]}", (cv2.FONT_HERSHEY_SIMPLEX, 0.5)
        image[20 * row : 20 * row + 20, : cv2.getTextSize(text, *font, 1)[0][0] + 8] //= 4
        cv2.putText(image, text, (4, 20 * row + 15), *font, _get_class_colour(class_index), 1, cv2.LINE_AA)
    return image


def _get_class_colour(class_index: int) -> list[int]:
    hue = (30 + class_index * 68.75) % 180  # the golden angle keeps neighbours apart
    return cv2.cvtColor(np.array([[[hue, 200, 255]]], np.uint8), cv2.COLOR_HSV2BGR)[0, 0].tolist()

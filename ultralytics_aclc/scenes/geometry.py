"""Overlap of upright and oriented boxes, computed only for the pairs that touch."""

import numpy as np

from smalltargets.objects import Objects, compute_signed_areas, to_corners
from smalltargets.overlap import compute_box_intersections, find_touching_pairs, quad_iou


def to_xywhr(corners: np.ndarray) -> np.ndarray:
    along, across = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
    centre = (corners[:, 0] + corners[:, 2]) / 2
    return np.column_stack([centre, np.hypot(*along.T), np.hypot(*across.T), np.arctan2(*along.T[::-1])])


def compute_areas(coords: np.ndarray) -> np.ndarray:
    """Areas of (N, 4) xyxy boxes or (N, 8) quadrilaterals."""
    if coords.shape[1] == 4:
        return (coords[:, 2] - coords[:, 0]).clip(0) * (coords[:, 3] - coords[:, 1]).clip(0)
    return np.abs(compute_signed_areas(coords.reshape(-1, 4, 2)))


def intersect_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, the xyxy that two boxes share. It is inside out where they are apart."""
    return np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])])


def compute_intersection_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, the area that two rectangles share. The second may be upright when the first is oriented."""
    if first.shape[1] == 4:
        return compute_box_intersections(first, second)
    if second.shape[1] == 4:
        second = second[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    iou = quad_iou(first.reshape(-1, 4, 2), second.reshape(-1, 4, 2))
    return iou / (1 + iou) * (compute_areas(first) + compute_areas(second))


def expand_boxes(coords: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Rectangles with every side moved outward."""
    if coords.shape[1] == 4:
        return coords + pixels[:, None] * [-1, -1, 1, 1]
    xywhr = to_xywhr(coords.reshape(-1, 4, 2))
    xywhr[:, 2:4] += 2 * pixels[:, None]
    return to_corners(xywhr).reshape(-1, 8)


def find_touching_in_class(xyxy: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every touching pair of one class, once, the lower row first."""
    apart = xyxy + (classes * (np.ptp(xyxy) + 1))[:, None] * [1, 0, 1, 0]
    first, second = find_touching_pairs(apart, apart)
    once = first < second
    return first[once], second[once]


def apply_nms(objects: Objects, iou: float, across_classes: bool = False) -> Objects:
    """Greedy non-maximum suppression within each class, by true overlap, with no cap. Best score first."""
    objects = objects.sort_by_score()
    if len(objects) < 2:
        return objects
    # Two rectangles can overlap by `iou` only if their envelopes still touch when shrunk by this much.
    xyxy = objects.xyxy
    inset = (xyxy[:, 2:] - xyxy[:, :2]) * iou / (1 + iou)
    better, worse = find_touching_in_class(xyxy + np.hstack([inset, -inset]), objects.classes * (not across_classes))
    area = compute_areas(objects.coords)
    shared = compute_intersection_areas(objects.coords[better], objects.coords[worse])
    close = shared > iou * (area[better] + area[worse] - shared)
    return objects[compute_nms_keep_mask(len(objects), better[close], worse[close])]


def compute_nms_keep_mask(count: int, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    """Which rows remain when each row that remains removes those that it beats."""
    alive = np.ones(count, bool)
    while len(better):
        unsuppressed = np.ones(count, bool)
        unsuppressed[worse] = False
        alive[worse[unsuppressed[better]]] = False
        undecided = alive[better] & alive[worse]
        better, worse = better[undecided], worse[undecided]
    return alive

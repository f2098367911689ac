"""The VisDrone-DET protocol, as the official toolkit's evalDET.m computes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from smalltargets.errors import InputError
from smalltargets.objects import Objects, Scene, Split, to_xywh
from smalltargets.overlap import compute_box_intersections, divide_or_zero, find_touching_pairs
from smalltargets.scoring.pairing import pair_scenes

THRESHOLDS = 0.5 + 0.05 * np.arange(10)
LIMITS = (1, 10, 100, 500)


def score_visdrone(split: Split, detections: Mapping[str, Objects]) -> dict[str, Any]:
    """As in the toolkit, a scene's detections are cut to each limit in the order given: sort them by score."""
    class_count = len(split.names)
    truths, scene_detections, candidates = [], [], []
    truth_count = detection_count = 0
    for scene, truth, predictions in pair_scenes(split, detections):
        truth, predictions = (
            filter_outside_regions(truth, scene),
            filter_outside_regions(predictions, scene)[: LIMITS[-1]],
        )
        rows, columns, overlaps = _find_candidates(predictions, truth)
        candidates.append((rows + detection_count, columns + truth_count, overlaps))
        truths.append(truth)
        scene_detections.append(predictions)
        truth_count += len(truth)
        detection_count += len(predictions)

    counts = np.array([np.bincount(truth.classes, minlength=class_count)[:class_count] for truth in truths])
    totals, weights = np.maximum(counts.sum(0), 1), (counts > 0).sum(0)
    if not weights.any():
        raise InputError("every labelled object lies in an ignored region, so there is nothing to score")

    classes, scores = (
        np.concatenate([getattr(f, column) for f in scene_detections]) for column in ("classes", "scores")
    )
    ranks = np.concatenate([np.arange(len(predictions)) for predictions in scene_detections])
    rows, columns, overlaps = map(np.concatenate, zip(*candidates, strict=True))
    order = np.lexsort((-columns, -overlaps, rows, -scores[rows]))
    order = order[classes[rows[order]] < class_count]
    rows, columns, overlaps = rows[order], columns[order], overlaps[order]
    flagged = np.concatenate([truth.ignored for truth in truths])[columns]
    ranking = np.argsort(-scores, kind="stable")
    ranked_by_class = [ranking[classes[ranking] == number] for number in range(class_count)]

    recall = np.zeros((len(LIMITS), len(THRESHOLDS), class_count))
    precision = np.zeros((len(THRESHOLDS), class_count))
    for step, threshold in enumerate(THRESHOLDS):
        for index, limit in enumerate(LIMITS):
            usable = (overlaps >= threshold) & ~flagged & (ranks[rows] < limit)
            matched = _match_detections(rows[usable], columns[usable])
            recall[index, step] = np.bincount(classes[matched], minlength=class_count) / totals
        true, counted = np.zeros(detection_count, bool), np.ones(detection_count, bool)
        counted[rows[(overlaps >= threshold) & flagged]] = False
        true[matched] = counted[matched] = True  # at the last limit
        precision[step] = [_sum_precision(true[ranked[counted[ranked]]]) for ranked in ranked_by_class] / totals

    def average_classes(by_class: np.ndarray) -> float:
        return float(100 * np.average(by_class, weights=weights))

    return {
        "protocol": "VisDrone-DET (official toolkit)",
        "AP": average_classes(precision.mean(0)),
        "AP50": average_classes(precision[0]),
        "AP75": average_classes(precision[5]),
        **{f"AR{limit}": average_classes(recall[index].mean(0)) for index, limit in enumerate(LIMITS)},
        "classes": {name: float(100 * precision[:, c].mean()) for c, name in enumerate(split.names) if weights[c]},
        "images": len(split.scenes),
    }


def filter_outside_regions(objects: Objects, scene: Scene) -> Objects:
    """Drop what lies half or more in the scene's ignored regions, with the toolkit's pixel conventions."""
    if not len(scene.regions) or not len(objects):
        return objects
    size = np.array(scene.size)
    regions, boxes = (np.maximum(np.floor(xywh + 0.5), 1) for xywh in (to_xywh(scene.regions), objects.xywh))
    region_low, region_high = np.minimum(regions[:, :2] - 1, size), np.minimum(regions[:, :2] + regions[:, 2:], size)
    low = np.minimum(boxes[:, :2], size)
    high = low + boxes[:, 2:]

    # The regions' edges cut the image into a few cells, which replace a mask of every pixel.
    spans, lengths = [], []
    for axis in (0, 1):
        edges, cells = np.unique([region_low[:, axis], region_high[:, axis]], return_inverse=True)
        spans.append(cells.reshape(2, -1).T.tolist())
        lengths.append(np.diff(np.clip(edges, low[:, axis, None], high[:, axis, None])))
    covered = np.zeros((lengths[0].shape[1], lengths[1].shape[1]))
    for (left, right), (top, bottom) in zip(*spans, strict=True):
        covered[left:right, top:bottom] = 1
    count = ((lengths[0] @ covered) * lengths[1]).sum(1)
    return objects[count / (boxes[:, 2] * boxes[:, 3]) < 0.5]


def _find_candidates(detections: Objects, truth: Objects) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of one class that reach the lowest threshold, and their overlaps."""
    boxes, true_boxes = detections.xyxy, truth.xyxy
    rows, columns = find_touching_pairs(boxes, true_boxes)
    same = detections.classes[rows] == truth.classes[columns]
    rows, columns = rows[same], columns[same]
    shared = compute_box_intersections(boxes[rows], true_boxes[columns])
    areas, true_areas = detections.xywh[rows, 2:].prod(1), truth.xywh[columns, 2:].prod(1)
    overlaps = divide_or_zero(shared, np.where(truth.ignored[columns], areas, areas + true_areas - shared))
    enough = overlaps >= THRESHOLDS[0]
    return rows[enough], columns[enough], overlaps[enough]


def _match_detections(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The detections that win an object. Pairs come by detection, best first."""
    winners: dict[int, int] = {}
    last = -1
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        if row != last and column not in winners:
            winners[column] = last = row
    return np.fromiter(winners.values(), np.int64, len(winners))


def _sum_precision(true: np.ndarray) -> float:
    ranks = np.flatnonzero(true) + 1
    precision = np.arange(1, len(ranks) + 1) / ranks
    return float(np.maximum.accumulate(precision[::-1]).sum())

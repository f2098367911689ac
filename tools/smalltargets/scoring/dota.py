"""DOTA's tasks 1 (oriented) and 2 (horizontal), as the official devkit computes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from smalltargets.errors import InputError
from smalltargets.objects import Objects, Split
from smalltargets.overlap import compute_box_intersections, divide_or_zero, find_touching_pairs, quad_iou
from smalltargets.scoring.pairing import pair_scenes

# Products, as in the devkit: 3 * 0.1 is above 0.3, so a recall of exactly 3/10 misses its level.
RECALL_LEVELS = np.arange(11) * 0.1

_FALSE, _TRUE, _NEUTRAL = 0, 1, 2


def score_dota(split: Split, detections: Mapping[str, Objects], task: int = 1) -> dict[str, Any]:
    """`mAP` is over the classes that have ground truth; `mAP_all_classes` is the devkit's mean over all."""
    if task not in (1, 2):
        raise InputError(f"DOTA has tasks 1 and 2, not {task}")
    pairs = [(truth, predictions.sort_by_score()) for _, truth, predictions in pair_scenes(split, detections)]
    outcomes = np.concatenate([_match_detections(truth, predictions, task) for truth, predictions in pairs])
    order = np.argsort(-np.concatenate([predictions.scores for _, predictions in pairs]), kind="stable")
    order = order[outcomes[order] != _NEUTRAL]
    classes, true = np.concatenate([predictions.classes for _, predictions in pairs])[order], outcomes[order] == _TRUE
    totals = np.bincount(np.concatenate([t.classes[~t.difficult] for t, _ in pairs]), minlength=len(split.names))
    by_class = {
        name: _compute_eleven_point_ap(true[classes == c], totals[c]) for c, name in enumerate(split.names) if totals[c]
    }
    if not by_class:
        raise InputError("every labelled object is flagged difficult, so there is nothing to score")
    return {
        "protocol": f"DOTA task {task}, {('oriented', 'horizontal')[task - 1]} boxes (official devkit)",
        "mAP": sum(by_class.values()) / len(by_class),
        "mAP_all_classes": sum(by_class.values()) / len(split.names),
        "AP": by_class,
        "images": len(split.scenes),
    }


def _match_detections(truth: Objects, detections: Objects, task: int) -> np.ndarray:
    """The outcome of each of one scene's detections, which come best first."""
    boxes, true_boxes = detections.xyxy, truth.xyxy if task == 1 else np.trunc(truth.xyxy)
    rows, columns = find_touching_pairs(boxes, true_boxes)
    same = detections.classes[rows] == truth.classes[columns]
    rows, columns = rows[same], columns[same]
    if task == 1:
        overlaps = quad_iou(truth.corners[columns], detections.corners[rows])
    else:
        first, second = boxes[rows], true_boxes[columns]
        shared = compute_box_intersections(first, second, extra=1)
        overlaps = divide_or_zero(
            shared, compute_box_intersections(first, first, 1) + compute_box_intersections(second, second, 1) - shared
        )
    order = np.lexsort((columns, -overlaps))
    order = order[overlaps[order] > 0.5]
    rows, best = np.unique(rows[order], return_index=True)
    columns = columns[order][best]
    outcomes = np.full(len(detections), _FALSE, np.int8)
    outcomes[rows[np.unique(columns, return_index=True)[1]]] = _TRUE
    outcomes[rows[truth.difficult[columns]]] = _NEUTRAL
    return outcomes


def _compute_eleven_point_ap(true: np.ndarray, total: int) -> float:
    hits = np.cumsum(true)
    precision = hits / np.arange(1, len(true) + 1)
    return float(100 * np.mean([precision[hits / total >= level].max(initial=0) for level in RECALL_LEVELS]))

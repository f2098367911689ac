"""Hit rate, duplicate rate and false alarms per frame, against boxes."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

import numpy as np

from gidnet.data.clips import Boxes
from gidnet.inference.candidates import Candidates, sigmoid
from gidnet.scoring.metrics import MATCH_DISTANCE

BOX_METRICS = ("hit_rate", "duplicate_rate", "false_alarms_per_frame")


class Outcome(IntEnum):
    HIT = 0
    DUPLICATE = 1  # an object's second detection
    FALSE_ALARM = 2
    UNCOUNTED = 3  # in an ignored box, or an object's third or later detection


def match_to_boxes(
    centres_xy: np.ndarray, boxes: Boxes, margin: float = MATCH_DISTANCE
) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's outcome and box index (-1 for none). Detections are in descending order of confidence.

    A detection takes the nearest free box that holds its centre, within `margin` pixels. Greedy matching makes the
    outcomes at a higher threshold a prefix of these.
    """
    outcomes, box_indices = np.full(len(centres_xy), Outcome.FALSE_ALARM), np.full(len(centres_xy), -1)
    detection_counts = np.zeros(len(boxes.xyxy), int)
    box_centres = (boxes.xyxy[:, :2] + boxes.xyxy[:, 2:]) / 2
    for index, point in enumerate(centres_xy + 0.5):  # boxes measure from the corner of a pixel
        if (holding := np.flatnonzero(_contain_point(boxes.xyxy, point, margin))).size:
            distances = np.hypot(*(box_centres[holding] - point).T)
            box_indices[index] = box = holding[np.lexsort((distances, detection_counts[holding] > 0))[0]]
            outcomes[index] = (Outcome.HIT, Outcome.DUPLICATE, Outcome.UNCOUNTED)[min(detection_counts[box], 2)]
            detection_counts[box] += 1
        elif _contain_point(boxes.ignored_xyxy, point, margin).any():
            outcomes[index] = Outcome.UNCOUNTED
    return outcomes, box_indices


def _contain_point(boxes_xyxy: np.ndarray, point_xy: np.ndarray, margin: float) -> np.ndarray:
    return ((boxes_xyxy[:, :2] - margin <= point_xy) & (point_xy <= boxes_xyxy[:, 2:] + margin)).all(1)


@dataclass
class BoxCounts:
    """The logit and outcome of every candidate in some frames, from which any threshold's metrics follow."""

    frame_count: int = 0
    object_count: int = 0
    logits: list[float] = field(default_factory=list)
    outcomes: list[int] = field(default_factory=list)

    def add_frame(self, candidates: Candidates, boxes: Boxes, margin: float = MATCH_DISTANCE) -> None:
        order = np.argsort(-candidates.logits, kind="stable")
        centres_xy = candidates.blobs.compute_centres_xy(candidates.pixel_weights)[order]
        self.frame_count += 1
        self.object_count += len(boxes.xyxy)
        self.logits += candidates.logits[order].tolist()
        self.outcomes += match_to_boxes(centres_xy, boxes, margin)[0].tolist()

    def __iadd__(self, other: Self) -> Self:
        self.frame_count += other.frame_count
        self.object_count += other.object_count
        self.logits += other.logits
        self.outcomes += other.outcomes
        return self

    def compute_curves(self, thresholds: np.ndarray) -> dict[str, np.ndarray]:
        """Rates are percentages of the objects. NaN where there is nothing to divide by."""
        probabilities, outcomes = sigmoid(np.array(self.logits)), np.array(self.outcomes)
        hits, duplicates, false_alarms = (
            len(values) - np.searchsorted(values, thresholds, side="right")
            for outcome in (Outcome.HIT, Outcome.DUPLICATE, Outcome.FALSE_ALARM)
            for values in [np.sort(probabilities[outcomes == outcome])]
        )
        with np.errstate(invalid="ignore"):
            values = (
                100 * hits / self.object_count,
                100 * duplicates / self.object_count,
                false_alarms / self.frame_count,
            )
        return dict(zip(BOX_METRICS, values, strict=True))

    def compute_metrics(self, threshold: float) -> dict[str, float | None]:
        curves = self.compute_curves(np.array([threshold]))
        return {key: None if np.isnan(values[0]) else float(values[0]) for key, values in curves.items()}

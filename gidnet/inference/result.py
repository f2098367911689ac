"""What is found in one frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gidnet.blobs import find_blobs
from gidnet.checkpoint import Calibration
from gidnet.inference.candidates import MAX_LOGIT, Candidates, find_candidates, sigmoid

_GUARD, _RING = 2, 7  # the background of a target lies from 2 to 7 pixels outside its box
_MIN_WEAK_LOGIT, _CERTAIN_CONFIDENCE = -2.0, 0.85
_MIN_DEVIATION = 1e-3  # of the frame's spread, for backgrounds that are perfectly flat


@dataclass(frozen=True)
class Target:
    """Pixel centres are at whole coordinates. The box's right and bottom are exclusive."""

    x: float
    y: float
    box_xyxy: tuple[int, int, int, int]
    area: int
    confidence: float  # the highest probability among its pixels
    contrast: float  # its mean above the background around it, in that background's standard deviations
    peak: float | None = None  # the frame's own value at its warmest pixel


@dataclass(frozen=True)
class Result:
    """`mask`, `logits` and `stretched`, the network's input, all have the frame's size.

    From a model with a confidence channel, each of the `scored_candidates` has one logit in all its pixels.
    """

    mask: np.ndarray
    logits: np.ndarray
    stretched: np.ndarray
    scored_candidates: Candidates | None = None
    frame: np.ndarray | None = None  # grey, with its own values

    @property
    def probabilities(self) -> np.ndarray:
        return sigmoid(self.logits)

    @cached_property
    def candidates(self) -> Candidates:
        """The targets and, from a model with a confidence channel, the candidates below the threshold too."""
        if self.scored_candidates:
            return self.scored_candidates
        blobs = find_blobs(self.mask)
        logits = self.logits[blobs.y, blobs.x].astype(np.float64)
        return Candidates(blobs, sigmoid(logits), blobs.max_per_blob(logits))

    @cached_property
    def targets(self) -> list[Target]:
        """The candidates above the threshold, the most confident first."""
        return self._measure_candidates(self._is_target)

    @cached_property
    def weak_targets(self) -> list[Target]:
        """The candidates below the threshold that are likely enough to continue a track."""
        return self._measure_candidates(~self._is_target & (self.candidates.logits > _MIN_WEAK_LOGIT))

    def is_certain(self, target: Target) -> bool:
        """Only a calibrated score can tell: the others are nearly all close to 1."""
        return self.scored_candidates is not None and target.confidence > _CERTAIN_CONFIDENCE

    def measure_spot(self, x: float, y: float, confidence: float) -> Target:
        """A target of 3x3 pixels that other evidence than the network's found."""
        left, top = max(round(x) - 1, 0), max(round(y) - 1, 0)
        pixels = self.stretched[top : top + 3, left : left + 3]
        box_xyxy = left, top, left + pixels.shape[1], top + pixels.shape[0]
        contrast = self._measure_contrast(float(pixels.mean()), *box_xyxy)
        return Target(x, y, box_xyxy, pixels.size, confidence, contrast, self._get_peak(*box_xyxy))

    @cached_property
    def _is_target(self) -> np.ndarray:
        blobs = self.candidates.blobs
        return blobs.sum_per_blob(self.mask[blobs.y, blobs.x]) > 0

    def _measure_candidates(self, is_chosen: np.ndarray) -> list[Target]:
        if not is_chosen.any():
            return []
        blobs, logits = self.candidates.blobs, self.candidates.logits
        areas, boxes = blobs.sum_per_blob(), blobs.compute_boxes_xyxy().tolist()
        centres = blobs.compute_centres_xy(self.candidates.pixel_weights).tolist()
        means = blobs.sum_per_blob(self._read_stretched((blobs.y, blobs.x))) / areas
        return [
            Target(
                x=centres[index][0],
                y=centres[index][1],
                box_xyxy=tuple(boxes[index]),
                area=int(areas[index]),
                confidence=float(sigmoid(logits[index])),
                contrast=self._measure_contrast(means[index], *boxes[index]),
                peak=self._get_peak(*boxes[index]),
            )
            for index in np.argsort(-logits, kind="stable")
            if is_chosen[index]
        ]

    def _read_stretched(self, index: Any) -> np.ndarray:
        return self.stretched[index]

    def _get_peak(self, left: int, top: int, right: int, bottom: int) -> float | None:
        box = np.s_[top:bottom, left:right]
        value = (
            None if self.frame is None else np.asarray(self.frame[box]).flat[self._read_stretched(box).argmax()].item()
        )
        return value if value is not None and math.isfinite(value) else None

    def _measure_contrast(self, mean: float, left: int, top: int, right: int, bottom: int) -> float:
        x, y = max(left - _RING, 0), max(top - _RING, 0)
        window = self._read_stretched(np.s_[y : bottom + _RING, x : right + _RING])
        ring = np.ones(window.shape, bool)
        ring[max(top - _GUARD - y, 0) : bottom + _GUARD - y, max(left - _GUARD - x, 0) : right + _GUARD - x] = False
        background = window[ring] if ring.any() else window
        return float((mean - background.mean()) / max(background.std(), _MIN_DEVIATION))


def decode_output(
    output: Sequence[np.ndarray],
    stretched: np.ndarray,
    threshold: float,
    calibration: Calibration,
    frame: np.ndarray | None = None,
) -> Result:
    """The result of a network's HxW maps of logits, which may be overwritten."""
    threshold_logit = compute_logit(threshold)
    if len(output) == 1:
        logits = np.minimum(output[0], MAX_LOGIT, out=output[0])
        return Result(logits > threshold_logit, logits, stretched, frame=frame)
    candidates = find_candidates(output[0], output[1], calibration)
    logits = paint_candidates(candidates, output[0])
    return Result(logits > threshold_logit, logits, stretched, candidates, frame)


def paint_candidates(candidates: Candidates, logits: np.ndarray) -> np.ndarray:
    """Overwrite the HxW `logits` with each candidate's score in its pixels."""
    logits.fill(-np.inf)
    logits[candidates.blobs.y, candidates.blobs.x] = candidates.logits[candidates.blobs.label]
    return logits


def compute_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))

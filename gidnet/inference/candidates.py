"""Candidate targets from a network with a confidence channel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gidnet.blobs import Blobs, find_blobs
from gidnet.checkpoint import Calibration

MAX_LOGIT = 30.0  # keeps every probability below 1, so that some threshold is above it
_SUPPORT_LOGIT = -1.0  # the confidence above which pixels join the pieces of one object


@dataclass(frozen=True)
class Candidates:
    """`blobs` are the candidates' outlines, which need not be connected. `logits` has one score for each."""

    blobs: Blobs
    pixel_weights: np.ndarray
    logits: np.ndarray


def find_candidates(outline: np.ndarray, confidence: np.ndarray, calibration: Calibration) -> Candidates:
    """A candidate is a connected region that either channel marks. No threshold changes its outline or its score."""
    regions = find_blobs(mark_candidate_pixels(outline, confidence))
    return score_regions(regions, outline[regions.y, regions.x], confidence[regions.y, regions.x], calibration)


def mark_candidate_pixels(outline: Any, confidence: Any) -> Any:
    """For arrays or tensors."""
    return (outline > 0) | (confidence > _SUPPORT_LOGIT)


def score_regions(regions: Blobs, outline: np.ndarray, confidence: np.ndarray, calibration: Calibration) -> Candidates:
    """`outline` and `confidence` have a value for each pixel of `regions`."""
    outline_logits = outline.astype(np.float64)
    # A region that the outline channel missed keeps its likeliest pixels.
    levels = np.minimum(regions.max_per_blob(outline_logits) - 1, 0)[regions.label]
    kept = outline_logits > levels
    blobs = Blobs(regions.x[kept], regions.y[kept], regions.label[kept], regions.count)
    weights = sigmoid((outline_logits - levels)[kept])
    scores = blobs.sum_per_blob(weights * confidence[kept]) / blobs.sum_per_blob(weights)
    return Candidates(blobs, weights, np.minimum(calibration.scale * scores + calibration.offset, MAX_LOGIT))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))

"""IoU, nIoU, Pd, Fa and F1 (GIDNet, equations 29-33): counts first, which add up exactly, and ratios after."""

from dataclasses import dataclass, fields

import numpy as np

from gidnet.blobs import Blobs, find_blobs, find_occupied_lines, label_pixels
from smalltargets.tracking.assignment import match_points

MATCH_DISTANCE = 3.0
_STACK_PIXELS = 1 << 16


@dataclass(frozen=True)
class Counts:
    """Each field has one entry per threshold. Counts of several images are joined with `+`."""

    true_pixels: np.ndarray
    predicted_pixels: np.ndarray
    target_pixels: np.ndarray
    pixels: np.ndarray
    unmatched_pixels: np.ndarray
    detected: np.ndarray
    targets: np.ndarray
    iou_sum: np.ndarray
    images_with_union: np.ndarray

    @classmethod
    def zero(cls, thresholds: int = 1) -> Counts:
        return cls(*np.zeros((len(fields(cls)), thresholds)))

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def compute_curves(self) -> dict[str, np.ndarray]:
        """Percentages, and Fa and FPR per million pixels. NaN where there is nothing to divide by."""
        true, predicted, target = self.true_pixels, self.predicted_pixels, self.target_pixels
        with np.errstate(invalid="ignore"):
            return {
                "IoU": 100 * true / (predicted + target - true),
                "nIoU": 100 * self.iou_sum / self.images_with_union,
                "Pd": 100 * self.detected / self.targets,
                "Fa": 1e6 * self.unmatched_pixels / self.pixels,
                "F1": 200 * true / (predicted + target),
                "precision": 100 * true / predicted,
                "recall": 100 * true / target,
                "FPR": 1e6 * (predicted - true) / (self.pixels - target),
            }

    def compute_metrics(self, index: int = 0) -> dict[str, float | None]:
        curves = self.compute_curves()
        values = {key: float(curves[key][index]) for key in ("IoU", "nIoU", "Pd", "Fa", "F1")}
        return {key: None if np.isnan(value) else value for key, value in values.items()}


def format_metrics(metrics: dict[str, float | None]) -> str:
    return "  ".join(f"{key} {'-' if value is None else f'{value:.2f}'}" for key, value in metrics.items())


def count_image(
    probabilities: np.ndarray, truth: np.ndarray, thresholds: np.ndarray, distance: float = MATCH_DISTANCE
) -> Counts:
    """Count one image at each of the ascending thresholds. A pixel is set when it is above the threshold."""
    targets = find_blobs(truth)
    predicted = _count_above(probabilities[probabilities > thresholds[0]], thresholds)
    true = _count_above(probabilities[targets.y, targets.x], thresholds)
    # Thresholds that leave the same number of pixels leave the same mask.
    _, first, same = np.unique(-predicted, return_index=True, return_inverse=True)
    detected, matched_pixels = _match_sweep(probabilities, thresholds[first], targets, distance)[:, same]
    union = predicted + targets.x.size - true
    ones = np.ones(len(thresholds))
    return Counts(
        true_pixels=true * ones,
        predicted_pixels=predicted * ones,
        target_pixels=targets.x.size * ones,
        pixels=truth.size * ones,
        unmatched_pixels=predicted - matched_pixels,
        detected=detected,
        targets=len(targets) * ones,
        iou_sum=true / np.maximum(union, 1),
        images_with_union=(union > 0) * ones,
    )


def _count_above(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return values.size - np.searchsorted(np.sort(values), thresholds, side="right")


def _match_sweep(probabilities: np.ndarray, thresholds: np.ndarray, targets: Blobs, distance: float) -> np.ndarray:
    """Matched targets and matched pixels per threshold. Many thresholds' masks are stacked and labelled at once."""
    counts = np.zeros((2, len(thresholds)))
    if not len(targets):
        return counts
    row_peaks, column_peaks, targets_xy = (
        probabilities.max(axis=1),
        probabilities.max(axis=0),
        targets.compute_centres_xy(),
    )
    start = 0
    while start < len(thresholds):
        rows, columns = (find_occupied_lines(peaks > thresholds[start]) for peaks in (row_peaks, column_peaks))
        if not rows.size:
            break
        levels = thresholds[start : start + max(_STACK_PIXELS // (rows.size * columns.size), 1)]
        stack = np.zeros((len(levels), rows.size + 1, columns.size), bool)  # an empty row parts the layers
        stack[:, :-1] = probabilities[rows][:, columns] > levels[:, None, None]
        stacked = label_pixels(stack.reshape(-1, columns.size))
        pixel_layer, row = np.divmod(stacked.y, rows.size + 1)
        blobs = Blobs(columns[stacked.x], rows[row], stacked.label, stacked.count)
        layer = np.empty(len(blobs), int)
        layer[blobs.label] = pixel_layer
        matched, _ = match_points(blobs.compute_centres_xy(), targets_xy, distance, layer)
        for total, weights in zip(counts, (None, blobs.sum_per_blob()[matched]), strict=True):
            total[start : start + len(levels)] = np.bincount(layer[matched], weights, len(levels))
        start += len(levels)
    return counts

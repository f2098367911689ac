"""Summing the evidence of faint peaks along smooth paths, before any of them counts as a detection."""

import numpy as np
from scipy.spatial import cKDTree

from smalltargets.tracking.residual import Peaks

MIN_SCORE, _LIKELY_SCORE = 40.0, 8.0
_MAX_GAP = 6  # frames
_MAX_SPEED = 3.0  # pixels a frame
_POSITION_VARIANCE, _MANOEUVRE_VARIANCE = 0.2, 0.04  # square pixels
_FIT_LENGTH = 14  # peaks that a path's position and velocity average over
_LINK_BONUS, _SNR_OFFSET, _MAX_SNR, _GAP_PENALTY = 3.0, 3.0, 6.0, 0.8
_SCORE_DECAY = 0.95  # bounds a score, so that a path does not outlive its target on noise
_MIN_SPEED, _STILL_PENALTY = 0.3, 10.0  # pixels a frame: more than a cloud's edge creeps
_GUESSED_LINK_COUNT, _MEAN_LENGTH, _MIN_LEAD = 2, 12, 3.0  # a mover is this many pixels ahead of its running mean
_CANDIDATE_COUNT = 4

_PATH = np.dtype([
    ("xy", float, 2), ("velocity", float, 2), ("mean_xy", float, 2), ("mean_sensor_xy", float, 2),
    ("score", float), ("length", int), ("gap", float),
])  # fmt: skip


class PathScorer:
    """Dynamic programming over peaks: each extends the recent path that gives it the best log-likelihood ratio."""

    def __init__(self) -> None:
        self._paths = np.zeros(0, _PATH)  # in the scene's coordinates

    def predict_positions(self, offset_xy: np.ndarray, elapsed_frames: float) -> np.ndarray:
        """Where on the sensor the likely paths will be."""
        paths = self._paths[self._paths["score"] > _LIKELY_SCORE]
        return paths["xy"] + paths["velocity"] * (paths["gap"][:, None] + elapsed_frames) + offset_xy

    def score_peaks(self, peaks: Peaks, offset_xy: np.ndarray, elapsed_frames: float) -> np.ndarray:
        """Each peak's score, or 0 unless its path moves across both the scene, at `offset_xy`, and the sensor."""
        self._paths["gap"] += elapsed_frames
        paths = self._paths[self._paths["gap"] <= max(_MAX_GAP, elapsed_frames) + 0.5]
        new = np.zeros(len(peaks.snr), _PATH)
        new["xy"] = new["mean_xy"] = peaks.xy - offset_xy
        new["mean_sensor_xy"], new["length"] = peaks.xy, 1
        new["score"] = np.minimum(peaks.snr, _MAX_SNR) - _SNR_OFFSET
        if len(paths) and len(new):
            paths = np.delete(paths, _extend_paths(paths, new, elapsed_frames))
        self._paths = np.concatenate([paths, new])
        leads = np.minimum(np.hypot(*(new["xy"] - new["mean_xy"]).T), np.hypot(*(peaks.xy - new["mean_sensor_xy"]).T))
        return np.where((leads > _MIN_LEAD) & (np.hypot(*new["velocity"].T) > _MIN_SPEED), new["score"], 0)


def _extend_paths(paths: np.ndarray, new: np.ndarray, elapsed_frames: float) -> np.ndarray:
    """Join new peaks to paths, in place, and return the indices of the paths that were extended."""
    gaps, count = paths["gap"], np.minimum(paths["length"] + 1, _FIT_LENGTH)
    predicted = paths["xy"] + paths["velocity"] * gaps[:, None]
    # The gains of a recursive least-squares line fit.
    position_gain, velocity_gain = 2 * (2 * count - 1) / (count * (count + 1)), 6 / (count * (count + 1))
    fit_variance = _POSITION_VARIANCE / np.maximum(1 - position_gain, 1e-9) + _MANOEUVRE_VARIANCE * gaps**2
    variances = np.where(count == 2, (gaps * _MAX_SPEED / 2) ** 2, fit_variance)
    distances, candidates = cKDTree(predicted).query(new["xy"], list(range(1, min(len(paths), _CANDIDATE_COUNT) + 1)))
    still_fractions = np.where(count > 2, np.maximum(1 - np.hypot(*paths["velocity"].T) / _MIN_SPEED, 0), 0)
    penalties = np.log(variances) + _GAP_PENALTY * (gaps - elapsed_frames) + _STILL_PENALTY * still_fractions
    priors = _SCORE_DECAY * paths["score"] + _LINK_BONUS - penalties
    deviations = distances**2 / (2 * variances[candidates])
    gains = np.where(deviations < 6, priors[candidates] - deviations, 0)
    rows = np.argsort(-(best := gains.max(1)) - new["score"])
    rows = rows[best[rows] > 0]
    parents, first = np.unique(candidates[rows, gains[rows].argmax(1)], return_index=True)
    rows = rows[first]
    extended, innovation = paths[parents], new["xy"][rows] - predicted[parents]
    extended["xy"] = predicted[parents] + position_gain[parents, None] * innovation
    extended["velocity"] += (velocity_gain / gaps)[parents, None] * innovation
    extended["score"], extended["gap"] = best[rows] + new["score"][rows], 0
    extended["length"] += 1
    # The first links are guesses, which may join flickers that never move.
    weights = np.where(extended["length"] <= _GUESSED_LINK_COUNT + 1, 1, 1 / _MEAN_LENGTH)[:, None]
    for key in ("mean_xy", "mean_sensor_xy"):
        extended[key] += weights * (new[key][rows] - extended[key])
    new[rows] = extended
    return parents

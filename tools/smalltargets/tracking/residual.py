"""Spots that the earlier frames do not explain: a matched filter, less its motion-compensated running mean."""

from typing import NamedTuple

import cv2
import numpy as np

MIN_PEAK_SNR, _MIN_EXPECTED_SNR = 3.0, 0.8
_SPOT_KERNEL = cv2.getGaussianKernel(5, 1.1, cv2.CV_32F)
_CELL = 4  # pixels a side, of the grid on which the local mean and the noise are estimated
_BACKGROUND_FRAMES, _NOISE_FRAMES, _WARM_UP_FRAMES = 8, 12, 4
_MIN_WARP = 0.25  # pixels; smaller shifts are the estimate's own jitter
_TEXTURE_NOISE = 0.06  # of the background's local contrast, which misregistration and compression leave behind
_MIN_NOISE = 5e-4  # of the frame's spread
_MIN_ROUNDNESS = 0.1  # the lower curvature of a peak over its higher one: an edge has 0
_BORDER = 4
_MAX_PEAK_DENSITY = 1e-3


class Peaks(NamedTuple):
    xy: np.ndarray
    snr: np.ndarray


class ResidualFilter:
    """Call `find_peaks` with each frame, in order."""

    def __init__(self) -> None:
        self._background: np.ndarray = np.zeros((0, 0), np.float32)
        self._noise: np.ndarray = self._background
        self._pending_shift_xy = np.zeros(2)
        self._frame_count = 0

    def find_peaks(self, image: np.ndarray, shift_xy: np.ndarray, expected_xy: np.ndarray) -> Peaks:
        """`image` is float32 with a spread of about 1, and `shift_xy` is the scene's motion since the previous one.

        Around the `expected_xy` of known movers, weaker peaks count too.
        """
        height, width = (side - side % _CELL for side in image.shape)
        no_peaks = Peaks(np.zeros((0, 2)), np.zeros(0))
        if min(height, width) < 4 * _BORDER:
            return no_peaks
        smoothed = cv2.sepFilter2D(image[:height, :width], -1, _SPOT_KERNEL, _SPOT_KERNEL)
        filtered = cv2.subtract(
            smoothed, cv2.resize(cv2.blur(_pool_cells(smoothed), (3, 3)), (width, height)), smoothed
        )
        if self._background.shape != filtered.shape:
            self._background, self._noise, self._frame_count = filtered, np.zeros_like(_pool_cells(filtered)), 1
            return no_peaks
        self._pending_shift_xy += shift_xy
        if np.abs(self._pending_shift_xy).max() > _MIN_WARP:
            self._background = _shift_image(self._background, self._pending_shift_xy, filtered)
            self._pending_shift_xy = np.zeros(2)
        # A camera's automatic gain changes from frame to frame, and so do the offsets of its rows and columns.
        sample, reference = filtered[::3].ravel(), self._background[::3].ravel()
        if (energy := float(reference @ reference)) > 0 and self._frame_count > _WARM_UP_FRAMES:
            self._background *= min(max(float(sample @ reference) / energy, 0.8), 1.25)
        residual: np.ndarray = cv2.subtract(filtered, self._background)
        for axis in (0, 1):
            residual -= cv2.reduce(residual, axis, cv2.REDUCE_AVG)
        noise = self._update_noise(residual)
        self._frame_count += 1
        cv2.accumulateWeighted(filtered, self._background, 1 / min(self._frame_count, _BACKGROUND_FRAMES))
        return _locate_peaks(residual, noise, expected_xy) if self._frame_count > _WARM_UP_FRAMES else no_peaks

    def _update_noise(self, residual: np.ndarray) -> np.ndarray:
        """The residual's standard deviation by cell. The current frame counts too, since key frames are noisier."""
        current = _pool_cells(np.abs(residual[::2, ::2]), _CELL // 2) * np.float32(np.sqrt(np.pi / 2))
        cv2.accumulateWeighted(current, self._noise, 1 / min(self._frame_count, _NOISE_FRAMES))
        texture = _pool_cells(np.abs(self._background[::2, ::2]), _CELL // 2)
        noise = np.maximum(cv2.blur(self._noise, (5, 5)), cv2.blur(current, (9, 9)))
        return np.maximum(np.maximum(noise, _TEXTURE_NOISE * cv2.blur(texture, (3, 3))), _MIN_NOISE)


def _pool_cells(image: np.ndarray, side: int = _CELL) -> np.ndarray:
    while side > 1:  # halving is OpenCV's fast way to average
        image, side = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), side // 2
    return image


def _shift_image(image: np.ndarray, shift_xy: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """What the shift uncovers is taken from `fill`."""
    matrix = np.column_stack([np.eye(2), shift_xy])
    return cv2.warpAffine(image, matrix, image.shape[::-1], fill.copy(), cv2.INTER_LINEAR, cv2.BORDER_TRANSPARENT)


def _locate_peaks(residual: np.ndarray, noise: np.ndarray, expected_xy: np.ndarray) -> Peaks:
    height, width = residual.shape
    thresholds = cv2.resize(noise * MIN_PEAK_SNR, (width, height), interpolation=cv2.INTER_NEAREST)
    for column, row in expected_xy.round().astype(int).clip(2).tolist():
        window = thresholds[row - 2 : row + 3, column - 2 : column + 3]
        window[:] = window.max(initial=0) * (_MIN_EXPECTED_SNR / MIN_PEAK_SNR)
    indices = np.flatnonzero(residual > thresholds)
    y, x = np.divmod(indices, width)
    indices = indices[(np.minimum(x, width - 1 - x) >= _BORDER) & (np.minimum(y, height - 1 - y) >= _BORDER)]
    values, offsets = residual.ravel(), np.add.outer([-width, 0, width], [-1, 0, 1]).reshape(9, 1)
    indices = indices[values[indices + offsets].argmax(0) == 4]
    y, x = np.divmod(indices, width)
    (top_left, top, top_right, left, centre, right, bottom_left, bottom, bottom_right) = values[indices + offsets]
    curvature_x, curvature_y = 2 * centre - left - right + 1e-12, 2 * centre - top - bottom + 1e-12
    mean, skew = (curvature_x + curvature_y) / 2, (top_left + bottom_right - top_right - bottom_left) / 4
    anisotropy = np.hypot((curvature_x - curvature_y) / 2, skew)
    is_spot = mean - anisotropy > _MIN_ROUNDNESS * (mean + anisotropy)
    xy = np.column_stack([x + (right - left) / (2 * curvature_x), y + (bottom - top) / (2 * curvature_y)])[is_spot]
    snr = (centre / noise[y // _CELL, x // _CELL])[is_spot]
    strongest = np.argsort(-snr)[: max(int(_MAX_PEAK_DENSITY * residual.size), 30)]
    return Peaks(xy[strongest], snr[strongest])

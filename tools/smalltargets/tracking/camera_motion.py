"""How far the scene has slid across the sensor."""

import cv2
import numpy as np

_WORKING_SIDE = 160
_GRID = np.mgrid[1:7, 1:7].reshape(2, -1).T / 7
_MIN_CORNER_COUNT, _MIN_CORNER_QUALITY = 10, 0.03
_MIN_AGREEING = 0.4


class CameraMotion:
    """The shift that most points agree on, against a key frame so that a still camera gathers no drift."""

    def __init__(self) -> None:
        self.offset_xy = np.zeros(2)
        self._key: np.ndarray | None = None
        self._key_points = _GRID
        self._key_offset_xy, self.shift_xy = np.zeros(2), np.zeros(2)

    def update(self, stretched: np.ndarray) -> np.ndarray:
        """The scene's shift since the previous frame, in pixels."""
        scale = -(-max(stretched.shape) // _WORKING_SIDE)
        height, width = (side // scale for side in stretched.shape)
        if min(height, width) < 16:
            self.shift_xy = np.zeros(2)
            return self.shift_xy
        small = cv2.resize(stretched[: height * scale, : width * scale], (width, height), interpolation=cv2.INTER_AREA)
        # High-passed, so that a change of gain or a vignette is not taken for motion.
        small = (128 + 400 * (small - cv2.blur(small, (31, 31)))).clip(0, 255).astype(np.uint8)
        previous, shift_xy = self.offset_xy, None
        if self._key is not None and self._key.shape == small.shape:
            shift_xy = _estimate_common_shift(
                self._key, self._key_points, small, (previous + self.shift_xy - self._key_offset_xy) / scale
            )
        if shift_xy is not None:
            self.offset_xy = self._key_offset_xy + shift_xy * scale
        if shift_xy is None or np.hypot(*shift_xy) > min(height, width) / 16:
            self._key, self._key_offset_xy, self._key_points = small, self.offset_xy, _choose_points(small)
        self.shift_xy = self.offset_xy - previous
        return self.shift_xy


def _choose_points(image: np.ndarray) -> np.ndarray:
    """The strongest corners, since an empty sky shows only the sensor's pattern. A few would all be one target's."""
    corners = cv2.goodFeaturesToTrack(image, len(_GRID), _MIN_CORNER_QUALITY, _WORKING_SIDE / 16, blockSize=7)
    if corners is not None and len(corners) >= _MIN_CORNER_COUNT:
        return corners.reshape(-1, 2)
    return (_GRID * image.shape[::-1]).astype(np.float32, order="C")


def _estimate_common_shift(
    before: np.ndarray, points: np.ndarray, after: np.ndarray, guess_xy: np.ndarray
) -> np.ndarray | None:
    moved, followed, _ = cv2.calcOpticalFlowPyrLK(
        before, after, points, points + guess_xy.astype(np.float32), flags=cv2.OPTFLOW_USE_INITIAL_FLOW
    )
    shifts = (moved - points)[followed.ravel() > 0]
    if len(shifts) < len(points) / 4:
        return None
    median = np.median(shifts, axis=0)
    return median if (np.hypot(*(shifts - median).T) < 0.5).mean() >= _MIN_AGREEING else None

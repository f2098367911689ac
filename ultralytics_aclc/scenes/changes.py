"""Choosing the tiles of a video's frame that can show something new."""

import cv2
import numpy as np

from smalltargets.tracking.ground_motion import View, transform_points

_FULL_FRAME_COUNT = 3  # at the start, so that the first tracks are confirmed at once
_MAX_TRAVEL = 0.06  # of the frame's shorter side, between two full frames
_MIN_CHANGE, _MIN_CHANGED_PIXELS = 16, 3  # grey levels, and pixels at half of the network's resolution
_GRID_SIDE, _MAX_FLOW_ERROR = 12, 0.5  # points, and pixels
_NEIGHBOURS = np.ones((3, 3), np.uint8)


class ChangeFinder:
    """Between full frames, which are `refresh_seconds` apart, only new ground and what moves need the network."""

    def __init__(self, refresh_seconds: float, reduction: int) -> None:
        self._refresh_seconds, self._reduction = refresh_seconds, reduction
        self._previous: np.ndarray = np.empty((0, 0), np.uint8)
        self._frame_count, self._refreshed_at, self._travel = 0, 0.0, 0.0

    def select_windows(self, grey: np.ndarray, view: View, time: float, windows: np.ndarray) -> np.ndarray | None:
        """Those of the xyxy `windows` that have changed, or None if the whole frame is due."""
        if len(windows) < 2 or not self._refresh_seconds:
            return None
        scale = 1 / self._reduction
        current: np.ndarray = cv2.resize(grey, None, None, scale, scale, cv2.INTER_AREA)
        previous, self._previous = self._previous, current
        self._frame_count = self._frame_count + 1 if previous.shape == current.shape else 1
        self._travel += view.travel
        is_due = time - self._refreshed_at > 0.99 * self._refresh_seconds or self._travel > _MAX_TRAVEL * min(view.size)
        if is_due or self._frame_count <= _FULL_FRAME_COUNT:
            self._refreshed_at, self._travel = time, 0.0
            return None
        # Where the previous frame has no pixels, the inverse of this one's is expected, which counts as a change.
        expected = cv2.warpAffine(
            previous,
            _refine_step(previous, current, view.step[:2] * (1, 1, scale)),
            current.shape[::-1],
            current ^ 128,
            borderMode=cv2.BORDER_TRANSPARENT,
        )
        # Each pixel is compared with its neighbours' range, since edges never align exactly.
        excess = cv2.max(
            cv2.subtract(current, cv2.dilate(expected, _NEIGHBOURS)),
            cv2.subtract(cv2.erode(expected, _NEIGHBOURS), current),
        )
        is_changed = excess > _MIN_CHANGE
        counts = [
            np.count_nonzero(is_changed[top:bottom, left:right])
            for left, top, right, bottom in windows // self._reduction
        ]
        return windows[np.greater_equal(counts, _MIN_CHANGED_PIXELS)]


def _refine_step(previous: np.ndarray, current: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The camera's step is measured on a reduced frame. At 4K it is off by a pixel, which changes every edge."""
    sides = (np.linspace(0, length, _GRID_SIDE + 2)[1:-1] for length in current.shape[::-1])
    points = np.stack(np.meshgrid(*sides), -1).reshape(-1, 2).astype(np.float32)
    predicted = transform_points(step, points).astype(np.float32)
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        previous, current, points, predicted, maxLevel=0, flags=cv2.OPTFLOW_USE_INITIAL_FLOW
    )
    if (is_found := status.ravel() > 0).sum() < _GRID_SIDE:
        return step
    refined, _ = cv2.estimateAffinePartial2D(points[is_found], moved[is_found], ransacReprojThreshold=_MAX_FLOW_ERROR)
    return step if refined is None else refined

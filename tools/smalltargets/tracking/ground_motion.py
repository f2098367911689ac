"""How a moving camera's frames lie on the ground, with turns and zoom, and with drift corrected where it returns."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from smalltargets.io.pixels import to_grey

_WORKING_SIDE, _FEATURE_COUNT, _PATCH_SIDE = 720, 1000, 19
_MIN_INLIER_COUNT, _MAX_DISTANCE_RATIO, _MAX_ERROR = 15, 0.8, 2.0
_MIN_KEY_INLIER_COUNT, _MAX_KEY_TRAVEL = 60, 0.15  # of the frame's shorter side
_MAX_ZOOM = 2.0
_MAX_KEY_COUNT, _REVISIT_CANDIDATE_COUNT = 2000, 3


class View(NamedTuple):
    """A frame's position. Both maps are 3x3 and affine."""

    size: np.ndarray  # width and height
    step: np.ndarray  # from the previous frame's pixels to this one's
    pose: np.ndarray  # from its pixels to the ground, in those of the first frame that had this size

    @property
    def travel(self) -> float:
        return _measure_travel(self.step, self.size)


class _KeyFrame(NamedTuple):
    points: np.ndarray  # in the frame's pixels
    descriptors: np.ndarray
    pose: np.ndarray


class GroundMotion:
    """Registers each frame to a key frame by ORB features, so that a hovering camera gathers no drift."""

    def __init__(self) -> None:
        self._pose, self._step = np.eye(3), np.eye(3)
        self._keys: deque[_KeyFrame] = deque(maxlen=_MAX_KEY_COUNT)
        self._detector = cv2.ORB.create(_FEATURE_COUNT, 1.25, 4, _PATCH_SIDE, patchSize=_PATCH_SIDE, fastThreshold=7)
        self._scale, self._shape = 1, (0, 0)

    def update(self, image: np.ndarray) -> View:
        """`image` is the next 8-bit frame."""
        if image.shape[:2] != self._shape:
            self._shape, self._pose, self._step = image.shape[:2], np.eye(3), np.eye(3)
            self._keys.clear()
        points, descriptors = self._find_features(image)
        previous, size = self._pose, np.array(image.shape[1::-1])
        pose, inlier_count = self._register(points, descriptors, self._keys[-1]) if self._keys else (None, 0)
        self._pose = previous @ np.linalg.inv(self._step) if pose is None else pose  # over water it keeps its course
        step = np.linalg.inv(self._pose) @ previous
        self._step = step if pose is not None else np.array([[1, 0, step[0, 2]], [0, 1, step[1, 2]], [0, 0, 1]])
        if inlier_count < _MIN_KEY_INLIER_COUNT or self._measure_key_travel(size) > _MAX_KEY_TRAVEL * size.min():
            self._correct_drift(points, descriptors, size)
            self._keys.append(_KeyFrame(points, descriptors, self._pose))
        return View(size, step, self._pose)

    def _find_features(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._scale = scale = -(-max(image.shape) // _WORKING_SIDE)
        height, width = (max(side // scale, 1) for side in image.shape[:2])
        small = cv2.resize(
            to_grey(image)[: height * scale, : width * scale], (width, height), interpolation=cv2.INTER_AREA
        )
        if min(height, width) > 2 * _PATCH_SIDE:
            keypoints, descriptors = self._detector.detectAndCompute(small, None)
            if keypoints:
                return (np.asarray(cv2.KeyPoint.convert(keypoints)) + 0.5) * scale, descriptors
        return np.empty((0, 2), np.float32), np.empty((0, 32), np.uint8)

    def _register(self, points: np.ndarray, descriptors: np.ndarray, key: _KeyFrame) -> tuple[np.ndarray | None, int]:
        """The frame's pose by way of `key`, and how many features agree with it."""
        if min(len(points), len(key.points)) < _MIN_INLIER_COUNT:
            return None, 0
        distances, nearest = cv2.batchDistance(descriptors, key.descriptors, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2)
        is_distinct = distances[:, 0] < _MAX_DISTANCE_RATIO * distances[:, 1]
        if is_distinct.sum() < _MIN_INLIER_COUNT:
            return None, 0
        pairs = points[is_distinct], key.points[nearest[is_distinct, 0].astype(int)]
        matrix, inliers = cv2.estimateAffinePartial2D(*pairs, ransacReprojThreshold=_MAX_ERROR * self._scale)
        if (
            matrix is None
            or inliers.sum() < _MIN_INLIER_COUNT
            or not 1 / _MAX_ZOOM < np.hypot(*matrix[0, :2]) < _MAX_ZOOM
        ):
            return None, 0
        return key.pose @ np.vstack([matrix, (0, 0, 1)]), int(inliers.sum())

    def _measure_key_travel(self, size: np.ndarray) -> float:
        return _measure_travel(np.linalg.inv(self._keys[-1].pose) @ self._pose, size)

    def _correct_drift(self, points: np.ndarray, descriptors: np.ndarray, size: np.ndarray) -> None:
        """Take the pose from a key frame of an earlier pass over this ground."""
        if not self._keys:
            return
        centres = (np.linalg.inv(self._pose) @ np.array([key.pose for key in self._keys]) @ (*size / 2, 1))[:, :2]
        distances = np.abs(centres / size - 0.5).max(1)
        earlier = np.flatnonzero(distances[: np.flatnonzero(distances > 1).max(initial=0)] < 1)
        for index in earlier[np.argsort(distances[earlier])][:_REVISIT_CANDIDATE_COUNT].tolist():
            if (pose := self._register(points, descriptors, self._keys[index])[0]) is not None:
                self._pose = pose
                return


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _measure_travel(matrix: np.ndarray, size: np.ndarray) -> float:
    """The furthest that it moves a corner of the frame."""
    corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * size
    return float(np.linalg.norm(transform_points(matrix, corners) - corners, axis=1).max())

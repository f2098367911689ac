"""Following a detector's boxes from a moving camera, and counting each object once."""

from typing import NamedTuple

import numpy as np

from smalltargets.objects import Objects
from smalltargets.tracking.assignment import match_points
from smalltargets.tracking.ground_motion import View, transform_points

WEAK_SCORE_RATIO = 0.4  # of the threshold: the lowest score that the tracker should be given
_MIN_HIT_COUNT = 3
_MIN_EVIDENCE = 0.4  # the sum of a track's scores above the threshold, in thresholds
_CUT_WEIGHT, _BORDER_MARGIN = 0.25, 2
_MAX_MISSED_FRAMES, _MAX_TENTATIVE_MISSED_COUNT = 60, 5
_MAX_DORMANT_COUNT = 100_000
_MIN_GATE, _TIGHT_GATE, _LOOSE_GATE, _GATE_PER_FRAME, _MAX_GATE_GROWTH = 3.0, 0.35, 0.8, 0.03, 0.7  # pixels, then sizes
_FIRST_STEP_GATE = 1.5


class TrackSummary(NamedTuple):
    class_index: int
    score: float
    first_frame: int
    last_frame: int


class BoxTracker:
    """Call it with each frame's `View` and detections, in order.

    A track is reported once its scores have exceeded `threshold` on average. Weaker detections count against it, so
    that an object which passes the threshold in a few of many frames is not counted. An object that stands still is
    remembered on the ground, and keeps its number when the camera returns.

    Attributes:
        summaries: Every reported track by its number, with the class that has the highest sum of scores.
    """

    def __init__(self, class_count: int, threshold: float) -> None:
        self._threshold = threshold
        self._dtype = np.dtype(
            [
                *((name, float, 2) for name in ("xy", "size", "velocity", "travel")),  # the last two against the ground
                *((name, float) for name in ("unseen_frames", "weight", "score_sum", "score")),
                *((name, int) for name in ("hit_count", "missed_count", "identity", "first_frame")),
                ("outline", float, (4, 2)),  # its latest box's corners, from `xy`
                ("votes", np.float32, class_count),
            ]
        )
        self._tracks, self._dormant = np.zeros(0, self._dtype), np.zeros(0, self._dtype)  # in the frame; on the ground
        self._view = View(np.zeros(2), np.eye(3), np.eye(3))
        self.summaries: dict[int, TrackSummary] = {}

    def __call__(
        self,
        view: View,
        detections: Objects,
        frame_number: int,
        elapsed_frames: float = 1,
        windows: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Objects]:
        """The numbers of the reported tracks that this frame shows, and their boxes with each track's class.

        If only some xyxy `windows` were searched, the tracks outside them keep their course.
        """
        if not np.array_equal(view.size, self._view.size):  # positions do not carry over
            self._tracks, self._dormant = self._tracks[:0], self._dormant[:0]
        self._view = view
        _move_tracks(tracks := self._tracks, view.step)
        tracks["xy"] += tracks["velocity"] * elapsed_frames
        tracks["unseen_frames"] += elapsed_frames
        tracks["missed_count"] += self._is_searched(self._get_boxes(tracks), windows)
        detections = detections[self._is_searched(self._clip_boxes(detections.xyxy), windows)]
        owners = self._assign_detections(boxes := self._clip_boxes(detections.xyxy))
        self._update_tracks(owners, boxes, detections, frame_number)
        shown = self._tracks[(self._tracks["identity"] > 0) & (self._tracks["missed_count"] == 0)]
        classes, scores = shown["votes"].argmax(1), shown["score_sum"] / shown["weight"]
        columns = shown["identity"], classes, scores, shown["first_frame"]
        for identity, *values in zip(*(each.tolist() for each in columns), strict=True):
            self.summaries[identity] = TrackSummary._make((*values, frame_number))
        self._retire_tracks()
        reported = Objects(shown["outline"] + shown["xy"][:, None], classes, shown["score"])
        return shown["identity"], reported if detections.oriented else reported.with_coords(
            self._clip_boxes(reported.xyxy)
        )

    def _is_searched(self, boxes: np.ndarray, windows: np.ndarray | None) -> np.ndarray:
        """Whether one window holds the whole box, or else the box has left the frame."""
        if windows is None:
            return np.ones(len(boxes), bool)
        low = np.where(windows[:, :2] > 0, windows[:, :2] + _BORDER_MARGIN, -np.inf)
        high = np.where(windows[:, 2:] < self._view.size, windows[:, 2:] - _BORDER_MARGIN, np.inf)
        is_held = ((boxes[:, None, :2] > low) & (boxes[:, None, 2:] < high)).all(2).any(1)
        return is_held | (boxes[:, 2:] - boxes[:, :2] < _BORDER_MARGIN).any(1)

    def _get_boxes(self, tracks: np.ndarray) -> np.ndarray:
        return self._clip_boxes(np.hstack([tracks["xy"] - tracks["size"] / 2, tracks["xy"] + tracks["size"] / 2]))

    def _clip_boxes(self, xyxy: np.ndarray) -> np.ndarray:
        return xyxy.clip(0, np.tile(self._view.size, 2))

    def _assign_detections(self, boxes: np.ndarray) -> np.ndarray:
        """Each box's track, the surest pairings first. One that has none gets a dormant track or a new one."""
        owners, active_count = np.full(len(boxes), -1), len(self._tracks)
        dormant = self._dormant[visible := self._find_visible_dormant()]
        _move_tracks(dormant, np.linalg.inv(self._view.pose))
        tracks = np.concatenate([self._tracks, dormant])
        expected = self._get_boxes(tracks)
        sizes, is_active = np.sqrt(tracks["size"].prod(1)), np.arange(len(tracks)) < active_count
        growth = np.minimum(_GATE_PER_FRAME * tracks["unseen_frames"], _MAX_GATE_GROWTH)
        is_moving, is_sought = ~_is_still(tracks), tracks["missed_count"] > 0
        is_new = is_active & (tracks["hit_count"] < 3) & (tracks["missed_count"] == 1)  # its velocity is unknown
        # A box on ground that has just come into view is no fast mover, however near a missed track is.
        before = transform_points(np.linalg.inv(self._view.step), boxes.reshape(-1, 2))
        was_visible = ((before > 0) & (before < self._view.size)).reshape(-1, 4).all(1)
        for candidates, gates, is_eligible in (
            (tracks["identity"] > 0, _TIGHT_GATE, True),
            (True, _TIGHT_GATE, True),
            (is_sought & (tracks["identity"] > 0), _LOOSE_GATE + growth * is_moving, True),
            (is_sought, _LOOSE_GATE + growth * is_moving, True),
            (is_new, _FIRST_STEP_GATE, was_visible),
        ):
            free = np.flatnonzero(candidates & ~np.isin(np.arange(len(tracks)), owners))
            unmatched = np.flatnonzero((owners < 0) & is_eligible)
            # Over the root of 2, the distance between two boxes' corners is how far the box has moved.
            radii = np.sqrt(2) * (_MIN_GATE + gates * sizes)[free]
            rows, columns = match_points(expected[free], boxes[unmatched], radii)
            owners[unmatched[columns]] = free[rows]
        woken = owners[owners >= active_count]
        started = np.zeros(np.count_nonzero(owners < 0), self._dtype)
        self._tracks = np.concatenate([self._tracks, tracks[woken], started])
        self._dormant = np.delete(self._dormant, visible[woken - active_count]) if len(woken) else self._dormant
        owners[owners >= active_count] = active_count + np.arange(len(woken))
        owners[owners < 0] = active_count + len(woken) + np.arange(len(started))
        return owners

    def _find_visible_dormant(self) -> np.ndarray:
        positions = transform_points(np.linalg.inv(self._view.pose), self._dormant["xy"])
        return np.flatnonzero((np.abs(positions / self._view.size - 0.5) < 0.55).all(1))

    def _update_tracks(self, owners: np.ndarray, boxes: np.ndarray, detections: Objects, frame_number: int) -> None:
        tracks, low, high = self._tracks[owners], boxes[:, :2], boxes[:, 2:]
        # Where the border cuts a box, its other side and the size that the track knows give its centre.
        is_low_cut, is_high_cut = low < _BORDER_MARGIN, high > self._view.size - _BORDER_MARGIN
        size = np.where(is_low_cut | is_high_cut, np.maximum(high - low, tracks["size"]), high - low)
        xy = np.where(is_low_cut, high - size / 2, low + size / 2)
        is_cut = (is_low_cut | is_high_cut).any(1)
        is_measured = (tracks["hit_count"] > 0) & ~is_cut & (tracks["unseen_frames"] <= _MAX_MISSED_FRAMES)
        errors, frames = (xy - tracks["xy"]) * is_measured[:, None], np.maximum(tracks["unseen_frames"], 1)[:, None]
        growth = np.abs(size - tracks["size"]) / 2  # it moves a box's centre, but not the object
        errors = np.sign(errors) * np.maximum(np.abs(errors) - growth, 0)
        tracks["travel"] += (errors + tracks["velocity"] * frames) * is_measured[:, None]
        tracks["velocity"] += errors / frames * np.maximum(1 / np.maximum(tracks["hit_count"], 1), 0.2)[:, None]
        tracks["xy"], tracks["size"], tracks["score"] = xy, size, detections.scores
        tracks["outline"] = detections.corners - xy[:, None]
        weights = np.where(is_cut, _CUT_WEIGHT, 1)
        tracks["weight"] += weights
        tracks["score_sum"] += weights * detections.scores
        tracks["votes"][np.arange(len(tracks)), detections.classes] += weights * detections.scores
        tracks["hit_count"] += 1
        tracks["unseen_frames"] = tracks["missed_count"] = 0
        evidence = tracks["score_sum"] - self._threshold * tracks["weight"]
        is_proven = (tracks["hit_count"] >= _MIN_HIT_COUNT) & (
            evidence >= _MIN_EVIDENCE * min(self._threshold, 1 - self._threshold)
        )
        confirmed = np.flatnonzero(is_proven & (tracks["identity"] == 0))
        tracks["identity"][confirmed] = len(self.summaries) + 1 + np.arange(len(confirmed))
        tracks["first_frame"][confirmed] = frame_number
        self._tracks[owners] = tracks

    def _retire_tracks(self) -> None:
        tracks = self._tracks
        is_still = _is_still(tracks)
        tracks["velocity"][is_still & (tracks["missed_count"] > 2) & (tracks["hit_count"] > 5)] = 0  # it was jitter
        is_outside = (np.abs(tracks["xy"] - self._view.size / 2) > (self._view.size + tracks["size"]) / 2).any(1)
        is_brief = tracks["hit_count"] < _MIN_HIT_COUNT
        is_lost = (tracks["unseen_frames"] > _MAX_MISSED_FRAMES) | (
            is_brief & (tracks["missed_count"] > _MAX_TENTATIVE_MISSED_COUNT)
        )
        is_ended = (tracks["missed_count"] > 0) & (is_lost | (is_outside & is_still))
        if len(parked := tracks[is_ended & is_still & ~is_brief]):
            parked["velocity"], parked["unseen_frames"] = 0, _MAX_MISSED_FRAMES + 1
            _move_tracks(parked, self._view.pose)
            self._dormant = np.concatenate([self._dormant, parked])[-_MAX_DORMANT_COUNT:]
        self._tracks = tracks[~is_ended]


def _is_still(tracks: np.ndarray) -> np.ndarray:
    return np.linalg.norm(tracks["travel"], axis=1) < np.sqrt(tracks["size"].prod(1))


def _move_tracks(tracks: np.ndarray, matrix: np.ndarray) -> None:
    """Apply a 3x3 map, in place. A quarter turn swaps a box's sides."""
    linear = matrix[:2, :2]
    tracks["xy"] = transform_points(matrix, tracks["xy"])
    tracks["velocity"], tracks["travel"] = tracks["velocity"] @ linear.T, tracks["travel"] @ linear.T
    tracks["outline"] = tracks["outline"] @ linear.T
    tracks["size"] = np.sqrt(np.square(tracks["size"]) @ np.square(linear).T)

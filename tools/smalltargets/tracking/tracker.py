"""Linking detections into tracks, confirming them, and dropping defects of the sensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import cv2
import numpy as np
from scipy.spatial import cKDTree

from smalltargets.errors import OptionError
from smalltargets.tracking.assignment import match_points
from smalltargets.tracking.camera_motion import CameraMotion

_GATE = 5.0  # pixels from the predicted position, for a point that was seen in the previous frame
_GATE_PER_SIZE, _GATE_PER_FRAME, _MAX_GATE_GROWTH = 0.6, 1.0, 30.0
_MAX_MISSED_FRAMES = 60  # that a reported track may go undetected
_MAX_TENTATIVE_MISSED_FRAMES = 12
_MAX_OUTAGE_FRAMES = 300  # without any frame, as while a stream reconnects
_MAX_WEAK_COUNT = 12
_PART_RADIUS, _MOVER_MARGIN = 0.7, 8.0  # in a track's sizes, and in pixels
_MAX_STILL_STD = 0.35  # pixels
_MAX_STILL_STD_AT_BORDER = 2.0  # the border cuts a blob, so its centre flickers
_MAX_DEFECT_SIDE, _MAX_DEFECT_SPILL = 5, 0.2
_MAX_REPEATS, _MAX_REPEAT_SHIFT, _MAX_REPEAT_DIFFERENCE = 7, 0.1, 0.002  # frames, pixels and spreads
_MIN_TRAVEL, _MIN_SPEED = 4.0, 0.25  # pixels, and pixels a frame, against the scene: more than a cloud's edge creeps


class Detection(Protocol):
    """`contrast` is in standard deviations of the background around it."""

    @property
    def x(self) -> float: ...
    @property
    def y(self) -> float: ...
    @property
    def box_xyxy(self) -> tuple[int, int, int, int]: ...
    @property
    def contrast(self) -> float: ...


class FrameResult[Target: Detection](Protocol):
    """`stretched` is the grey frame, with a median of 0 and a spread of about 1."""

    @property
    def stretched(self) -> np.ndarray: ...
    @property
    def targets(self) -> Sequence[Target]: ...
    @property
    def weak_targets(self) -> Sequence[Target]:
        """Candidates below the threshold, which can continue a track but not start one."""

    def is_certain(self, target: Target) -> bool:
        """Whether the detector's score shows by itself that a target is no clutter."""


@dataclass(eq=False)
class _Track:
    target: Any  # the caller's own type of Detection
    xy: np.ndarray
    velocity_xy: np.ndarray = field(default_factory=lambda: np.zeros(2))  # against the scene
    drift_xy: np.ndarray = field(default_factory=lambda: np.zeros(2))  # of the scene, since it was last seen
    moments: np.ndarray = field(default_factory=lambda: np.zeros((2, 2)))  # sums of positions and their squares
    travel_xy: np.ndarray = field(default_factory=lambda: np.zeros(2))  # against the scene, since it appeared
    size: float = 0.0
    is_mover: bool = False  # confirmed by the evidence of several frames
    is_proven: bool = False  # to be no clutter, by its motion or by a certain detection
    contrast_sum: float = 0.0
    position_std: float = 0.0
    age: float = 0.0
    hit_count: int = 0
    missed_count: int = 0  # frames that were processed
    unseen_frames: float = 0.0  # the same in time, with the frames that were dropped
    weak_count: int = 0  # consecutive detections below the threshold
    identity: int | None = None

    def update_state(self, target: Detection) -> None:
        previous_xy, self.xy, self.target = self.xy + self.drift_xy, np.array((target.x, target.y)), target
        left, top, right, bottom = target.box_xyxy
        self.size = max(right - left, bottom - top, 0.95 * self.size)
        if self.hit_count:  # the centre of a large target jitters with its outline
            gain = 1 if self.hit_count == 1 else min(max(2 * self.unseen_frames / self.size, 0.15), 0.5)
            self.velocity_xy += gain * ((self.xy - previous_xy) / self.unseen_frames - self.velocity_xy)
        if self.hit_count > 1:  # the first link is a guess, and may join two spots that never moved
            self.travel_xy += self.xy - previous_xy
            self.age += self.unseen_frames
            self.is_proven |= math.hypot(*self.travel_xy) > max(_MIN_TRAVEL, _MIN_SPEED * self.age)
        self.contrast_sum += target.contrast
        self.moments += (self.xy, self.xy**2)
        self.hit_count += 1
        self.missed_count, self.unseen_frames, self.drift_xy = 0, 0.0, np.zeros(2)
        mean, mean_square = self.moments / self.hit_count
        self.position_std = math.sqrt(max((mean_square - mean**2).sum(), 0))

    def predict_position(self) -> np.ndarray:
        return self.xy + self.drift_xy + self.velocity_xy * self.unseen_frames

    def get_gate(self) -> float:
        return _GATE + _GATE_PER_SIZE * self.size + min(_GATE_PER_FRAME * (self.unseen_frames - 1), _MAX_GATE_GROWTH)


class Tracker:
    """Call it with each frame's `Result`, in order. It returns that frame's confirmed targets by track number.

    Args:
        confirm: Frames in a row that a target must be seen in before it is reported.
        max_speed: The fastest target to follow, in pixels a frame against the scene.
        still_contrast: The mean contrast that a target needs until it has moved or been detected with certainty.

    Raises:
        OptionError: `confirm` is below 1, or `max_speed` is not above 0.
    """

    def __init__(self, confirm: int = 3, max_speed: float = 20, still_contrast: float = 4) -> None:
        if confirm < 1 or max_speed <= 0:
            raise OptionError("confirm must be at least 1, and max_speed above 0")
        self.confirm, self.max_speed, self.still_contrast = confirm, max_speed, still_contrast
        self.camera = CameraMotion()
        self._tracks: list[_Track] = []
        self._identity_count = self._repeat_count = 0
        self._has_changed = False
        self._previous: tuple[np.ndarray, np.ndarray] | None = (
            None  # a sample of the pixels, and the targets' positions
        )
        self._shape: tuple[int, ...] = ()

    @property
    def active_identities(self) -> set[int]:
        """The numbers of the tracks that have been reported, and may be again."""
        return {track.identity for track in self._tracks if track.identity}

    def __call__[Target: Detection](
        self,
        result: FrameResult[Target],
        elapsed_frames: float = 1,
        find_movers: Callable[[float], Sequence[Target]] | None = None,
    ) -> dict[int, Target]:
        """Update the tracks with a frame.

        Args:
            result: The frame's detections.
            elapsed_frames: The time since the previous call, in frames: above 1 after dropped ones.
            find_movers: Called with that time for each frame that is no repeat, once `camera` is up to date. Its
                targets are confirmed already.

        Returns:
            The confirmed targets of this frame, by track number.
        """
        if result.stretched.shape != self._shape or elapsed_frames > _MAX_OUTAGE_FRAMES:  # positions do not carry over
            self._shape, self._tracks, self._previous = result.stretched.shape, [], None
        sample = result.stretched[::4, ::4], _get_positions(result.targets)
        self._repeat_count = self._repeat_count + 1 if self._is_repeat(*sample) else 0
        self._has_changed |= self._previous is not None and not self._repeat_count
        if not self._repeat_count or self._repeat_count > _MAX_REPEATS:
            self._previous, shift_xy = sample, self.camera.update(result.stretched)
            for track in self._tracks:
                track.missed_count += 1
                track.unseen_frames += elapsed_frames
                track.drift_xy += shift_xy
            self._update_tracks(result, find_movers(elapsed_frames) if find_movers else ())
        confirmed = {}
        for track in self._tracks:
            if self._is_confirmed(track) and not self._is_on_sensor(track, result.stretched):
                if track.identity is None:
                    track.identity = self._identity_count = self._identity_count + 1
                confirmed[track.identity] = track.target
        return confirmed

    def _is_repeat(self, pixels: np.ndarray, positions_xy: np.ndarray) -> bool:
        """A recorder that is faster than its sensor repeats frames, which are no evidence of anything."""
        if self._previous is None or self._previous[1].shape != positions_xy.shape:
            return False
        is_still = np.abs(self._previous[1] - positions_xy).max(initial=0) < _MAX_REPEAT_SHIFT
        return bool(is_still and np.abs(self._previous[0] - pixels).mean() < _MAX_REPEAT_DIFFERENCE)

    def _update_tracks[Target: Detection](self, result: FrameResult[Target], movers: Sequence[Target]) -> None:
        self._start_tracks(self._assign_targets(result.targets, self._tracks))
        for track in self._tracks:
            if not track.missed_count:
                track.weak_count = 0
                track.is_proven |= result.is_certain(track.target)
        if unseen := [track for track in self._tracks if track.missed_count and track.weak_count < _MAX_WEAK_COUNT]:
            self._assign_targets(self._filter_separate(result.weak_targets), unseen, is_weak=True)
            for track in unseen:
                track.weak_count += not track.missed_count
        if movers := self._filter_separate(movers, _MOVER_MARGIN):
            unseen = [track for track in self._tracks if track.missed_count]
            for track in (*self._start_tracks(self._assign_targets(movers, unseen)), *unseen):
                track.is_mover |= not track.missed_count
        self._tracks = [track for track in self._tracks if self._is_alive(track)]

    def _start_tracks(self, targets: Sequence[Detection]) -> list[_Track]:
        started = [_Track(target, np.array((target.x, target.y))) for target in self._filter_separate(targets)]
        for track in started:
            track.update_state(track.target)
        self._tracks += started
        return started

    def _filter_separate[Target: Detection](self, targets: Sequence[Target], margin: float = 0) -> list[Target]:
        """The targets that are no part of a reported track's object in this frame."""
        seen = [track for track in self._tracks if track.identity and not track.missed_count]
        if not (seen and targets):
            return list(targets)
        radii = np.array([_PART_RADIUS * track.size + margin for track in seen])
        nearby = cKDTree(_get_positions(targets)).query_ball_point([track.xy for track in seen], radii)
        parts = {index for indices in nearby for index in indices}
        return [target for index, target in enumerate(targets) if index not in parts]

    def _assign_targets(
        self, targets: Sequence[Detection], tracks: Sequence[_Track], is_weak: bool = False
    ) -> Sequence[Detection]:
        """Give targets to tracks, the surest pairings first, and return those left over."""

        def get_speed_gate(track: _Track) -> float:
            is_agile = track.missed_count == 1 and (track.hit_count == 1 or track.position_std > _GATE)
            return self.max_speed * min(track.unseen_frames, _MAX_TENTATIVE_MISSED_FRAMES) * is_agile

        # Each round: whether a track is looked for where the scene and its velocity carry it, and how far from there.
        rounds: list[tuple[bool, Callable[[_Track], float]]] = [
            (
                True,
                lambda track: (
                    _GATE * (track.hit_count > 1 and track.position_std >= _MAX_STILL_STD and bool(track.identity))
                ),
            ),
            (False, lambda track: 1.0),
            (True, lambda track: _GATE),
            (False, lambda track: _GATE),
        ]
        if not is_weak:
            rounds += [(True, _Track.get_gate), (False, _Track.get_gate), (True, get_speed_gate)]
        for is_predicted, get_gate in rounds:
            if not targets or not (tracks := [track for track in tracks if track.missed_count]):
                break
            expected_xy = np.array([track.predict_position() if is_predicted else track.xy for track in tracks])
            owners, matched = match_points(expected_xy, _get_positions(targets), np.array(list(map(get_gate, tracks))))
            for owner, index in zip(owners, matched, strict=True):
                tracks[owner].update_state(targets[index])
            taken = set(matched.tolist())
            targets = [target for index, target in enumerate(targets) if index not in taken]
        return targets

    def _is_alive(self, track: _Track) -> bool:
        if track.identity:
            return track.unseen_frames <= _MAX_MISSED_FRAMES
        return not track.missed_count or (
            track.hit_count >= self.confirm and track.missed_count <= _MAX_TENTATIVE_MISSED_FRAMES
        )

    def _is_confirmed(self, track: _Track) -> bool:
        """Persistence is no evidence for a faint spot that stands still in the scene, since clutter persists too."""
        if track.missed_count or track.identity or track.is_mover:
            return not track.missed_count
        hit_count = track.hit_count + (0 if self._has_changed else self._repeat_count)  # a video may be one still image
        stands_out = track.contrast_sum >= self.still_contrast * track.hit_count
        return hit_count >= self.confirm and (track.is_proven or stands_out)

    def _is_on_sensor(self, track: _Track, stretched: np.ndarray) -> bool:
        """Standing still is not enough, since a target that hovers or that a gimbal holds does too."""
        left, top, right, bottom = track.target.box_xyxy
        if min(left, top, stretched.shape[1] - right, stretched.shape[0] - bottom) <= 1:
            return track.position_std < _MAX_STILL_STD_AT_BORDER
        if track.position_std >= _MAX_STILL_STD or track.is_mover or track.size > _MAX_DEFECT_SIDE:
            return False
        return _has_sharp_edges(stretched[top - 2 : bottom + 2, left - 2 : right + 2])


def _get_positions(targets: Sequence[Detection]) -> np.ndarray:
    return np.array([(target.x, target.y) for target in targets]).reshape(-1, 2)


def _has_sharp_edges(window: np.ndarray) -> bool:
    """Optics spread a real point over its neighbours. A hot pixel, or a cluster of up to four, stands alone."""
    excess = window - np.median(window)
    core = (excess > excess.max() / 2).view(np.uint8)
    ring = cv2.dilate(core, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) > core
    return bool(0 < core.sum() <= 4 and excess[ring].mean() < _MAX_DEFECT_SPILL * excess.max())

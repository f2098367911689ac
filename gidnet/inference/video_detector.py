"""Detection over time: the network's targets and faint movers, as tracks."""

import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gidnet.inference.detector import Detector
from gidnet.inference.result import Result, Target
from gidnet.inference.source_polarity import StreamPolarity
from smalltargets.errors import OptionError
from smalltargets.io.frames import FrameClock
from smalltargets.tracking.residual import ResidualFilter
from smalltargets.tracking.track_before_detect import MIN_SCORE, PathScorer
from smalltargets.tracking.tracker import Tracker

_MOVER_SEPARATION = 12  # pixels; nearer movers are parts of one object


class TrackEvent(NamedTuple):
    """For an end, `target` is the track's last."""

    kind: Literal["start", "update", "end"]
    track: int
    target: Target


class VideoTracker:
    """The sequential half of `VideoDetector`, whose other half can run on several frames at once."""

    def __init__(
        self, confirm: int = 3, max_speed: float = 20, still_contrast: float = 4, temporal: bool = True
    ) -> None:
        self._tracker, self._finds_movers = Tracker(confirm, max_speed, still_contrast), temporal
        self._filter, self._scorer = ResidualFilter(), PathScorer()
        self._latest_targets: dict[int, Target] = {}
        self.events: list[TrackEvent] = []

    def __call__(self, result: Result, elapsed_frames: float = 1) -> dict[int, Target]:
        tracks = self._tracker(
            result, elapsed_frames, partial(self._find_movers, result) if self._finds_movers else None
        )
        self.events = self.end_tracks(self._tracker.active_identities)
        for track, target in tracks.items():
            self.events.append(TrackEvent("update" if track in self._latest_targets else "start", track, target))
        self._latest_targets |= tracks
        return tracks

    def end_tracks(self, kept: Collection[int] = ()) -> list[TrackEvent]:
        ended = [track for track in self._latest_targets if track not in kept]
        return [TrackEvent("end", track, self._latest_targets.pop(track)) for track in ended]

    def _find_movers(self, result: Result, elapsed_frames: float) -> list[Target]:
        camera = self._tracker.camera
        expected_xy = self._scorer.predict_positions(camera.offset_xy, elapsed_frames)
        peaks = self._filter.find_peaks(result.stretched, camera.shift_xy, expected_xy)
        scores = self._scorer.score_peaks(peaks, camera.offset_xy, elapsed_frames)
        movers: list[Target] = []
        for index in np.argsort(-scores)[: np.count_nonzero(scores > MIN_SCORE)]:
            x, y = peaks.xy[index].tolist()
            if all(math.hypot(x - other.x, y - other.y) > _MOVER_SEPARATION for other in movers):
                movers.append(result.measure_spot(x, y, confidence=1 - MIN_SCORE / (2 * float(scores[index]))))
        return movers


class VideoDetector:
    """Call it with each frame of one camera, in order. It detects over time and tracks, as `gidnet predict` does.

    Args:
        weights: A `Detector`, or what `Detector` takes. Made from weights, it follows the footage's polarity.
        threshold: As for `Detector`.
        polarity: As for `Detector`; `auto` is judged over several frames.
        temporal: Whether to find movers that are too faint for one frame.
        confirm: As for `Tracker`.
        max_speed: As for `Tracker`.
        still_contrast: As for `Tracker`.

    Attributes:
        events: The tracks that started, were updated or ended in the latest call.

    Raises:
        InputError: An option is invalid, or the weights are missing or damaged.
    """

    def __init__(
        self,
        weights: Detector | str | Path | None = None,
        *,
        threshold: float | None = None,
        polarity: str | None = None,
        temporal: bool = True,
        confirm: int = 3,
        max_speed: float = 20,
        still_contrast: float = 4,
    ) -> None:
        if not isinstance(weights, Detector):
            weights = Detector(weights, threshold=threshold, polarity=polarity)
            if polarity is None and weights.header.architecture.confidence:
                weights.polarity = "auto"
        elif threshold or polarity:
            raise OptionError("threshold and polarity belong to the Detector that was given: set them there")
        self.detector = weights
        self._follow_polarity = StreamPolarity(self.detector, "video")
        self._tracker = VideoTracker(confirm, max_speed, still_contrast, temporal)
        self._clock, self._frame_count = FrameClock(), 0

    def __call__(self, frame: np.ndarray, time: float | None = None) -> dict[int, Target]:
        """Process the next frame.

        Args:
            frame: As for `Detector`.
            time: In seconds, on any clock. With it, tracks survive frames that were dropped.

        Returns:
            The confirmed targets of this frame, by track number.

        Raises:
            InputError: `frame` is no image.
        """
        self._frame_count += 1
        elapsed_frames = 1 if time is None else self._clock.count_elapsed_frames(time, self._frame_count)
        return self._tracker(self.detector(frame, self._follow_polarity(frame)), elapsed_frames)

    @property
    def events(self) -> list[TrackEvent]:
        return self._tracker.events

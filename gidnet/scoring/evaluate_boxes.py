"""Scoring a method on clips with boxes or without targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from gidnet.data.clips import Boxes, Clip, LabelledFrame
from gidnet.inference.result import Result
from gidnet.inference.video_detector import VideoTracker
from gidnet.scoring.box_metrics import BoxCounts
from gidnet.scoring.track_metrics import TrackCounts, TrackScorer
from smalltargets.concurrency import get_worker_count, map_concurrently

ClipMethod = Callable[[Clip, np.ndarray], Result]


@dataclass
class BoxEvaluation:
    """`tracks` covers the videos and MOT sequences, and `counts` every frame by itself."""

    counts: BoxCounts = field(default_factory=BoxCounts)
    tracks: TrackCounts = field(default_factory=TrackCounts)

    def compute_metrics(self, threshold: float) -> dict[str, float | None]:
        return self.counts.compute_metrics(threshold) | (
            self.tracks.compute_metrics() if self.tracks.frame_count else {}
        )


def evaluate_boxes(clips: Sequence[Clip], method: ClipMethod, margin: float, temporal: bool = True) -> BoxEvaluation:
    """`method` is called from several threads. `temporal` adds the faint movers to its tracks."""

    def detect(item: tuple[Clip, LabelledFrame]) -> tuple[Clip, Result, Boxes]:
        clip, frame = item
        assert isinstance(frame.truth, Boxes)
        return clip, method(clip, frame.image), frame.truth

    evaluation, scorers, tracked_clip = BoxEvaluation(), [], None
    frames = ((clip, frame) for clip in clips for frame in clip.read_frames())
    results = map_concurrently(detect, frames, get_worker_count())
    for clip, result, boxes in tqdm(results, "scoring", unit=" frames", leave=False, delay=2):
        evaluation.counts.add_frame(result.candidates, boxes, margin)
        if not clip.is_temporal:
            continue
        if clip is not tracked_clip:
            tracked_clip, tracker = clip, VideoTracker(temporal=temporal)
            scorers.append(TrackScorer(margin))
        scorers[-1].add_frame(tracker(result), boxes)
    evaluation.tracks = sum((scorer.count_tracks() for scorer in scorers), TrackCounts())
    return evaluation

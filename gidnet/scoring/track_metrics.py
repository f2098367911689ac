"""False tracks and tracks per object, against boxes."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from gidnet.data.clips import Boxes
from gidnet.inference.result import Target
from gidnet.scoring.box_metrics import Outcome, match_to_boxes
from smalltargets.tracking.assignment import match_points

_LINK_DISTANCE = 40.0  # pixels between an unnumbered box and the last box of its object
_MAX_LINK_GAP = 30  # frames


class _ObjectLinker:
    """Object identities for one clip: the labels' track ids, or else the nearest recent box's identity."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[int, np.ndarray]] = {}  # by identity: the frame index and the centre
        self._frame_index = self._identity_count = 0

    def assign_identities(self, boxes: Boxes) -> np.ndarray:
        self._frame_index += 1
        self._recent = {key: seen for key, seen in self._recent.items() if self._frame_index - seen[0] <= _MAX_LINK_GAP}
        identities, unnumbered = boxes.track_ids.copy(), np.flatnonzero(boxes.track_ids < 0)
        centres = (boxes.xyxy[unnumbered, :2] + boxes.xyxy[unnumbered, 2:]) / 2
        known = list(self._recent)
        links = dict(
            zip(*match_points(centres, np.array([xy for _, xy in self._recent.values()]), _LINK_DISTANCE), strict=True)
        )
        for index, centre in enumerate(centres):
            self._identity_count += index not in links
            identities[unnumbered[index]] = identity = known[links[index]] if index in links else -self._identity_count
            self._recent[identity] = self._frame_index, centre
        return identities


@dataclass(frozen=True)
class TrackCounts:
    """Counts of several clips are joined with `+`."""

    frame_count: int = 0
    box_count: int = 0
    hit_count: int = 0
    false_alarm_count: int = 0
    true_track_count: int = 0
    false_track_count: int = 0
    tracked_object_count: int = 0

    def __add__(self, other: TrackCounts) -> TrackCounts:
        return TrackCounts(*(value + vars(other)[name] for name, value in vars(self).items()))

    def compute_metrics(self) -> dict[str, float | None]:
        return {
            "false_tracks": self.false_track_count,
            "tracks_per_object": self.true_track_count / self.tracked_object_count
            if self.tracked_object_count
            else None,
            "tracked_hit_rate": 100 * self.hit_count / self.box_count if self.box_count else None,
            "tracked_false_alarms_per_frame": self.false_alarm_count / self.frame_count,
        }


class TrackScorer:
    """Scores one clip. A track is false if most of its detections are in no box, and else is its commonest object's."""

    def __init__(self, margin: float) -> None:
        self._margin, self._linker = margin, _ObjectLinker()
        self._objects_by_track: dict[int, Counter[int | None]] = defaultdict(Counter)
        self._counts = TrackCounts()

    def add_frame(self, tracks: dict[int, Target], boxes: Boxes) -> None:
        identities = self._linker.assign_identities(boxes)
        track_ids = sorted(tracks, key=lambda track_id: -tracks[track_id].confidence)
        centres_xy = np.array([(tracks[track_id].x, tracks[track_id].y) for track_id in track_ids])
        outcomes, box_indices = match_to_boxes(centres_xy, boxes, self._margin)
        for track_id, outcome, box_index in zip(track_ids, outcomes, box_indices, strict=True):
            if box_index >= 0 or outcome == Outcome.FALSE_ALARM:
                self._objects_by_track[track_id][int(identities[box_index]) if box_index >= 0 else None] += 1
        hit_count, false_alarm_count = (int((outcomes == kind).sum()) for kind in (Outcome.HIT, Outcome.FALSE_ALARM))
        self._counts += TrackCounts(1, len(boxes.xyxy), hit_count, false_alarm_count)

    def count_tracks(self) -> TrackCounts:
        owners = [
            max((identity for identity in counts if identity is not None), key=counts.__getitem__)
            for counts in self._objects_by_track.values()
            if counts[None] <= counts.total() / 2
        ]
        return self._counts + TrackCounts(
            true_track_count=len(owners),
            false_track_count=len(self._objects_by_track) - len(owners),
            tracked_object_count=len(set(owners)),
        )

"""MOTChallenge ground truth: a row per box, with frames and pixels numbered from 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from smalltargets.formats.rows import Rows, split_fields
from smalltargets.objects import Objects, to_xyxy

_HEADER = r"frame|x\w*\W+y|left\W+top"
_SINGLE_OBJECT_FIELD_COUNT = 4


@dataclass(frozen=True)
class TrackedObjects:
    """One entry per box. `frame_indices` count from 0, and a negative `track_ids` entry means unknown."""

    objects: Objects
    frame_indices: np.ndarray
    track_ids: np.ndarray


def read_tracks(path: Path) -> TrackedObjects:
    """Read `frame, id, left, top, width, height[, consider, ...]` rows; `consider=0` marks an ignored box.

    Anti-UAV's `left, top, width, height` for every frame, with zeros where the object is absent, is accepted too.
    """
    rows = Rows(path, _HEADER)
    fields = [split_fields(line) for line in rows.lines]
    if fields and all(len(cells) == _SINGLE_OBJECT_FIELD_COUNT for cells in fields):
        boxes = rows.parse_numbers(fields, _SINGLE_OBJECT_FIELD_COUNT)
        rows.require((boxes[:, 2:] >= 0).all(1), "the width or height is negative")
        present = np.flatnonzero(boxes[:, 2:].all(1))
        return TrackedObjects(Objects(to_xyxy(boxes[present]), np.zeros(len(present))), present, np.ones_like(present))
    rows.require([len(cells) >= 6 for cells in fields], "expected frame, id, left, top, width, height")
    values = rows.parse_numbers([[*cells, "1"][:7] for cells in fields], 7)
    rows.require((values[:, :2] % 1 == 0).all(1), "the frame and the id must be integers")
    rows.require(values[:, 0] >= 1, "MOT numbers frames from 1")
    rows.require((values[:, 4:6] >= 0).all(1), "the width or height is negative")
    objects = Objects(to_xyxy(values[:, 2:6]) - 1, np.zeros(len(values)), ignored=values[:, 6] == 0)
    return TrackedObjects(objects, values[:, 0].astype(int) - 1, values[:, 1].astype(int))


def format_row(frame_number: int, track_id: int, box_xyxy: Sequence[float], score: float) -> str:
    """A line of a tracker's results."""
    left, top, right, bottom = box_xyxy
    return (
        f"{frame_number},{track_id},{left + 1:g},{top + 1:g},{right - left:g},{bottom - top:g},{score:.4f},-1,-1,-1\n"
    )

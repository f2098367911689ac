"""The unit of labelled data, which a split never divides: one image, one image sequence or one video."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from gidnet.frames import as_grey
from smalltargets.errors import LabelError
from smalltargets.formats.mot import TrackedObjects
from smalltargets.io.sources import Source
from smalltargets.objects import Objects
from smalltargets.sirst import Sample, read_sample

_DIGEST_BYTES = 1 << 14

BoxReader = Callable[[tuple[int, int]], TrackedObjects]  # from the frames' width and height


@dataclass(frozen=True)
class Boxes:
    """One frame's boxes, in coordinates where the top left pixel spans 0 to 1. A negative track id is unknown."""

    xyxy: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    track_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    ignored_xyxy: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))

    def scale(self, factors_xy: np.ndarray) -> Self:
        factors = np.tile(factors_xy, 2)
        return type(self)(self.xyxy * factors, self.track_ids, self.ignored_xyxy * factors)

    def ignore_all(self) -> Self:
        return type(self)(ignored_xyxy=np.vstack((self.xyxy, self.ignored_xyxy)))


@dataclass(frozen=True)
class LabelledFrame:
    """A grey image at its own bit depth, with a boolean mask or with boxes."""

    image: np.ndarray
    truth: np.ndarray | Boxes


@dataclass(frozen=True)
class Clip:
    """Has a `mask`, or `read_boxes`, or neither if it holds no target."""

    source: Source
    mask: Path | None = None
    read_boxes: BoxReader | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_temporal(self) -> bool:
        return self.source.kind != "image"

    def compute_digest(self) -> str:
        """Identifies the clip wherever it is copied, by the size and the middle of its first file."""
        with self.source.files[0].open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _DIGEST_BYTES, 0) // 2)
            return hashlib.blake2s(b"%d " % size + file.read(_DIGEST_BYTES), digest_size=6).hexdigest()

    def to_sample(self) -> Sample:
        assert self.mask
        return Sample(self.name, self.source.files[0], self.mask)

    def read_frames(self, video_stride: int = 1) -> Iterator[LabelledFrame]:
        """Every frame in order; of a video file, every `video_stride`-th."""
        if self.mask:
            yield LabelledFrame(*read_sample(self.to_sample()))
            return
        stride = video_stride if self.source.kind == "video" else 1
        boxes: dict[int, Boxes] = {}
        frame_count = 0
        for pixels, index, *_ in self.source.read_frames(stride):
            image, frame_count = as_grey(pixels), index + 1
            if not index and self.read_boxes:
                boxes = self._group_by_frame(self.read_boxes(image.shape[::-1]), image.shape[::-1])
            if index % stride == 0:
                yield LabelledFrame(image, boxes.get(index) or Boxes())
        if (last_frame := max(boxes, default=-1) + 1) > frame_count:
            raise LabelError(f"{self.source.label} has {frame_count} frames, but its labels reach frame {last_frame}")

    def _group_by_frame(self, tracks: TrackedObjects, size_wh: tuple[int, int]) -> dict[int, Boxes]:
        xyxy, ignored = tracks.objects.xyxy, tracks.objects.ignored
        visible = (xyxy[:, :2] < size_wh).all(1) & (xyxy[:, 2:] > 0).all(1)
        if (~visible).sum() > len(visible) / 2:  # a tracked object may leave the frame, but not most of the time
            raise LabelError(
                f"{(~visible).sum()} of the {len(visible)} boxes of {self.source.label} lie outside its "
                f"{size_wh[0]}x{size_wh[1]} frames: the labels are for another frame size"
            )
        rows = np.flatnonzero(visible)
        rows = rows[np.argsort(tracks.frame_indices[rows], kind="stable")]
        frame_indices, starts = np.unique(tracks.frame_indices[rows], return_index=True)
        return {
            int(index): Boxes(
                xyxy[scored := group[~ignored[group]]], tracks.track_ids[scored], xyxy[group[ignored[group]]]
            )
            for index, group in zip(frame_indices, np.split(rows, starts[1:]), strict=False)
        }


def join_frame_objects(objects_by_frame: dict[int, Objects]) -> TrackedObjects:
    """Per-frame labels, which carry no track ids, as one table."""
    frame_indices = np.repeat(list(objects_by_frame), [len(objects) for objects in objects_by_frame.values()])
    objects = Objects.concatenate(list(objects_by_frame.values()))
    return TrackedObjects(objects, frame_indices.astype(int), np.full(len(objects), -1))

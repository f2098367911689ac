"""Stretched frames and their label maps, packed end to end: in memory up to a budget, in a mapped file past it."""

import os
import tempfile
from dataclasses import dataclass
from multiprocessing import reduction
from typing import IO, Any

import cv2
import numpy as np

from gidnet.blobs import find_blobs
from gidnet.training.label_maps import BACKGROUND, BODY, TARGET

_CLUTTER_POINT_COUNT = 16


@dataclass(frozen=True)
class Frame:
    """A stretched image, its label map, and the points that crops should cover."""

    image: np.ndarray
    labels: np.ndarray
    targets_xy: np.ndarray
    clutter_xy: np.ndarray


def create_frame(image: np.ndarray, labels: np.ndarray) -> Frame:
    objects = find_blobs((labels == TARGET) | (labels == BODY))
    return Frame(image, labels, objects.compute_centres_xy(), _find_clutter_points(image, labels))


def _find_clutter_points(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The background's most target-like points, strongest first: the peaks of a white top-hat."""
    response = cv2.morphologyEx(cv2.blur(image, (2, 2)), cv2.MORPH_TOPHAT, np.ones((7, 7), np.uint8))
    neighbourhood = np.ones((15, 15), np.uint8)
    response[cv2.dilate(labels, neighbourhood) != BACKGROUND] = 0
    peaks = np.flatnonzero((response == cv2.dilate(response, neighbourhood)) & (response > 0))
    strongest = peaks[np.argsort(-response.ravel()[peaks], kind="stable")[:_CLUTTER_POINT_COUNT]]
    y, x = np.divmod(strongest, image.shape[1])
    return np.stack((x, y), axis=1)


class PackedArray:
    """An append-only 1-D array. Pickling one that is in a file sends the descriptor, so workers share its pages."""

    def __init__(self, dtype: type, memory_bytes: float) -> None:
        self.dtype, self._memory_bytes = dtype, memory_bytes
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, values: np.ndarray) -> None:
        self._buffer += values.astype(self.dtype).tobytes()
        if self._file or len(self._buffer) > self._memory_bytes:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (unnamed, so a kill leaves nothing)
            self._file.write(self._buffer)
            self._file.flush()
            self._buffer = bytearray()

    def get_view(self) -> np.ndarray:
        """Nothing may be appended while a view exists."""
        return np.memmap(self._file, self.dtype, "r+") if self._file else np.frombuffer(self._buffer, self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": self._file and reduction.DupFd(self._file.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _file=state["_file"] and os.fdopen(state["_file"].detach(), "r+b"))

    def __del__(self) -> None:
        if self._file:
            self._file.close()


@dataclass(frozen=True)
class FrameRecord:
    """Where a frame lies in the packed arrays. `source_index` is its data set's."""

    offset: int
    height: int
    width: int
    source_index: int
    targets_xy: np.ndarray
    clutter_xy: np.ndarray


class FrameStore:
    """Holds 3 bytes a pixel: a float16 image value and a label."""

    def __init__(self, memory_bytes: float) -> None:
        self.pixels = PackedArray(np.float16, memory_bytes * 2 / 3)
        self.labels = PackedArray(np.uint8, memory_bytes / 3)
        self.records: list[FrameRecord] = []
        self.pixel_count = 0

    def append(self, frame: Frame, source_index: int = 0) -> None:
        height, width = frame.image.shape
        self.records.append(
            FrameRecord(self.pixel_count, height, width, source_index, frame.targets_xy, frame.clutter_xy)
        )
        self.pixels.append(frame.image)
        self.labels.append(frame.labels)
        self.pixel_count += frame.image.size

    def __len__(self) -> int:
        return len(self.records)

    def read_frame(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the float32 image and the label map."""
        record = self.records[index]
        span, shape = slice(record.offset, record.offset + record.height * record.width), (record.height, record.width)
        image, labels = (np.asarray(array.get_view()[span]).reshape(shape) for array in (self.pixels, self.labels))
        return image.astype(np.float32), labels.copy()

"""Scenes as sources of 8-bit windows, with an overview of the whole."""

import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from smalltargets.io.contrast import DEFAULT_BANDS, BandChoice, EightBitReader
from smalltargets.io.images import open_image
from smalltargets.io.pixels import ArrayReader

OVERVIEW_PIXELS = 50_000_000

SceneInput = str | Path | np.ndarray | Image.Image


class Source:
    """A scene held in memory. `overview` is the whole of it, `reduction` times smaller."""

    reduction = 1

    def __init__(self, pixels: np.ndarray) -> None:
        self.overview = pixels
        self.size = pixels.shape[1], pixels.shape[0]

    def read(self, window: np.ndarray) -> np.ndarray | None:
        """HxWxC pixels of an xyxy window, or None if it holds no data."""
        return self.read_overview(window)

    def read_overview(self, window: np.ndarray) -> np.ndarray | None:
        left, top, right, bottom = -(-window // self.reduction)
        return self.overview[top:bottom, left:right]

    def close(self) -> None:
        pass


class WindowedSource(Source):
    """A scene in a file. Its overview fills in as windows are read, so the file is decoded once."""

    def __init__(self, reader: EightBitReader) -> None:
        self._reader, self.size = reader, reader.size
        self.reduction = math.ceil(math.sqrt(math.prod(self.size) / OVERVIEW_PIXELS))
        width, height = (math.ceil(side / self.reduction) for side in self.size)
        self.overview = np.zeros((height, width, len(reader.bands)), np.uint8)

    def read(self, window: np.ndarray) -> np.ndarray | None:
        pixels, target = self._reader.read_unless_empty(window), super().read_overview(window)
        if pixels is not None and target is not None and target.size:
            target[:] = np.atleast_3d(cv2.resize(pixels, target.shape[1::-1])) if self.reduction > 1 else pixels
        return pixels

    def read_overview(self, window: np.ndarray) -> np.ndarray | None:
        pixels = super().read_overview(window)
        return pixels if pixels is not None and pixels.any() else None

    def close(self) -> None:
        self._reader.reader.close()


def open_source(scene: SceneInput, choice: BandChoice = DEFAULT_BANDS) -> Source:
    """Open a file, a PIL image or an array (HxW, BGR, BGRA, or more bands in their own order)."""
    if isinstance(scene, Image.Image):
        upright = ImageOps.exif_transpose(scene)
        scene = np.asarray(upright) if upright.mode[0] in "IF" else np.asarray(upright.convert("RGB"))[..., ::-1]
    image = ArrayReader.from_array(scene) if isinstance(scene, np.ndarray) else open_image(Path(scene), choice.channels)
    reader = EightBitReader(image, choice)
    return Source(reader.read()) if isinstance(image, ArrayReader) else WindowedSource(reader)


def as_bgr(pixels: np.ndarray) -> np.ndarray:
    """Three channels for display, from any number."""
    if pixels.shape[2] == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    return np.ascontiguousarray(
        pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels[..., [2 % pixels.shape[2], 1, 0]]
    )

"""The interface through which every command reads an image's pixels, and its implementation for arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from smalltargets.errors import InputError

MAX_FRAME_PIXELS = 16384 * 16384
SAMPLE_PIXELS = 1 << 20
_MIN_BINARY_ALPHA_FRACTION = 0.9

Window = Sequence[int] | np.ndarray  # left, top, right, bottom


class Pixels(NamedTuple):
    values: np.ndarray  # HxWxC, at the file's depth
    valid: np.ndarray | None  # HxW, False for no-data and transparency; None if there is neither


class ImageReader(ABC):
    """An upright image. Bands are indexed from 0 in the file's order, in which red comes first."""

    size: tuple[int, int]  # width and height
    band_count: int
    dtype: np.dtype
    rgb_bands: Sequence[int] = (0, 1, 2)

    def get_default_bands(self, channels: int = 3) -> list[int]:
        """The bands for a model with `channels` inputs, in the order that OpenCV, and so training, reads them."""
        if channels > 3:
            return [2, 1, 0, 3] if channels == self.band_count == 4 else list(range(channels))
        if channels == 2:
            return [0, 1]
        return list(self.rgb_bands[::-1]) if self.band_count >= 3 else [0]

    @abstractmethod
    def read(self, bands: Sequence[int], window: Window | None = None) -> Pixels: ...

    @abstractmethod
    def sample_pixels(self, bands: Sequence[int]) -> np.ndarray:
        """About `SAMPLE_PIXELS` valid pixels from all over the image, as (N, C)."""

    def close(self) -> None:  # noqa: B027 (an array holds no resource)
        pass


class ArrayReader(ImageReader):
    """HxW or HxWxC pixels. Three or four channels are in OpenCV's order, BGR first."""

    def __init__(self, values: np.ndarray, valid: np.ndarray | None = None) -> None:
        if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "uif":
            raise InputError(f"an image must be an HxW or HxWxC array of numbers, not {values.dtype} {values.shape}")
        self._values, self._valid = np.atleast_3d(values), valid
        self.size, self.band_count, self.dtype = (values.shape[1], values.shape[0]), self._values.shape[2], values.dtype

    @classmethod
    def from_array(cls, values: np.ndarray) -> Self:
        """A masked array's mask marks no-data."""
        is_masked = np.ma.isMaskedArray(values) and values.ndim in (2, 3)
        return cls(np.asarray(values), ~np.atleast_3d(np.ma.getmaskarray(values)).all(2) if is_masked else None)

    def read(self, bands: Sequence[int], window: Window | None = None) -> Pixels:
        left, top, right, bottom = (0, 0, *self.size) if window is None else window
        return self._select_bands(np.s_[top:bottom, left:right], bands)

    def sample_pixels(self, bands: Sequence[int]) -> np.ndarray:
        step = int(math.sqrt(math.prod(self.size) / SAMPLE_PIXELS)) + 1
        values, valid = self._select_bands(np.s_[::step, ::step], bands)
        return values.reshape(-1, len(bands)) if valid is None else values[valid]

    def _select_bands(self, region: tuple[slice, slice], bands: Sequence[int]) -> Pixels:
        channels = [(2, 1, 0, 3)[band] for band in bands] if self.band_count in (3, 4) else list(bands)
        is_prefix = channels == list(range(len(channels)))  # a slice needs no copy
        values = self._values[region][..., slice(len(channels)) if is_prefix else channels]
        return Pixels(values, None if self._valid is None else self._valid[region])


def is_transparency(alpha_samples: np.ndarray) -> bool:
    """Whether a band tagged as alpha is one. Writers also give that tag to a fourth band of near infrared."""
    opaque = 255 if alpha_samples.max(initial=0) <= 255 else 65535
    return bool(((alpha_samples == 0) | (alpha_samples == opaque)).mean() >= _MIN_BINARY_ALPHA_FRACTION)


def apply_orientation(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels upright, by the EXIF or TIFF orientation tag."""
    upright = stored.swapaxes(0, 1) if orientation > 4 else stored
    row_step, column_step = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(upright[::row_step, ::column_step])


def to_stored_points(points_xy: np.ndarray, orientation: int, upright_size: tuple[int, int]) -> np.ndarray:
    """The inverse of `apply_orientation`, for (N, 2) positions."""
    flipped = np.where([orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)], upright_size - points_xy, points_xy)
    return flipped[:, ::-1] if orientation > 4 else flipped


def to_upright_points(points_xy: np.ndarray, orientation: int, upright_size: tuple[int, int]) -> np.ndarray:
    """`apply_orientation` for (N, 2) positions."""
    points = points_xy[:, ::-1] if orientation > 4 else points_xy
    return np.where([orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)], upright_size - points, points)


def require_frame_size(width: int, height: int, name: str = "a frame") -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(f"{name} is {width}x{height}, past the limit of {MAX_FRAME_PIXELS:,} pixels")


def to_grey(image: np.ndarray) -> np.ndarray:
    """Luma of a BGR or BGRA image; a grey image as it is. A masked array stays masked."""
    if image.ndim == 2 or image.shape[2] == 1:
        return image.reshape(image.shape[:2])
    values = np.asarray(image, image.dtype if image.dtype in (np.uint8, np.uint16) else np.float32)
    grey = cv2.cvtColor(values, cv2.COLOR_BGR2GRAY)
    return np.ma.array(grey, mask=np.ma.getmaskarray(image).any(2)) if np.ma.isMaskedArray(image) else grey

"""Undoing the rainbow palettes of thermal cameras, whose brightness does not rise with temperature."""

import logging
from functools import cache

import cv2
import numpy as np

from smalltargets.io.pixels import to_grey

log = logging.getLogger(__name__)

_SAMPLE_SIDE = 24
_MIN_CHROMA = 80  # levels between a typical pixel's highest and lowest channel
_MAX_PALETTE_DISTANCE = 20  # levels, which allows for chroma subsampling
_PALETTE_COUNT = 4
_MIN_BRIGHT_CHROMA = 200
_TABLE_BITS = 6


def convert_to_intensity(image: np.ndarray) -> np.ndarray:
    """The palette index of each pixel of a BGR image in a known rainbow palette, and otherwise the luma."""
    if image.ndim == 2 or image.shape[2] < 3 or image.dtype != np.uint8:
        return to_grey(image)
    row_step, column_step = (max(side // _SAMPLE_SIDE, 1) for side in image.shape[:2])
    colours = np.asarray(image)[::row_step, ::column_step, :3].reshape(-1, 3).astype(np.float32)
    if np.median(np.ptp(colours, axis=1)) < _MIN_CHROMA:
        return to_grey(image)
    distances = [np.quantile(_find_nearest(colours, index)[1], 0.8) for index in range(_PALETTE_COUNT)]
    if min(distances) > _MAX_PALETTE_DISTANCE:
        blue, green, red = colours.T
        if (green - np.maximum(blue, red)).max() > _MIN_BRIGHT_CHROMA / 2:  # no palette that brightens has pure green
            _warn_of_false_colour()
        return to_grey(image)
    blue, green, red = cv2.split(np.asarray(image)[..., :3] >> (8 - _TABLE_BITS))
    levels = _build_inverse_table(int(np.argmin(distances)))[blue, green, red]
    return np.ma.array(levels, mask=np.ma.getmaskarray(image).any(2)) if np.ma.isMaskedArray(image) else levels


@cache
def _get_palette(index: int) -> np.ndarray:
    """256 BGR colours from cold to hot."""
    palettes = (
        (cv2.COLORMAP_JET, 255),
        (cv2.COLORMAP_TURBO, 255),
        (cv2.COLORMAP_RAINBOW, -255),
        (cv2.COLORMAP_HSV, -170),
    )
    colormap, span = palettes[index]  # the last two start with red, and HSV goes on past blue
    ramp = np.linspace(0, abs(span), 256).round().astype(np.uint8)[:: np.sign(span)]
    return cv2.applyColorMap(ramp[:, None], colormap)[:, 0].astype(np.float32)


def _find_nearest(colours: np.ndarray, palette_index: int) -> tuple[np.ndarray, np.ndarray]:
    distances, indices = cv2.batchDistance(colours, _get_palette(palette_index), cv2.CV_32F, normType=cv2.NORM_L2, K=1)
    return indices[:, 0], distances[:, 0]


@cache
def _build_inverse_table(palette_index: int) -> np.ndarray:
    shape, step = (1 << _TABLE_BITS,) * 3, 1 << (8 - _TABLE_BITS)
    colours = np.ascontiguousarray(np.indices(shape, np.float32).reshape(3, -1).T) * step + (step - 1) / 2
    return _find_nearest(colours, palette_index)[0].astype(np.uint8).reshape(shape)


@cache
def _warn_of_false_colour() -> None:
    log.warning("frames are in an unknown false-colour palette, so brightness may not show heat: record in white-hot")

"""Target masks, however their pixels encode the targets."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from smalltargets.errors import LabelError
from smalltargets.io.images import read_image

_VOID, _VOID_BGR = 255, (192, 224, 224)  # PASCAL VOC's mark for unlabelled pixels, as an index and in its palette
_MAX_CLASS_INDEX = 32
_MAX_NOISE_COMPONENTS = 50


def read_mask(path: Path) -> np.ndarray:
    """A boolean mask from binary, anti-aliased, numbered, coloured, transparent or void-marked pixels.

    Raises:
        LabelError: The mask looks inverted or noisy, or it is unclear which of its values are targets.
    """
    levels = read_mask_levels(path)
    if levels.min() > 0 and np.median(levels) == levels.min() < levels.max():  # a background that is not black
        levels = levels - levels.min()
    if path.suffix.lower() in (".jpg", ".jpeg"):
        if 0 < levels.max() < 128 and np.count_nonzero(levels) < levels.size:
            raise LabelError(f"{path} peaks at {levels.max()}, so JPEG noise hides its targets: save masks as PNG")
        mask = levels > 127
    else:
        mask = _decode_levels(levels, path)
    if np.count_nonzero(mask) > mask.size / 2:
        raise LabelError(f"{path} marks {mask.mean():.0%} of its pixels: targets must be brighter than the background")
    return mask


def read_mask_levels(path: Path) -> np.ndarray:
    """One value for each pixel: its brightest channel, with transparent and void pixels at 0."""
    image = read_image(path)
    levels = np.nan_to_num(np.ma.filled(image, 0))
    if levels.ndim == 3:
        is_void = cv2.inRange(levels, np.array(_VOID_BGR), np.array(_VOID_BGR)) > 0
        levels = np.where(is_void, 0, np.maximum.reduce(levels.transpose(2, 0, 1)))
    if np.ma.isMaskedArray(image) and not levels.any():  # drawn in the alpha channel alone
        opaque = ~np.atleast_3d(np.ma.getmaskarray(image))[..., 0]
        return opaque.astype(np.uint8) * (opaque.mean() < 0.5)
    return levels


def resize_mask(mask: np.ndarray, shape_hw: tuple[int, ...]) -> np.ndarray:
    """Pillow's nearest neighbour, as the benchmarks use. OpenCV's would shift the mask by half a pixel."""
    return np.array(Image.fromarray(mask).resize((shape_hw[1], shape_hw[0]), Image.Resampling.NEAREST))


def _decode_levels(levels: np.ndarray, path: Path) -> np.ndarray:
    marked, peak = levels > 0, levels.max()
    values = levels[marked]
    if not len(values) or values.min() == peak:
        return marked
    count, components = cv2.connectedComponents(marked.view(np.uint8))
    owners = components[marked].astype(np.intp) - 1
    areas, highest, lowest = np.bincount(owners), np.zeros(count - 1), np.full(count - 1, np.inf)
    np.maximum.at(highest, owners, values)
    np.minimum.at(lowest, owners, values)
    if peak == _VOID and values[values < _VOID].max() <= _MAX_CLASS_INDEX:
        indexed = marked & (levels < _VOID)
        # Faint pixels around a white region are its edge; within one, or by themselves, they are class indices.
        exposed = cv2.dilate((~marked).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        if (indexed & ~exposed).any() or (areas[highest < _VOID] > 1).any():
            return indexed
        if (highest < _VOID).any():
            raise LabelError(
                f"{path} has 255 and lone pixels of {values.min()}, and either may be the targets: save 0/255"
            )
    if levels.dtype.kind != "f" and (peak < 128 or (lowest == highest)[highest > peak / 2].mean() > 0.5):
        if count > _MAX_NOISE_COMPONENTS and np.median(areas) < 3 and len(np.unique(values)) < count / 4:
            raise LabelError(f"{path} has {count - 1} specks of up to {peak}, which look like noise: save it as 0/255")
        return marked  # class or instance numbers
    # Soft edges count from half of their own target's peak. Much fainter specks are a resampling filter's ringing.
    marked[marked] = (values > highest[owners] / 2) & (highest[owners] > peak / 8)
    return marked

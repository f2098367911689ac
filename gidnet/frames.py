"""Checking, repairing and resizing single frames."""

import cv2
import numpy as np
from PIL import Image

from gidnet.stretch import Stretch
from smalltargets.errors import InputError
from smalltargets.io.contrast import is_fill_value
from smalltargets.io.palettes import convert_to_intensity
from smalltargets.io.pixels import require_frame_size

_MAX_FILL_VALUES, _FILL_SAMPLE_PIXELS = 4, 4096
_STUCK_LEVEL = 2.0  # spreads from the median
_STUCK_SPILL = 0.12  # fraction of its excess by which its neighbours may differ
_STUCK_EXCESS_TO_NOISE = 250  # an 8-bit camera could not show a target this far above its noise
_SENSOR_LIMITS = (0, *(2**bits - 1 for bits in (10, 12, 14, 16)))


def as_grey(frame: np.ndarray) -> np.ndarray:
    """An HxW view of a user's grey, BGR or BGRA array."""
    frame = np.asanyarray(frame)
    if (
        frame.dtype.kind not in "uif"
        or not frame.size
        or frame.shape[2:] not in ((), (1,), (3,), (4,))
        or frame.ndim < 2
    ):
        raise InputError(f"a frame is an HxW or HxWx3 array of numbers, not {frame.dtype} of shape {frame.shape}")
    require_frame_size(frame.shape[1], frame.shape[0])
    return convert_to_intensity(frame)


def preprocess_frame(frame: np.ndarray, stretch: Stretch, valid: np.ndarray | None) -> np.ndarray:
    """A grey frame as the network takes it. `valid` is from `find_valid_pixels`."""
    frame = np.asarray(frame)
    stretched = stretch(frame, valid)
    if valid is not None:
        stretched = fill_invalid(stretched, valid)
    if frame.dtype != np.uint8:  # a camera corrects its 8-bit output itself
        mend_stuck_pixels(stretched, frame)
    return stretched


def find_valid_pixels(frame: np.ndarray, ignore: np.ndarray | None = None) -> np.ndarray | None:
    """Where a frame is finite, not masked or ignored, and no border or dead line; None if that is everywhere."""
    if ignore is not None and ignore.shape != frame.shape:
        raise InputError(f"the ignore mask has shape {ignore.shape} and the frame {frame.shape}")
    valid = None if ignore is None else ~ignore
    if np.ma.isMaskedArray(frame):
        frame, valid = np.asarray(frame), _intersect_masks(valid, ~np.ma.getmaskarray(frame))
    if frame.dtype.kind == "f":
        valid = _intersect_masks(valid, np.isfinite(frame))
    if valid is not None and valid.all():
        valid = None
    for _ in range(_MAX_FILL_VALUES):
        if (fill := _find_fill_pixels(frame, valid)) is None:
            break
        valid = _intersect_masks(valid, ~fill)
    return valid


def _intersect_masks(valid: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    return other if valid is None else valid & other


def _find_fill_pixels(frame: np.ndarray, valid: np.ndarray | None) -> np.ndarray | None:
    """Regions of one extreme value, far from the others, that cross the frame or line its edge. No target does."""
    values = frame if valid is None else frame[valid]
    for extreme in (values.min(), values.max()) if values.size else ():
        if np.count_nonzero(is_extreme := frame == extreme) < min(frame.shape):
            continue
        sample = values.ravel()[:: (values.size // _FILL_SAMPLE_PIXELS) | 1]
        if not is_fill_value(extreme, np.sort(sample)):
            continue
        count, labels, stats, _ = cv2.connectedComponentsWithStats(_intersect_masks(valid, is_extreme).view(np.uint8))
        edges = (labels[0], labels[-1], labels[:, 0], labels[:, -1])
        edge_lengths = np.bincount(np.concatenate(edges), minlength=count)
        is_fill = (stats[:, 2:4] >= 0.9 * np.array(frame.shape[::-1])).any(1) | (edge_lengths >= min(frame.shape) / 4)
        is_fill[0] = False  # all other values
        if is_fill.any():
            return is_fill[labels]
    return None


def fill_invalid(frame: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Fill holes from ever coarser averages of their surroundings, so that they leave no edge to detect."""
    frame = np.where(valid, frame, 0).astype(np.float32)
    if valid.all() or not valid.any():
        return frame
    half_wh = ((frame.shape[1] + 1) // 2, (frame.shape[0] + 1) // 2)
    total, weight = (cv2.resize(part, half_wh, interpolation=cv2.INTER_AREA) for part in (frame, valid.astype("f4")))
    coarse = fill_invalid(total / np.maximum(weight, 1e-6), weight > 1e-3)
    return np.where(valid, frame, cv2.resize(coarse, frame.shape[::-1]))


def resize_frame(frame: np.ndarray, size: int) -> np.ndarray:
    """The benchmarks' resize to a square: Pillow's bilinear, rounded back to the frame's type."""
    if frame.shape == (size, size):
        return frame
    if np.ma.isMaskedArray(frame):
        frame = np.ma.filled(frame.astype(np.float32), np.nan)
    resized = np.array(Image.fromarray(frame.astype(np.float32)).resize((size, size), Image.Resampling.BILINEAR))
    return resized if frame.dtype.kind == "f" else resized.round().astype(frame.dtype)


def mend_stuck_pixels(stretched: np.ndarray, frame: np.ndarray) -> None:
    """Replace lone pixels at a sensor's limit or far outside the noise. Weaker ones may be targets of one pixel."""
    y, x = np.divmod(np.flatnonzero(np.abs(stretched) > _STUCK_LEVEL), stretched.shape[1])
    if not y.size or min(stretched.shape) < 2:
        return
    padded = np.pad(stretched, 1, mode="reflect")
    ring = np.array([padded[y + dy, x + dx] for dy in range(3) for dx in range(3) if (dy, dx) != (1, 1)])
    around = np.median(ring, axis=0)
    stuck = np.ptp(ring, axis=0) < _STUCK_SPILL * np.abs(stretched[y, x] - around)
    if stuck.any():
        values, (level, noise) = frame[y, x].astype(np.float64), _measure_level_and_noise(frame)
        stuck &= np.isin(values, _SENSOR_LIMITS) | (np.abs(values - level) > _STUCK_EXCESS_TO_NOISE * noise)
        stretched[y[stuck], x[stuck]] = around[stuck]


def _measure_level_and_noise(frame: np.ndarray) -> tuple[float, float]:
    """The median value, and the median difference between neighbours, over some of the rows."""
    rows = frame[:: max(len(frame) // 32, 1)].astype(np.float64)
    rows[~np.isfinite(rows)] = np.nan
    differences = np.abs(np.diff(rows))
    finite = ~np.isnan(differences)
    return (float(np.median(rows[:, 1:][finite])), float(np.median(differences[finite]))) if finite.any() else (0, 0)

"""What can be scored beside a network: saved masks, and Top-Hat."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from scipy.special import logit

from gidnet.frames import fill_invalid, find_valid_pixels
from gidnet.inference.candidates import sigmoid
from gidnet.inference.result import Result
from gidnet.stretch import Stretch
from smalltargets.errors import InputError
from smalltargets.io.images import read_image
from smalltargets.names import NameIndex
from smalltargets.sirst import index_by_name

_MAX_OVERSHOOT = 0.25


def apply_top_hat(frame: np.ndarray, is_black_hot: bool = False, size: int = 9) -> np.ndarray:
    """The white top-hat over its own peak, so that 0.5 means half the strongest response."""
    valid = find_valid_pixels(frame)
    frame = np.asarray(frame, np.float32) * (-1 if is_black_hot else 1)
    frame = frame if valid is None else fill_invalid(frame, valid)
    response = cv2.morphologyEx(frame, cv2.MORPH_TOPHAT, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size)))
    return response / (response.max() or 1)


def convert_to_result(probabilities: np.ndarray, frame: np.ndarray, threshold: float) -> Result:
    if probabilities.shape != frame.shape:
        raise InputError(f"a prediction has shape {probabilities.shape} and its image {frame.shape}")
    logits = logit(probabilities.astype(np.float64).clip(1e-9, 1 - 1e-9))
    return Result(probabilities > threshold, logits, Stretch()(np.nan_to_num(np.asarray(frame))))


class SavedMasks:
    """A directory of another method's masks or probability maps, as images or .npy files named like the samples."""

    def __init__(self, directory: Path, names: Sequence[str]) -> None:
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory")
        root = directory / "masks" if (directory / "masks").is_dir() else directory
        paths = {name.removesuffix("_pixels0"): path for name, path in index_by_name(root).values()}
        paths |= {path.relative_to(root).with_suffix("").as_posix(): path for path in root.rglob("*.npy")}
        index = NameIndex(paths.items())
        matches = {name: index.find(name) for name in names}
        if missing := [name for name in names if len(matches[name]) != 1]:
            raise InputError(
                f"{directory} has no prediction for {missing[0]} ({len(missing)} of {len(names)} are missing)"
            )
        self._paths = {name: path for name, (path,) in matches.items()}
        if len(set(self._paths.values())) < len(names):
            raise InputError(f"{directory} has one prediction for several images: use the data's subdirectories")

    def __getitem__(self, name: str) -> np.ndarray:
        """Probabilities. Each file has its own scale, but a map of logits may lie within 0 to 1, so that is shared."""
        values = _read_prediction(self._paths[name])
        is_integral = values.dtype.kind != "f" or (values == values.round().clip(0, 255)).all()
        if not is_integral:
            return sigmoid(values) if self._has_logits else values.clip(0, 1)
        if values.max() <= 1 and not (values.dtype.kind == "u" and self._has_grey_levels):
            return values.astype(np.float32)
        return values / np.float32(
            65535 if values.max() > 255 or (values.dtype == np.uint16 and self._has_grey_levels) else 255
        )

    @cached_property
    def _has_logits(self) -> bool:
        """Resizing a probability map can overshoot a little."""
        maps = (values for values in map(_read_prediction, self._paths.values()) if values.dtype.kind == "f")
        return any(np.abs(values - 0.5).max() > 0.5 + _MAX_OVERSHOOT and (values % 1).any() for values in maps)

    @cached_property
    def _has_grey_levels(self) -> bool:
        """Among quantised probability maps, one that peaks at 1 is faint, and no 0/1 mask."""
        return any(
            ((values > 1) & (values < values.max())).any() for values in map(_read_prediction, self._paths.values())
        )


def _read_prediction(path: Path) -> np.ndarray:
    if path.suffix != ".npy":
        values = np.asarray(read_image(path))
        values = values.max(axis=2) if values.ndim == 3 else values
    else:
        try:
            values = np.load(path).squeeze()
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is not a NumPy array of numbers: {error}") from error
    if values.ndim != 2 or values.dtype.kind not in "buif" or np.isnan(values).any():
        raise InputError(f"{path} must hold one 2-D map of numbers, without NaN")
    return values

"""An image of any depth as 8-bit windows, through one linear map that all of its tiles share."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from smalltargets.errors import OptionError
from smalltargets.io.pixels import ArrayReader, ImageReader, Window

PERCENTILES = (0.1, 99.9)  # wide, since small bright targets lie in the tail
_MIN_DATA_FRACTION = 0.05


@dataclass(frozen=True)
class BandChoice:
    """Which bands a model with `channels` inputs sees (from 1, red first), and the values that become 0 and 255."""

    channels: int = 3
    bands: Sequence[int] | None = None
    stretch: Sequence[float] | None = None


DEFAULT_BANDS = BandChoice()


class EightBitReader:
    """Windows as a detector sees them in training and in prediction: grey, BGR or more bands, with no-data black."""

    def __init__(self, reader: ImageReader, choice: BandChoice = DEFAULT_BANDS) -> None:
        self.reader, self.size = reader, reader.size
        self.bands = reader.get_default_bands(choice.channels)
        if choice.bands:
            self.bands = [band - 1 for band in (choice.bands[::-1] if len(choice.bands) == 3 else choice.bands)]
        if max(self.bands) >= reader.band_count:
            numbers = sorted(band + 1 for band in self.bands)
            raise OptionError(f"bands={numbers} exceeds the scene's band_count={reader.band_count}: choose with bands=")
        self._limits = None
        if choice.stretch:
            self._limits = [tuple(choice.stretch)] * len(self.bands)
        elif reader.dtype != np.uint8:
            samples = reader.sample_pixels(self.bands)
            samples = samples[np.isfinite(samples).all(1) & samples.any(1)]  # black is usually an undeclared border
            self._limits = [_measure_limits(band_samples) for band_samples in samples.T]

    def with_reader(self, reader: ImageReader) -> Self:
        """For another handle of the same image, without measuring its stretch again."""
        (other := copy(self)).reader = reader
        return other

    def read(self, window: Window | None = None) -> np.ndarray:
        """HxWxC pixels."""
        return self._convert_pixels(*self.reader.read(self.bands, window))

    def read_unless_empty(self, window: Window) -> np.ndarray | None:
        """None if all pixels are no-data, NaN or zero."""
        values, valid = self.reader.read(self.bands, window)
        has_data = (
            values.any() and (valid is None or valid.any()) and (values.dtype.kind != "f" or np.isfinite(values).any())
        )
        return self._convert_pixels(values, valid) if has_data else None

    def _convert_pixels(self, values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        pixels = values if self._limits is None else _stretch_bands(values, self._limits)
        return pixels if valid is None or valid.all() else pixels * valid[..., None]


def to_8bit(image: np.ndarray) -> np.ndarray:
    """An 8-bit image as it is; any other, stretched."""
    return EightBitReader(ArrayReader.from_array(image)).read().reshape(image.shape)


def is_fill_value(value: float, sorted_samples: np.ndarray) -> bool:
    """Whether `value`, an extreme, is further from the other samples than they spread, as a border or dead line is."""
    others = sorted_samples[sorted_samples != value]
    if len(others) <= _MIN_DATA_FRACTION * len(sorted_samples):
        return False
    low, high = float(others[len(others) // 100]), float(others[-1 - len(others) // 100])
    return 0 < high - low < max(low - float(value), float(value) - high)


def _measure_limits(samples: np.ndarray) -> tuple[float, float]:
    samples = np.sort(samples) if len(samples) else np.zeros(1)
    for end in (0, -1):
        if is_fill_value(samples[end], samples):
            samples = samples[samples != samples[end]]
    low, high = np.percentile(samples.astype(float), PERCENTILES).tolist()
    if low == high:
        low, high = float(samples[0]), float(samples[-1])
    return (low, high) if low < high else (low - 1, high + 1)  # a constant band becomes mid-grey


def _stretch_bands(values: np.ndarray, limits: Sequence[Sequence[float]]) -> np.ndarray:
    pixels = np.empty(values.shape, np.uint8)
    for band, (low, high) in enumerate(limits):
        gain = 255 / (high - low)
        with np.errstate(over="ignore"):  # a no-data value such as -3.4e38
            scaled = np.subtract(values[..., band], low - 0.5 / gain, dtype=np.result_type(values, np.float32))
            scaled *= gain
        pixels[..., band] = np.fmin(np.fmax(scaled, 0, scaled), 255, scaled)  # fmax also turns NaN into 0
    return pixels

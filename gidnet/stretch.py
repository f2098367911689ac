"""The one preprocessing step, which makes a frame's bit depth, gain and offset irrelevant."""

from dataclasses import dataclass

import numpy as np

_SAMPLE_PIXELS = 8192


@dataclass(frozen=True)
class Stretch:
    """Subtract the median and divide by the spread between two percentiles, which bad pixels cannot move."""

    tail: float = 0.01
    min_levels: float = 32  # least spread of an integer frame, so that rounding steps never look like targets
    limit: float = 8

    def __call__(self, frame: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
        return self.apply(frame, *self.measure_levels(frame, valid))

    def measure_levels(self, frame: np.ndarray, valid: np.ndarray | None = None) -> tuple[float, float]:
        """The centre and the spread of a frame's valid pixels."""
        step = int((frame.size / _SAMPLE_PIXELS) ** 0.5) | 1  # odd, to see both parities of a striped sensor
        sample = frame[::step, ::step].ravel() if valid is None else frame[valid][:: step * step]
        if not sample.size:
            return 0.0, 1.0
        sample = np.sort(sample.astype(np.float64))
        cut = int(self.tail * sample.size)
        centre, spread = sample[sample.size // 2], sample[-1 - cut] - sample[cut]
        if frame.dtype.kind != "f":
            spread = max(spread, self.min_levels)
        elif spread == 0:
            spread = float(np.ptp(frame if valid is None else frame[valid])) or 1.0
        return float(centre), float(spread)

    def apply(self, frame: np.ndarray, centre: float, spread: float) -> np.ndarray:
        stretched = np.subtract(frame, centre, dtype=np.result_type(frame.dtype, np.float32))
        stretched *= 1 / spread
        return stretched.clip(-self.limit, self.limit, out=stretched).astype(np.float32, copy=False)

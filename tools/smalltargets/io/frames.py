"""What every source yields."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

import numpy as np

DEFAULT_FRAME_RATE = 25.0  # of sources that state none
_PERIOD_WINDOW, _OUTLIER_COUNT = 32, 2


class Frame(NamedTuple):
    pixels: np.ndarray  # HxW or BGR, at the source's depth; a masked array if it has no-data
    number: int  # from 0
    time: float  # seconds since the source's first frame
    rate: float = DEFAULT_FRAME_RATE  # the source's nominal frames a second
    received_at: float | None = None  # Unix time, for a live source


class FrameClock:
    """Counts the frames between two that were processed, with those that were dropped or never recorded."""

    def __init__(self) -> None:
        self._previous: tuple[float, int] | None = None
        self._periods: deque[float] = deque(maxlen=_PERIOD_WINDOW)

    def count_elapsed_frames(self, time: float, number: int) -> int:
        """The period is measured, since a source's nominal rate may be wrong or absent."""
        previous, self._previous = self._previous, (time, number)
        if previous is None:
            return 1
        seconds, by_number = time - previous[0], number - previous[1]
        period = fmean(sorted(self._periods)[:-_OUTLIER_COUNT] or [0])  # without the longest, which may be gaps
        self._periods.append(seconds / by_number)
        by_time = round(seconds / period) if period > 0 else 0
        return by_time if by_time > by_number + 1 else by_number  # arrival times jitter

"""Grids of overlapping windows over an image."""

import math

import numpy as np

from smalltargets.errors import InputError


def compute_window_starts(length: int, size: int, overlap: int) -> list[int]:
    """Where windows start along one axis. The last is moved back to end at the edge."""
    if not 0 <= overlap < size:
        raise InputError(f"the overlap ({overlap} px) must be at least 0 and less than the tile ({size} px)")
    last = max(length - size, 0)
    return [*range(0, last, size - overlap), last]


def compute_even_window_size(length: int, max_size: int, overlap: int) -> int:
    """The smallest size at which as few windows as of `max_size` still cover one axis; `max_size` if one does."""
    count = len(compute_window_starts(length, max_size, overlap))
    return overlap + math.ceil((length - overlap) / count) if count > 1 else max_size


def compute_window_grid(width: int, height: int, size: int, overlap: int, *, fit: bool = False) -> np.ndarray:
    """(N, 4) integer xyxy windows that cover the image, row by row. None overhangs it.

    With `fit`, the windows shrink alike until they repeat no more than `overlap` needs.
    """
    size_x, size_y = (compute_even_window_size(length, size, overlap) if fit else size for length in (width, height))
    return np.array(
        [
            (x, y, min(x + size_x, width), min(y + size_y, height))
            for y in compute_window_starts(height, size_y, overlap)
            for x in compute_window_starts(width, size_x, overlap)
        ]
    )

"""Running a network on a large frame in tiles."""

from collections.abc import Callable
from itertools import product

import numpy as np

from smalltargets.windows import compute_even_window_size, compute_window_starts

TILE_ALIGNMENT = 32  # tiles that share the frame's pooling grid give its answers
_TILE_OVERLAP = 192


def run_in_tiles(
    run_network: Callable[[np.ndarray], list[np.ndarray]], image: np.ndarray, tile_size: int, map_count: int
) -> list[np.ndarray]:
    """Each pixel comes from one tile and blobs are found afterwards, so a target on a seam is found once."""
    maps = [np.empty(image.shape, np.float32) for _ in range(map_count)]
    row_spans, column_spans = (_divide_side(length, tile_size) for length in image.shape)
    for (rows, kept_rows), (columns, kept_columns) in product(row_spans, column_spans):
        for whole, tile in zip(maps, run_network(np.ascontiguousarray(image[None, None, rows, columns])), strict=True):
            whole[rows, columns][kept_rows, kept_columns] = tile[0, 0, kept_rows, kept_columns]
    return maps


def _divide_side(length: int, tile_size: int) -> list[tuple[slice, slice]]:
    """Equal tiles along one side, each with the part of it that is kept. Later ones overwrite earlier ones."""
    size = _round_up(compute_even_window_size(length, tile_size, _TILE_OVERLAP))
    starts = compute_window_starts(_round_up(length), size, _TILE_OVERLAP)
    return [(slice(start, start + size), slice(_TILE_OVERLAP // 2 if start else 0, None)) for start in starts]


def _round_up(length: int) -> int:
    return length + -length % TILE_ALIGNMENT

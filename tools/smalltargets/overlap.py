"""Overlap of boxes and of quadrilaterals."""

import numpy as np

from smalltargets.objects import compute_signed_areas

_PAIRS_AT_ONCE = 2048  # keeps the temporaries in the processor's cache
_DENSE_PAIRS = 200_000  # above this, a spatial index beats comparing every pair


def find_touching_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices into two sets of xyxy boxes, of the pairs that overlap or touch."""
    if len(first) * len(second) > _DENSE_PAIRS:
        import shapely  # slow to import, and seldom needed

        rows, columns = shapely.STRtree(shapely.box(*second.T)).query(shapely.box(*first.T))
        return rows, columns
    (left, top, right, bottom), other = first.T[:, :, None], np.ascontiguousarray(second.T)
    touching = (left <= other[2]) & (right >= other[0]) & (top <= other[3]) & (bottom >= other[1])
    return np.divmod(np.flatnonzero(touching), max(len(second), 1))


def compute_box_intersections(first: np.ndarray, second: np.ndarray, extra: float = 0) -> np.ndarray:
    """Areas shared by xyxy boxes, row by row. `extra` is added to each length."""
    sides = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2]) + extra
    return np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)


def divide_or_zero(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, or 0 where bottom is 0."""
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom != 0)


def quad_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoU of (N, 4, 2) quadrilaterals, row by row. They may be concave, and run in either direction."""
    areas, other_areas = compute_signed_areas(first), compute_signed_areas(second)
    shared = np.empty(len(first))
    for start in range(0, len(first), _PAIRS_AT_ONCE):
        rows = slice(start, start + _PAIRS_AT_ONCE)
        origin = first[rows, :1]
        shared[rows] = _compute_signed_intersections(first[rows] - origin, second[rows] - origin)
    shared *= np.sign(areas) * np.sign(other_areas)
    return divide_or_zero(shared, np.abs(areas) + np.abs(other_areas) - shared)


def _compute_signed_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A polygon is a signed sum of the regions under its edges, so two share the sum over pairs of edges.

    Nothing is clipped, so there are no special cases. Self-crossing corners count by winding, as in DOTA's devkit.
    """
    x, y, next_x, slope = (values[:, None] for values in _get_edges(first))
    other_x, other_y, other_next_x, other_slope = (values[None] for values in _get_edges(second))
    left = np.maximum(np.minimum(x, next_x), np.minimum(other_x, other_next_x))
    right = np.minimum(np.maximum(x, next_x), np.maximum(other_x, other_next_x))
    start, end = (y + slope * (at - x) for at in (left, right))
    other_start, other_end = (other_y + other_slope * (at - other_x) for at in (left, right))
    # min(a, b) = (a + b - |a - b|) / 2, and the a + b part cancels around closed polygons.
    gap_start, gap_end = start - other_start, end - other_end
    total = np.abs(gap_start) + np.abs(gap_end)
    crossing = gap_start * gap_end < 0
    mean_gap = np.divide(gap_start**2 + gap_end**2, total, out=total.copy(), where=crossing) / 2
    signs = np.sign(next_x - x) * np.sign(other_next_x - other_x)
    return -(signs * np.maximum(right - left, 0) * mean_gap).sum((0, 1)) / 2


def _get_edges(corners: np.ndarray) -> tuple[np.ndarray, ...]:
    x, y = np.ascontiguousarray(corners.T)
    next_x, next_y = np.roll(x, -1, 0), np.roll(y, -1, 0)
    return x, y, next_x, np.divide(next_y - y, next_x - x, out=np.zeros_like(x), where=np.abs(next_x - x) > 1e-12)

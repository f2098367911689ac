"""One-to-one matching of points."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import cKDTree

_MAX_CANDIDATES = 16


def match_points(
    blobs_xy: np.ndarray, targets_xy: np.ndarray, distance: float | np.ndarray, layer: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """One-to-one pairs nearer than `distance`, which may differ by blob: as many as can be, then the nearest.

    Blobs of different layers do not compete for a target.
    """
    if not len(blobs_xy) or not len(targets_xy):
        return np.empty(0, int), np.empty(0, int)
    nearest = list(range(1, min(len(targets_xy), _MAX_CANDIDATES) + 1))
    gaps, candidates = cKDTree(targets_xy).query(blobs_xy, nearest, distance_upper_bound=(limit := np.max(distance)))
    blob, rank = np.nonzero(gaps < np.reshape(distance, (-1, 1)))
    target, gap = candidates[blob, rank], gaps[blob, rank]
    slot = target if layer is None else target + layer[blob] * len(targets_xy)
    keep = (np.bincount(blob)[blob] == 1) & (np.bincount(slot)[slot] == 1)
    if (contested := np.flatnonzero(~keep)).size:
        row, column = (np.unique(side[contested], return_inverse=True)[1] for side in (blob, slot))
        pair = np.full((row.max() + 1, column.max() + 1), -1)
        pair[row, column] = contested
        chosen = pair[linear_sum_assignment(np.where(pair < 0, limit * (len(contested) + 1), gap[pair]))]
        keep[chosen[chosen >= 0]] = True
    return blob[keep], target[keep]

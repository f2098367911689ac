"""The parts of objects that a window shows."""

import numpy as np
import shapely

from smalltargets.objects import Objects
from smalltargets.overlap import find_touching_pairs

_ROTATIONS = (np.arange(4) + np.arange(4)[:, None]) % 4
_ORDERS = np.concatenate([_ROTATIONS, _ROTATIONS[:, ::-1]])


def clip_to_windows(
    objects: Objects, windows: np.ndarray, size: tuple[int, int], min_visible: float, oriented: bool
) -> list[tuple[np.ndarray, Objects]]:
    """For each xyxy window, the indices of the objects it shows and their visible parts in its own pixels.

    An object is shown if the window holds at least `min_visible` of the part of it that is inside the image.
    """
    corners, boxes = objects.corners, objects.xyxy
    owners, rows = find_touching_pairs(windows, boxes)
    coords = corners[rows].reshape(-1, 8) if oriented else boxes[rows]
    kept = np.all((boxes[rows, :2] >= windows[owners, :2]) & (boxes[rows, 2:] <= windows[owners, 2:]), axis=1)

    cut = np.flatnonzero(~kept)
    shapes = shapely.convex_hull(shapely.linestrings(corners[rows[cut]]))  # repairs corners listed crosswise
    parts = shapely.intersection(shapes, shapely.box(*windows[owners[cut]].T))
    areas = shapely.area(parts)
    in_image = shapely.area(shapely.intersection(shapes, shapely.box(0, 0, *size)))
    enough = (areas > 1e-6) & (areas >= (min_visible - 1e-9) * in_image)
    cut, parts = cut[enough], parts[enough]
    if oriented:
        for pair, part in zip(cut, parts, strict=True):
            coords[pair] = _fit_quadrilateral(shapely.get_coordinates(part)[:-1], corners[rows[pair]]).ravel()
    else:
        coords[cut] = shapely.bounds(parts)
    kept[cut] = True

    order = np.lexsort((rows, owners))
    order = order[kept[order]]
    by_window = np.split(order, np.searchsorted(owners[order], np.arange(1, len(windows))))
    shown = []
    for window, pairs in zip(windows, by_window, strict=True):
        points = np.clip(coords[pairs].reshape(-1, 2), window[:2], window[2:]) - window[:2]
        shown.append((rows[pairs], objects[rows[pairs]].with_coords(points.reshape(-1, coords.shape[1]))))
    return shown


def _fit_quadrilateral(points: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Four of a convex outline's corners, so that the label stays inside both the object and the window.

    A rectangle around the part would overhang the window, and trainers reject such labels.
    """
    while len(points) > 4:
        before, after = np.roll(points, 1, 0) - points, np.roll(points, -1, 0) - points
        points = np.delete(points, np.abs(before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0]).argmin(), 0)
    if len(points) == 3:
        points = np.vstack([points, (points[0] + points[2]) / 2])
    return points[_ORDERS[((points[_ORDERS] - original) ** 2).sum((1, 2)).argmin()]]  # keeps DOTA's first corner first

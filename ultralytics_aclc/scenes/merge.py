"""Joining what overlapping windows found into one box per object.

Two boxes from different windows are compared only inside the area that both windows saw, so a fragment matches the
whole that it was cut from. A window never contributes twice to one object, so neighbours stay apart.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from smalltargets.objects import Objects
from smalltargets.overlap import compute_box_intersections, find_touching_pairs
from ultralytics_aclc.scenes.geometry import (
    compute_areas,
    compute_intersection_areas,
    expand_boxes,
    find_touching_in_class,
    intersect_boxes,
)

EDGE_MARGIN = 0.005  # a box that ends within this fraction of a window's size from its edge counts as cut
MATCH = 0.5  # the overlap that joins two boxes
SPANNING_MATCH = 0.1  # and where both are cut: upright boxes around two parts of a diagonal ship share little
MIN_FRAGMENT_COVER = 0.5  # the fraction of an unmatched fragment that another object must cover to replace it
SCORE_POWER = 8  # views of like score are averaged, and a clearly better one decides alone

_OUTWARD = np.array([-1, -1, 1, 1])  # multiplied by this, a larger xyxy number is further out on every side


def merge_windows(parts: Sequence[Objects], windows: np.ndarray, size: tuple[int, int]) -> Objects:
    """Merge each xyxy window's detections, given in scene pixels. `size` is the scene's width and height."""
    detections = Objects.concatenate(parts)
    if len(parts) < 2 or len(detections) < 2:
        return detections.sort_by_score()
    window_detections = _WindowDetections(
        detections, np.repeat(np.arange(len(parts)), [len(part) for part in parts]), windows, size
    )
    groups = _group_pairs(window_detections.window_ids, *window_detections.find_matches())
    return window_detections.fuse_parts(groups).sort_by_score()


class _WindowDetections:
    """Detections together with the windows that they were seen through."""

    def __init__(self, detections: Objects, window_ids: np.ndarray, windows: np.ndarray, size: tuple[int, int]) -> None:
        self.detections, self.window_ids, self.xyxy = detections, window_ids, detections.xyxy
        self.windows = np.asarray(windows, float)[window_ids]
        self.margins = np.maximum(EDGE_MARGIN * (self.windows[:, 2:] - self.windows[:, :2]).max(1), 2)
        on_border = self.windows * _OUTWARD >= [0, 0, *size]
        self.limits = np.where(on_border, np.inf, self.windows * _OUTWARD - self.margins[:, None])
        self.cut = (self.xyxy * _OUTWARD >= self.limits).any(1)

    def find_matches(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs that may be one object, the likeliest first."""
        detections, cut = self.detections, self.cut
        a, b = find_touching_in_class(expand_boxes(self.xyxy, cut * self.margins), detections.classes)
        different = self.window_ids[a] != self.window_ids[b]
        a, b = a[different], b[different]
        area = compute_areas(detections.coords)
        close = compute_box_intersections(self.xyxy[a], self.xyxy[b]) > MATCH * np.maximum(area[a], area[b])
        possible = close | cut[a] | cut[b]
        a, b = a[possible], b[possible]
        first, second, first_area, second_area = detections.coords[a], detections.coords[b], area[a], area[b]

        rows = np.flatnonzero(cut[a] | cut[b])
        seen = intersect_boxes(self.windows[a[rows]], self.windows[b[rows]])
        # Windows that only abut share no area, so there everything grows until they do.
        margins = np.minimum(self.margins[a[rows]], self.margins[b[rows]])
        growth = (margins - (seen[:, 2:] - seen[:, :2]).min(1) / 2).clip(1, margins)
        seen = expand_boxes(seen, growth)
        for boxes, visible in ((first, first_area), (second, second_area)):
            boxes[rows] = expand_boxes(boxes[rows], growth)
            visible[rows] = compute_intersection_areas(boxes[rows], seen)

        shared = np.minimum(compute_intersection_areas(first, second), np.minimum(first_area, second_area))
        overlap = shared / np.maximum(first_area + second_area - shared, 1e-9)
        needed = np.where(self._crosses_cut(a, b) & self._crosses_cut(b, a), SPANNING_MATCH, MATCH)
        # Scores count too, or a faint box that happens to fit better would take a confident one's partner.
        likelihood = overlap**4 * np.minimum(detections.scores[a], detections.scores[b])
        order = np.flatnonzero(overlap > needed)
        order = order[np.argsort(-likelihood[order], kind="stable")]
        return a[order], b[order]

    def _crosses_cut(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each box reaches out of the other's window, on a side where the other is cut."""
        limits = self.limits[others]
        return ((self.xyxy[rows] * _OUTWARD >= limits) & (self.xyxy[others] * _OUTWARD >= limits)).any(1)

    def fuse_parts(self, groups: np.ndarray) -> Objects:
        """One box for each group, with its best member's score."""
        detections = self.detections
        order = np.lexsort((-detections.scores, groups))
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        best = order[starts]
        sides = self.xyxy * _OUTWARD
        extent = np.maximum.reduceat(sides[order], starts)
        saw_the_end = extent[groups] < self.limits
        # Only windows that held the whole object have a say in its box. If none did, it is the union of the parts.
        weights = saw_the_end.all(1) * (detections.scores + 1e-9) ** SCORE_POWER
        if detections.oriented:
            coords = self._fuse_oriented(groups, order, starts, weights)
        else:
            total = np.add.reduceat(weights[order], starts)[:, None]
            moved = np.add.reduceat((weights[:, None] * (sides - extent[groups]))[order], starts)
            coords = (extent + moved / np.where(total > 0, total, 1)) * _OUTWARD
        merged = detections[best].with_coords(coords)
        open_sides = ~np.logical_or.reduceat(saw_the_end[order], starts)
        return merged[~self._find_redundant_fragments(merged, open_sides, groups, best)]

    def _fuse_oriented(
        self, groups: np.ndarray, order: np.ndarray, starts: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The best view of the whole object or, if no window held it, the rectangle around its parts."""
        best = np.lexsort((-weights, groups))[starts]
        coords, corners = self.detections.coords[best], self.detections.corners
        sizes = np.bincount(groups)
        for group in np.flatnonzero((weights[best] == 0) & (sizes > 1)):
            rows = order[starts[group] : starts[group] + sizes[group]]
            coords[group] = _fit_rectangle(corners[rows], self.windows[rows])
        return coords

    def _find_redundant_fragments(
        self, merged: Objects, open_sides: np.ndarray, groups: np.ndarray, best: np.ndarray
    ) -> np.ndarray:
        """Fragments that matched nothing, being too thin or of a mistaken class, yet lie on an object that goes on."""
        xyxy, redundant = merged.xyxy, np.zeros(len(merged), bool)
        fragments = np.flatnonzero(open_sides.any(1))
        if not len(fragments):
            return redundant
        a, b = find_touching_pairs(expand_boxes(xyxy[fragments], np.ones(len(fragments))), xyxy)
        a = fragments[a]
        goes_on = (open_sides[a] & ((xyxy[b] - xyxy[a]) * _OUTWARD > 0)).any(1)
        area = compute_areas(merged.coords)
        rows = goes_on & (area[b] > area[a]) & (merged.scores[b] >= merged.scores[a] / 2)
        a, b = a[rows], b[rows]
        window = self.windows[best[a]]
        shared = compute_intersection_areas(merged.coords[a], expand_boxes(merged.coords[b], np.ones(len(b))))
        covered = shared > MIN_FRAGMENT_COVER * compute_intersection_areas(merged.coords[a], window)
        alike = (merged.classes[a] == merged.classes[b]) | (
            shared > compute_intersection_areas(merged.coords[b], window) / 2
        )
        count = self.window_ids.max() + 1
        told_apart = np.isin(b * count + self.window_ids[best[a]], groups * count + self.window_ids)
        redundant[a[covered & alike & ~told_apart]] = True
        return redundant


def _group_pairs(window_ids: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the groups that pairs form when joined in order, unless that would use a window twice."""
    windows = window_ids.tolist()
    joined: dict[int, dict[int, int]] = {}  # row -> its group, as {window: row}
    for a, b in zip(first.tolist(), second.tolist(), strict=True):
        large, small = joined.get(a) or {windows[a]: a}, joined.get(b) or {windows[b]: b}
        if large is small or not large.keys().isdisjoint(small):
            continue
        if len(large) < len(small):
            large, small = small, large
        large.update(small)
        joined[a] = joined[b] = large
        for row in small.values():
            joined[row] = large
    leaders = np.arange(len(windows))
    leaders[list(joined)] = [next(iter(group.values())) for group in joined.values()]
    return np.unique(leaders, return_inverse=True)[1]


def _fit_rectangle(corners: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """The smallest rectangle around what each window saw of its own rectangle."""
    origin = corners[0, 0]  # OpenCV works in float32, which is coarse far from zero
    frames = windows[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    points = []
    for rectangle, frame in zip((corners - origin).astype("f"), (frames - origin).astype("f"), strict=True):
        area, inside = cv2.intersectConvexConvex(rectangle, frame)
        points.append(inside.reshape(-1, 2) if area > 0 else rectangle)
    return (cv2.boxPoints(cv2.minAreaRect(np.vstack(points))) + origin).ravel()

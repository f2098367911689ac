"""Cutting rasters into spatial blocks, so that large ones can be split with no pixel or object on both sides."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import shapely

from smalltargets.io.georeference import WGS84, PixelGrid, read_pixel_grid, reproject_points
from smalltargets.objects import Objects, Scene
from smalltargets.prepare.aerial import Item, format_box
from smalltargets.prepare.clipping import clip_to_windows

MIN_SIDE = 32
_MAX_SIDE = 4096
_BLOCK_COUNT = 16  # for a region, where its size allows


class Region:
    """Images that show one piece of ground. Positions are in the first one's pixels."""

    def __init__(self, items: Sequence[Item], grids: Sequence[PixelGrid | None]) -> None:
        self.items, self._grids = items, grids
        self.pixel_count = sum(math.prod(item.scene.size) for item in items)
        corners = [
            self._convert_points(_to_corners((0, 0, *item.scene.size)), index, 0) for index, item in enumerate(items)
        ]
        self._bounds = [(each.min(0), each.max(0)) for each in corners]
        self._origin = np.min([low for low, _ in self._bounds], 0)
        self.size = np.max([high for _, high in self._bounds], 0) - self._origin

    def _convert_points(self, points: np.ndarray, source_index: int, target_index: int) -> np.ndarray:
        source, target = self._grids[source_index], self._grids[target_index]
        if not (source and target) or source_index == target_index:
            return points
        return target.to_pixels(reproject_points(source.crs, target.crs, source.to_map(points)))

    def get_block_side(self, min_side: int) -> int:
        """It does not depend on the labels, so that adding some moves no block."""
        return max(min(round(math.sqrt(self.size.prod() / _BLOCK_COUNT)), _MAX_SIDE), min_side)

    def cut_blocks(self, side: int) -> list[tuple[str, Item]]:
        """Each block with its cell's name, which is the same in every image that shows that ground."""
        edges = [
            start + np.linspace(0, length, max(int(length / side + 1e-6), 1) + 1)
            for start, length in zip(self._origin, self.size, strict=True)
        ]
        # Images of one size without a position may be a fixed camera's frames.
        prefix = self.items[0].scene.name if self._grids[0] else "x".join(map(str, self.items[0].scene.size))
        blocks: list[tuple[str, Item]] = []
        for index, (item, bounds) in enumerate(zip(self.items, self._bounds, strict=True)):
            spans = [
                [span for span in pairwise(axis.tolist()) if span[0] < high and span[1] > low]
                for axis, low, high in zip(edges, *bounds, strict=True)
            ]
            windows = {}
            for (top, bottom), (left, right) in product(spans[1], spans[0]):
                corners = self._convert_points(_to_corners((left, top, right, bottom)), 0, index)
                inscribed = np.sort(corners, 0)[1:3].round().clip(0, item.scene.size).astype(int)
                if (inscribed[1] - inscribed[0]).min() >= min(MIN_SIDE, *item.scene.size):
                    windows[f"{prefix} {left:.0f} {top:.0f}"] = inscribed.ravel()
            if windows:
                blocks += zip(windows, _divide_item(item, np.array(list(windows.values()))), strict=True)
        return blocks


def find_regions(items: Sequence[Item]) -> list[Region]:
    """Georeferenced images that overlap are one region, and every other image is its own."""
    grids = [read_pixel_grid(item.scene.image) for item in items]
    footprints = np.array([grid and _compute_footprint(grid) for grid in grids], object)
    pairs = shapely.STRtree(footprints).query(footprints, "intersects")
    components = np.arange(len(items))
    if (pairs[0] != pairs[1]).any():
        from scipy.sparse import coo_array, csgraph  # slow to import

        graph = coo_array((np.ones(pairs.shape[1]), pairs), (len(items), len(items)))
        components = csgraph.connected_components(graph, directed=False)[1]
    members = defaultdict(list)
    for index, component in enumerate(components.tolist()):
        members[component].append(index)
    return [Region([items[index] for index in each], [grids[index] for index in each]) for each in members.values()]


def _compute_footprint(grid: PixelGrid) -> shapely.Polygon | None:
    """A pixel smaller than the image, so that neighbours which only touch are apart."""
    corners = _to_corners((1, 1, grid.size[0] - 1, grid.size[1] - 1))
    lonlat = reproject_points(grid.crs, WGS84, grid.to_map(corners))
    if not np.isfinite(lonlat).all():
        return None
    return shapely.Polygon(np.column_stack([np.unwrap(lonlat[:, 0], period=360), lonlat[:, 1]]))


def _to_corners(xyxy: Sequence[float]) -> np.ndarray:
    return Objects([xyxy], [0]).corners[0]


def _divide_item(item: Item, windows: np.ndarray) -> list[Item]:
    """An object belongs to the block that shows most of it, and is painted over in the others."""
    objects = item.scene.objects or Objects.empty()
    shown = clip_to_windows(objects, windows, item.scene.size, 0, objects.oriented)
    owners, best_areas = np.full(len(objects), -1), np.zeros(len(objects))
    for index, (rows, parts) in enumerate(shown):
        is_better = parts.areas > best_areas[rows]
        owners[rows[is_better]], best_areas[rows[is_better]] = index, parts.areas[is_better]
    blocks = []
    for index, ((left, top, right, bottom), (rows, parts)) in enumerate(zip(windows.tolist(), shown, strict=True)):
        is_own, offset = owners[rows] == index, (left, top) * 2
        scene = Scene(f"{item.scene.name}__{left}_{top}", item.scene.image, parts[is_own], item.scene.regions - offset)
        scene.size = right - left, bottom - top
        masks = parts[~is_own].xyxy + np.array([-1, -1, 1, 1])
        blocks.append(replace(item, scene=scene, parent=item.scene, origin=(left, top), masks=masks, left_out=[]))
    reasons = np.where(objects.areas == 0, "zero area or crossed corners", "outside the image").tolist()
    lost = [(reasons[row], format_box(objects[[row]].xyxy[0])) for row in np.flatnonzero(owners < 0).tolist()]
    max(blocks, key=lambda block: len(block.scene.objects or ())).left_out = item.left_out + lost
    return blocks

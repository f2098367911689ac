"""Running any detector over a scene, window by window."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from smalltargets.objects import Objects
from smalltargets.windows import compute_window_grid
from ultralytics_aclc.scenes.merge import merge_windows
from ultralytics_aclc.scenes.sources import Source

COARSE_FACTOR = 8  # a coarse window is this many tiles wide
_MAX_ROW_PIXELS = 32_000_000  # of one line of fitted windows, which a raster stored in strips keeps in memory


class Tile(NamedTuple):
    pixels: np.ndarray  # HxWxC uint8, BGR if it has three channels
    window: np.ndarray  # xyxy in the scene; larger than `pixels` where a huge scene is shown reduced
    side: int | None = None  # the length that becomes the network's imgsz; by default the longer side of `pixels`


Detect = Callable[[Sequence[Tile]], Sequence[Objects]]
Progress = Callable[[float], object]


def slice_scene(
    source: Source,
    detect: Detect,
    tile: int,
    overlap: float = 0.2,
    *,
    coarse: bool = False,
    max_side: int | None = None,
    only_windows: np.ndarray | None = None,
    batch: int = 1,
    pool: Executor | None = None,
    read_ahead: int = 4,
    progress: Progress | None = None,
) -> Objects:
    """Detect in every window and merge. A `tile` of 0 takes the scene in one piece.

    With `max_side`, the windows are fitted to the scene up to that size, and keep a tile's scale and overlap.
    `only_windows` are searched in place of all others.

    `detect` gets up to `batch` tiles of one shape and answers in each tile's own pixels. With a `pool` it runs
    there while this thread reads on. `progress` is told each further fraction of the scene that has been read.
    """
    parts: list[Objects] = []
    windows: list[np.ndarray] = []
    running: deque[Future[list[Objects]]] = deque()
    if only_windows is None:
        all_tiles = _read_tiles(source, tile, overlap, coarse, max_side, progress or (lambda fraction: None))
    else:
        all_tiles = (Tile(pixels, window) for window in only_windows if (pixels := source.read(window)) is not None)
    for tiles in _batch_tiles(all_tiles, batch):
        windows += [each.window for each in tiles]
        if pool is None:
            parts += _detect_in_scene_pixels(detect, tiles)
            continue
        running.append(pool.submit(_detect_in_scene_pixels, detect, tiles))
        if len(running) > read_ahead:
            parts += running.popleft().result()
    for future in running:
        parts += future.result()
    return merge_windows(parts, np.array(windows), source.size)


def compute_fine_windows(size: tuple[int, int], tile: int, overlap: float, max_side: int | None = None) -> np.ndarray:
    side = max(min(max_side or tile, _MAX_ROW_PIXELS // size[0]), tile)
    return compute_window_grid(*size, side, int(tile * overlap), fit=bool(max_side))


def _read_tiles(
    source: Source, tile: int, overlap: float, coarse: bool, max_side: int | None, progress: Progress
) -> Iterator[Tile]:
    exceeds_tile = max(source.size) > tile
    # Untiled, a raster is still read by window, to fill its overview.
    fine = compute_fine_windows(source.size, tile or 1024, overlap, max_side)
    for window in fine:
        pixels = source.read(window)
        if tile and pixels is not None:
            yield Tile(pixels, window, tile if max_side and exceeds_tile else None)
        progress(1 / len(fine))
    if not tile or (coarse and exceeds_tile):
        side = tile * max(COARSE_FACTOR, source.reduction) or max(source.size)
        for window in compute_window_grid(*source.size, side, int(side * overlap)):
            pixels = source.read_overview(window)
            if pixels is not None:
                yield Tile(pixels, window)


def _batch_tiles(tiles: Iterable[Tile], size: int) -> Iterator[list[Tile]]:
    """A fitted window counts as the tiles that it equals in area."""
    for ((height, width, _), side), alike in groupby(tiles, lambda tile: (tile.pixels.shape, tile.side)):
        count = min(max(size * side**2 // (height * width), 1), size) if side else size
        while batch := list(islice(alike, count)):
            yield batch


def _detect_in_scene_pixels(detect: Detect, tiles: Sequence[Tile]) -> list[Objects]:
    placed = []
    for (pixels, window, _), detections in zip(tiles, detect(tiles), strict=True):
        scale = (window[2:] - window[:2]) / pixels.shape[1::-1]
        points = detections.coords.reshape(-1, 2) * scale + window[:2]
        placed.append(detections.with_coords(points.reshape(detections.coords.shape)))
    return placed

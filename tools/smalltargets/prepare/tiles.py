"""Cutting an image and its objects into tiles. Every aerial format is written through this."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import cv2
import numpy as np

from smalltargets.errors import OptionError
from smalltargets.formats import yolo
from smalltargets.io.contrast import EightBitReader
from smalltargets.io.images import encode_image, open_image, read_header
from smalltargets.io.pixels import ArrayReader
from smalltargets.io.sinks import write_csv
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.runner import Task
from smalltargets.objects import Objects
from smalltargets.prepare.aerial import Item, filter_objects
from smalltargets.prepare.clipping import clip_to_windows
from smalltargets.prepare.destination import Destination
from smalltargets.prepare.summary import Summary, describe_image
from smalltargets.splits import hash_to_unit_interval
from smalltargets.windows import compute_window_grid

MAX_TILE = 16384
_PADDING_GREY = 114  # what Ultralytics pads with
_HUGE_PIXELS = 100_000_000
_huge_scene_lock = threading.Lock()  # DOTA 2.0's largest scenes take gigabytes each, so they go one at a time


class TilingOptions(TypedDict, total=False):
    """The fields of `Tiling`."""

    tile: int
    overlap: float
    scales: tuple[float, ...]
    min_visible: float
    empty: float
    oriented: bool
    quality: int | None


@dataclass(frozen=True)
class Tiling:
    """`overlap` is in pixels, or a fraction of the tile if below 1. At scale 0.5 a tile shows twice as much each way.

    An object is labelled in a tile that shows `min_visible` of it. `empty` is the share kept of training tiles
    without labels. `quality` is JPEG's; None writes PNG.
    """

    tile: int = 1024
    overlap: float = 200
    scales: tuple[float, ...] = (1.0,)
    min_visible: float = 0.7
    empty: float = 1.0
    oriented: bool = True
    quality: int | None = 95

    def __post_init__(self) -> None:
        checks = {
            "--tile must be from 32 to 16384": 32 <= self.tile <= MAX_TILE,
            "--overlap must be from 0 to 90% of --tile": 0 <= self.overlap_pixels <= 0.9 * self.tile,
            "--scales must be from 0.01 to 8": bool(self.scales) and all(0.01 <= scale <= 8 for scale in self.scales),
            "--min-visible must be from 0 to 1": 0 <= self.min_visible <= 1,
            "--empty must be from 0 to 1": 0 <= self.empty <= 1,
            "--quality must be from 1 to 100": self.quality is None or 1 <= self.quality <= 100,
        }
        for problem, is_valid in checks.items():
            if not is_valid:
                raise OptionError(problem)

    @property
    def overlap_pixels(self) -> float:
        return self.overlap * self.tile if self.overlap < 1 else self.overlap

    @property
    def suffix(self) -> str:
        return ".jpg" if self.quality else ".png"

    @property
    def sides(self) -> list[int]:
        """The side of a tile's window in the scene, at each scale."""
        return list(dict.fromkeys(round(self.tile / scale) for scale in self.scales))


def mask_regions(pixels: np.ndarray, regions: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Paint over xyxy regions, in a copy. Labelled objects keep their pixels, even inside a region."""
    hidden = np.zeros(pixels.shape[:2], bool)
    for boxes, value in ((regions, True), (labelled, False)):
        if not value and not hidden.any():
            return pixels
        for left, top, right, bottom in np.maximum(boxes, 0).round().astype(int).tolist():
            hidden[top:bottom, left:right] = value
    pixels = pixels.copy()
    pixels[hidden] = _PADDING_GREY
    return pixels


class Tiler:
    """Writes items as tiles with YOLO labels.

    Args:
        tiling: The tiles' size, overlap, scales and encoding.
        names: The class names.
        seed: Of the choice of empty tiles.
        format_dota: Gives the content of each tile's file in labelTxt. Then the devkit's rules hold: every window is
            a tile, and has its position in its name.
    """

    def __init__(
        self, tiling: Tiling, names: Sequence[str], seed: int, format_dota: Callable[[Objects], str] | None = None
    ) -> None:
        self.tiling, self.names, self._seed, self._format_dota = tiling, names, seed, format_dota
        self._decoded: tuple[Path, EightBitReader] | None = None
        self._decode_lock = threading.Lock()

    @contextmanager
    def open_pixels(self, item: Item) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        """A function from an xyxy window of the item to its 8-bit pixels, with the item's `masks` painted over."""
        is_huge = math.prod(item.scene.size) > _HUGE_PIXELS
        boxes = (item.scene.objects or Objects.empty()).xyxy

        def read_window(window: np.ndarray) -> np.ndarray:
            pixels = reader.read((window + item.origin * 2).tolist())
            if len(item.masks):
                touching = [
                    each[((each[:, :2] < window[2:]) & (each[:, 2:] > window[:2])).all(1)] - np.tile(window[:2], 2)
                    for each in (item.masks, boxes)
                ]
                return mask_regions(pixels, *touching)
            return pixels

        with _huge_scene_lock if is_huge else nullcontext(), closing((reader := self._open_reader(item)).reader):
            yield read_window

    def _open_reader(self, item: Item) -> EightBitReader:
        """An image's blocks share its stretch and, since a PNG or JPEG decodes only as a whole, its array."""
        path = item.scene.image
        if not item.is_block:
            return EightBitReader(open_image(path))
        with self._decode_lock:
            if self._decoded and self._decoded[0] == path:
                reader = self._decoded[1]
                return reader if isinstance(reader.reader, ArrayReader) else reader.with_reader(open_image(path))
            self._decoded = None  # frees the previous array first
            self._decoded = path, EightBitReader(open_image(path))
            return self._decoded[1]

    def write_tiles(self, item: Item, transaction: Transaction) -> None:
        tiling, size = self.tiling, item.scene.size
        objects = item.scene.objects or Objects.empty(tiling.oriented)
        keep, left_out = filter_objects(
            objects, {"zero area or crossed corners": objects.areas == 0, "duplicate row": objects.repeated}
        )
        objects = objects[keep]
        labelled = np.zeros(len(objects), bool)
        tiles: list[tuple[Any, ...]] = []
        with self.open_pixels(item) as read_window:
            for side in tiling.sides:
                scale = tiling.tile / side
                windows = compute_window_grid(*size, side, min(round(tiling.overlap_pixels / scale), side - 1))
                shown = clip_to_windows(objects, windows, size, tiling.min_visible, tiling.oriented)
                is_whole = len(windows) == len(tiling.sides) == 1 and not self._format_dota
                for window, (rows, parts) in zip(windows, shown, strict=True):
                    position = (window + item.origin * 2).tolist()
                    name = item.scene.name if is_whole else "{}__{}__{}___{}".format(item.source_name, side, *position)
                    if item.split == "train" and not parts and hash_to_unit_interval(self._seed, name) >= tiling.empty:
                        left_out.append(("empty tile", name))
                        continue
                    pixels = read_window(window)
                    if not (parts or is_whole or self._format_dota or pixels.any()):
                        left_out.append(("tile without data", name))
                        continue
                    labelled[rows] = True
                    self._write_tile(
                        item, transaction, name, *_rescale_tile(pixels, parts, scale), is_whole and scale == 1
                    )
                    tiles.append((name + tiling.suffix, *position, round(scale, 6), len(parts)))
        inside = objects.with_coords(np.clip(objects.xyxy, 0, size * 2)).areas > 0
        unseen = {"outside the image": ~inside & ~labelled, "object too large for any tile (see --scales)": ~labelled}
        left_out += filter_objects(objects, unseen)[1]
        label_counts = [tile[-1] for tile in tiles]
        counts = {
            "tiles": len(tiles),
            "tiles without labels": label_counts.count(0),
            "labels in tiles": sum(label_counts),
        }
        record = describe_image(objects[labelled], size, self.names, item.left_out + left_out)
        transaction.record = record | {"tiles": tiles, "counts": counts}

    def _write_tile(
        self, item: Item, transaction: Transaction, name: str, pixels: np.ndarray, objects: Objects, is_whole: bool
    ) -> None:
        suffix = self.tiling.suffix
        path, image = f"images/{item.split}/{name}{suffix}", item.scene.image
        is_unchanged = is_whole and not (item.is_block or len(item.masks)) and image.suffix.lower() == suffix == ".jpg"
        if is_unchanged and (header := read_header(image)) and header.orientation == 1:
            image.copy(transaction.stage(path))  # encoding it again would lose detail
        else:
            transaction.write(path, encode_image(suffix, pixels, self.tiling.quality))
        if item.scene.objects is not None:
            transaction.write(f"labels/{item.split}/{name}.txt", yolo.format_labels(objects, pixels.shape[1::-1]))
            if self._format_dota:
                transaction.write(f"labelTxt/{item.split}/{name}.txt", self._format_dota(objects))

    @contextmanager
    def prepare_items(
        self,
        destination: Destination,
        items: Sequence[Item],
        tasks: Sequence[Task],
        summary: Summary,
        kind: str,
        worker_count: int | None,
    ) -> Iterator[Transaction]:
        """Run the items' tasks and describe the data set, together with the files that the block stages."""
        tiles = []
        for item, record in zip(items, destination.convert_images(tasks, summary, worker_count), strict=True):
            summary.add_image(item.split, item.scene.name, record)
            tiles += [(file, item.split, item.source_name, *rest) for file, *rest in record["tiles"]]
        shown = [tile for tile in tiles if tile[-1]] or tiles
        images = [destination.path / "images" / split / file for file, split, *_ in shown]
        side = min(self.tiling.sides, key=lambda side: abs(math.log(side / self.tiling.tile)))
        window = min(side, max(map(max, summary.image_sizes)))  # Ultralytics enlarges a smaller image
        about = {"kind": kind, "scenes": "scenes", "tile": self.tiling.tile, "window": window}
        with destination.describe_dataset(summary, images, summary.counts, about) as transaction:
            header = ("tile", "split", "scene", "left", "top", "right", "bottom", "scale", "labels")
            write_csv(transaction.stage("tiles.csv"), header, tiles)
            yield transaction


def _rescale_tile(pixels: np.ndarray, objects: Objects, scale: float) -> tuple[np.ndarray, Objects]:
    if scale == 1:
        return pixels, objects
    before = pixels.shape[1::-1]
    after = [max(round(side * scale), 1) for side in before]
    factors = np.tile(np.divide(after, before), objects.coords.shape[1] // 2)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(pixels, after, interpolation=interpolation), objects.with_coords(objects.coords * factors)

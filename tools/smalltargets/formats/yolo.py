"""YOLO label files and data sets, as Ultralytics lays them out."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from smalltargets.errors import DatasetError, InputError
from smalltargets.files import read_text
from smalltargets.formats.rows import Rows, is_number, split_fields
from smalltargets.io.discovery import is_image, walk_files
from smalltargets.names import name_images
from smalltargets.objects import Objects, Scene, Split, to_name_tuple

_HEADER = r"(class|cls)\w*\W+(x|cx|center)"
_OVERHANG = 0.5  # converters leave boxes that overhang the image; further out, the numbers are pixels


def read_labels(path: Path, size: tuple[int, int], class_count: int | None) -> Objects:
    """Boxes, oriented boxes or polygons, in pixels. A polygon of other than four corners gives its envelope."""
    classes, points, starts = read_points(path, class_count)
    if not len(classes):
        return Objects.empty()
    if (np.diff(starts, append=len(points)) == 4).all():
        return Objects((points * size).reshape(-1, 8), classes)
    low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    return Objects(np.hstack([low * size, high * size]), classes)


def read_points(path: Path, class_count: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's class; all rows' points as fractions, two corners for a box; and the index of each row's first point.

    `class_count=None` accepts any class index.
    """
    rows = Rows(path, _HEADER)
    fields = [split_fields(line) for line in rows.lines]
    if not fields:
        return np.empty(0), np.empty((0, 2)), np.empty(0, int)
    widths = np.array([len(cells) for cells in fields])
    rows.require((widths >= 5) & (widths % 2 == 1), "expected class x y width height, or a polygon")
    classes = rows.parse_numbers([cells[:1] for cells in fields], 1)[:, 0]
    if class_count is None:
        rows.require((classes >= 0) & (classes % 1 == 0), "the class is not a non-negative integer")
    else:
        rows.require(np.isin(classes, np.arange(class_count)), f"the class is not from 0 to {class_count - 1}")
    try:
        points = np.array([cell for cells in fields for cell in cells[1:]], np.float64).reshape(-1, 2)
    except ValueError:
        rows.require([all(map(is_number, cells)) for cells in fields], "a value is not a number")
        raise
    starts = np.cumsum(widths // 2) - widths // 2  # each row's first point
    near = np.logical_and.reduceat((np.abs(points - 0.5) <= 0.5 + _OVERHANG).all(1), starts)
    rows.require(near, "coordinates must be fractions of the image's size, from 0 to 1")
    boxes = starts[widths == 5]
    rows.require((widths != 5) | (points[starts + 1] >= 0).all(1), "the width or height is negative")
    centres, sides = points[boxes], points[boxes + 1]
    points[boxes], points[boxes + 1] = centres - sides / 2, centres + sides / 2
    return classes, points, starts


def format_labels(objects: Objects, size: tuple[int, int]) -> str:
    if objects.oriented:
        values = (objects.corners / size).reshape(-1, 8)
    else:
        low, high = objects.xyxy[:, :2] / size, objects.xyxy[:, 2:] / size
        values = np.hstack([(low + high) / 2, high - low])
    row_format = "%d" + " %.6f" * values.shape[1] + "\n"
    return "".join(row_format % (c, *row) for c, row in zip(objects.classes.tolist(), values.tolist(), strict=True))


def get_label_path(image: Path) -> Path:
    """The image's path with its last `images` directory changed to `labels`."""
    parts = list(image.with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def read_split(sources: str | Path | Sequence[str | Path], names: Sequence[str] | Mapping[int, str]) -> Split:
    """Read image directories or list files. An image without a label file is background, as in Ultralytics."""
    names = to_name_tuple(names)
    paths = [Path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]
    scenes = {
        name: Scene(name, image) for name, image in name_images([i for p in paths for i in list_images(p)]).items()
    }
    if not scenes:
        raise InputError(f"there are no images in {', '.join(map(str, paths))}")
    labels = {name: path for name, scene in scenes.items() if (path := get_label_path(scene.image)).is_file()}
    for name, scene in scenes.items() if labels else ():
        scene.objects = read_labels(labels[name], scene.size, len(names)) if name in labels else Objects.empty()
    return Split("yolo", names, [scenes[name] for name in sorted(scenes)])


def list_images(source: Path) -> Iterator[Path]:
    """The images of a directory or a list file."""
    if source.is_dir():
        yield from filter(is_image, walk_files(source))
        return
    rows = Rows(source, "(?!)")
    for row, line in enumerate(rows.lines):
        listed = Path(line.strip().strip('"').replace("\\", "/"))
        # CVAT's exports start each row with a data/ directory that they do not have.
        candidates = (source.parent / listed, listed, source.parent / listed.as_posix().removeprefix("data/"))
        yield next(filter(Path.is_file, candidates), None) or rows.fail(row, "there is no such image")


def read_data_yaml(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise DatasetError(f"{path} is neither a split's directory nor a data.yaml; if it is a zip, unpack it first")
    text = read_text(path)
    try:
        data = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if isinstance(data, dict) and "names" not in data and data.get("nc") in range(1, 100_000):
        data["names"] = [f"class_{index}" for index in range(int(data["nc"]))]  # as Ultralytics names them
    if not isinstance(data, dict) or not isinstance(data.get("names"), list | dict):
        raise DatasetError(f"{path} has no class names, so it is not a YOLO data set")
    return {"val": data.get("validation")} | data


def resolve_split_sources(path: Path, data: Mapping[str, Any], split: str) -> list[Path]:
    """The directories and list files that the data.yaml at `path` gives for a split."""
    given = Path(str(data.get("path") or ""))
    root = next(filter(Path.is_dir, (path.parent / given, given)), path.parent)
    entries = [str(entry) for entry in (data[split] if isinstance(data[split], list) else [data[split]])]
    # Roboflow's exports say ../valid/images for a directory that is beside the yaml.
    return [root / (entry if (root / entry).exists() else entry.removeprefix("../")) for entry in entries]

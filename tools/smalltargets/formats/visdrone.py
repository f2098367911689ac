"""VisDrone-DET annotation and result files."""

import contextlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from smalltargets.archives import write_submission
from smalltargets.errors import InputError, LabelError
from smalltargets.formats.base import Format
from smalltargets.formats.layout import find_split
from smalltargets.formats.rows import Rows, split_fields
from smalltargets.io.discovery import walk_files
from smalltargets.objects import Objects, Scene, Split, build_class_table, normalize_class_name, to_xyxy

# A class is its category less one, so "others" is 10: it is read, but has no name and is never scored.
NAMES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
OTHERS = 10

log = logging.getLogger(__name__)

_HEADER = r"(bbox.?)?(left|x|xmin|x1)\W+(bbox.?)?(top|y|ymin|y1)\W+(bbox.?)?w(idth)?\W+(bbox.?)?h(eight)?\W+(sc|conf)"
_THOUSANDS = re.compile(r'([^;]*;){0,3}[\s"]*[1-9]\.\d{3}[\s"]*;')


def _read_table(path: Path) -> tuple[Rows, np.ndarray]:
    rows = Rows(path, _HEADER)
    table = None
    if rows.lines:
        with contextlib.suppress(ValueError):  # numpy reads a clean file several times as fast
            table = np.loadtxt(rows.lines, delimiter=",", comments=None, ndmin=2)
    if table is not None and table.shape[1] in (6, 8):
        table = rows.require_bounded(table[:, :6])
    else:
        fields = [split_fields(line) for line in rows.lines]
        expected = "expected left,top,width,height,score,category,truncation,occlusion"
        rows.require([len(cells) in (6, 8) for cells in fields], expected)
        doubtful = "in a file with semicolons, a number like 1.054 may mean 1054: save it with commas"
        rows.require([not _THOUSANDS.match(line) for line in rows.lines], doubtful)
        table = rows.parse_numbers([cells[:6] for cells in fields], 6)
    rows.require((table[:, 2:4] >= 0).all(1), "the width or height is negative")
    rows.require(table[:, 5] % 1 == 0, "the category is not a whole number")
    return rows, table


def read_labels(path: Path) -> tuple[Objects, np.ndarray]:
    """Every object in file order, and the ignored regions as xyxy."""
    rows, table = _read_table(path)
    flags, categories = table[:, 4], table[:, 5]
    rows.require((categories >= 0) & (categories <= OTHERS + 1), "the category is not from 0 to 11")
    rows.require((flags == 0) | (flags == 1), "the score of an annotation must be 0 or 1")
    everything = Objects(to_xyxy(table[:, :4]), categories - 1, ignored=flags == 0)
    return everything[categories > 0], everything.coords[categories == 0]


def read_scene(image: Path, label: Path | None) -> Scene:
    return Scene(image.stem, image, *read_labels(label)) if label else Scene(image.stem, image)


def read_split(directory: Path, split: str = "val") -> Split:
    """The images that have an annotation file, or all of them if none has."""
    raw = find_split(directory, split)
    for key, label in raw.labels.items():
        if key not in raw.images:
            raise InputError(f"{label} has no image in {directory}: VisDrone's protocol needs each image's size")
    scenes = [read_scene(raw.images[key], raw.labels.get(key)) for key in raw.labels or raw.images]
    return Split("visdrone", NAMES, sorted(scenes, key=lambda scene: scene.name))


def read_detections(path: Path) -> Objects:
    """One result file, in file order."""
    rows, table = _read_table(path)
    rows.require((table[:, 5] >= 0) & (table[:, 5] <= OTHERS + 1), "the category is not from 0 to 11")
    return Objects(to_xyxy(table[:, :4]), table[:, 5] - 1, table[:, 4])


def read_results(directory: Path, scenes: Sequence[str]) -> dict[str, Objects]:
    """The result files under a directory, by scene. A scene without a file is absent."""
    known = {name.casefold(): name for name in scenes}
    detections: dict[str, Objects] = {}
    for path in (path for path in walk_files(directory) if path.suffix.lower() == ".txt"):
        name = known.get(path.stem.casefold())
        if name is None:
            raise InputError(f"{path} is for an image that is not in the split being scored")
        if name in detections:
            raise InputError(f"{directory} holds two result files for {name}: keep one")
        detections[name] = read_detections(path)
    if not detections:
        raise InputError(f"{directory} holds no result files (one IMAGE.txt for each image)")
    categories = np.concatenate([objects.classes for objects in detections.values()]) + 1
    if not categories.all() and categories.max() < OTHERS:
        raise LabelError(
            f"{directory} has category 0 and none above 9: VisDrone numbers its classes from 1, pedestrian"
        )
    if unsorted := [name for name, objects in detections.items() if (np.diff(objects.scores) > 0).any()]:
        log.warning(
            "%d result files, such as %s, are not sorted by score: VisDrone's protocol keeps a file's first rows",
            *(len(unsorted), unsorted[0]),
        )
    return detections


def write_results(folder: Path, detections: Mapping[str, Objects], names: Sequence[str] = NAMES) -> Path:
    """Write a submission, with one file for each scene, best score first as the protocol needs.

    Args:
        folder: The directory to write.
        detections: By scene name.
        names: The names that the detections' classes index.

    Returns:
        The zip to upload, beside `folder`.

    Raises:
        InputError: A name is not one of VisDrone's classes.
    """
    categories = build_class_table(names, (*NAMES, "others")) + 1
    if not categories.all():
        raise InputError(f"{names[int(np.argmin(categories))]} is not a VisDrone class")

    def format_scene(objects: Objects) -> str:
        rows = zip(objects.xywh.tolist(), objects.scores.tolist(), categories[objects.classes].tolist(), strict=True)
        text = "".join(f"{x:.2f},{y:.2f},{w:.2f},{h:.2f},{score:.6g},{c},-1,-1\n" for (x, y, w, h), score, c in rows)
        return text or f"1,1,1,1,0,{OTHERS + 1},-1,-1\n"  # an empty file stops the toolkit, which never scores "others"

    return write_submission(
        folder, ((f"{name}.txt", format_scene(predictions.sort_by_score())) for name, predictions in detections.items())
    )


FORMAT = Format(
    lambda directory, run: write_results(directory / "visdrone", run.detections, run.names),
    ("visdrone", "visdrone.zip"),
    lambda names, oriented: set(map(normalize_class_name, names)) <= {*NAMES, "others"},
    lambda directory, split, version, names: read_split(directory, split),
    range(9),
)

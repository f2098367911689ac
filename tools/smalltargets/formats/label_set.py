"""A user's images and labelled shapes, as every label format's reader delivers them."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import cv2
import numpy as np

from smalltargets.errors import DatasetError, LabelError
from smalltargets.formats.layout import SourceFile
from smalltargets.formats.rows import MAX_VALUE
from smalltargets.io.discovery import is_image
from smalltargets.io.images import read_header, read_image_size
from smalltargets.io.pixels import to_upright_points
from smalltargets.names import NameIndex
from smalltargets.objects import Objects, normalize_class_name, to_corners
from smalltargets.split_lists import find_directory_split

IGNORED_CLASS = re.compile(r"don.?t.?care|ignored?(.?regions?)?", re.IGNORECASE)
UPLOAD_PREFIX = re.compile(r"(?<![^/\\])[0-9a-f]{8}(?:-|__)(?=[^/\\]*$)")  # Label Studio adds it to file names
_MASK_DIRECTORY = re.compile(r"segmentation(class|object)|masks?")
_MIN_UPRIGHT_FILL = 0.98  # of its envelope
_MAX_ASPECT_ERROR = 0.01


class Shape(NamedTuple):
    """`points` is x, y, x, y, ...: an upright box's two corners, or an outline. If empty, `defect` says why."""

    name: str
    points: Sequence[float] = ()
    is_rotated_box: bool = False
    is_difficult: bool = False
    is_ignored: bool = False
    defect: str = ""


def create_box(name: str, xyxy: Sequence[float], radians: float = 0, is_difficult: bool = False) -> Shape:
    """A box turned clockwise about its centre, as the image is shown."""
    left, top, right, bottom = xyxy
    if not radians % math.pi:
        return Shape(name, (left, top, right, bottom), False, is_difficult)
    xywhr = np.array([[(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, radians]])
    return Shape(name, to_corners(xywhr).ravel().tolist(), True, is_difficult)


@dataclass
class LabelledImage:
    file: SourceFile
    label_path: Path | None
    size: tuple[int, int]
    shapes: list[Shape]
    split: str | None


@dataclass
class LabelSet:
    """A reader takes `files`, and reports what they hold with `add_image`.

    Attributes:
        class_field: The attribute of vector features that holds their class.
        names: The classes that the labels declare, in their order.
        read_paths: The label files that were read.
        left_out: (name, reason, detail) for what belongs to no image.
    """

    files: Sequence[SourceFile]
    class_field: str = "class"
    names: list[str] = field(default_factory=list)
    images: dict[Path, LabelledImage] = field(default_factory=dict)
    read_paths: set[Path] = field(default_factory=set)
    left_out: list[tuple[str, str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.image_files = [
            file
            for file in self.files
            if is_image(file.path) and not any(map(_MASK_DIRECTORY.fullmatch, file.directories[1:]))
        ]
        self._index = NameIndex((file.relative_stem, file) for file in self.image_files)

    def list_files(self, *suffixes: str) -> list[SourceFile]:
        return [file for file in self.files if file.path.suffix.lower() in suffixes]

    def find_image(self, name: str, label: SourceFile, split: str | None = None) -> SourceFile | None:
        """The image that a label file calls `name`: of several, that of its split and nearest to it."""
        spellings = (name, unquote(name), UPLOAD_PREFIX.sub("", unquote(name)))
        candidates = next(filter(None, map(self._index.find, spellings)), [])
        if len(candidates) < 2:
            return next(iter(candidates), None)
        split = split or find_directory_split(label.directories)
        ranks = [
            (
                name.casefold().endswith(each.path.name.casefold()),
                find_directory_split(each.directories) == split,
                sum(takewhile(bool, map(operator.eq, each.directories, label.directories, strict=False))),
            )
            for each in candidates
        ]
        best = [each for each, rank in zip(candidates, ranks, strict=True) if rank == max(ranks)]
        if best[1:]:
            raise DatasetError(f"{label.path}: {name} may be {best[0].path} or {best[1].path}: rename or remove one")
        return best[0]

    def add_image(
        self,
        file: SourceFile,
        label_path: Path | None,
        shapes: list[Shape],
        stated_size: tuple[float, float] = (0, 0),
        split: str | None = None,
    ) -> None:
        """`stated_size` is the width and height that the shapes refer to; (1, 1) if they are fractions."""
        size = read_image_size(file.path)
        if all(stated_size) and stated_size != size:
            shapes = _fit_shapes(shapes, stated_size, size, file.path, label_path)
        if not all(abs(value) <= MAX_VALUE for shape in shapes for value in shape.points):
            raise LabelError(
                f"{label_path}: a coordinate of {file.path.name} is not finite or is beyond {MAX_VALUE:,.0f}"
            )
        image = LabelledImage(file, label_path, size, shapes, split or find_directory_split(file.directories))
        first = self.images.setdefault(file.path, image)
        if first.shapes != shapes or len({first.split, image.split} - {None}) > 1:
            raise DatasetError(
                f"{first.label_path} and {label_path} give {file.path.name} other labels or splits: keep one"
            )
        first.split = first.split or image.split

    def skip_missing_image(self, name: str, object_count: int) -> None:
        self.left_out += [(name, "labelled image that is missing", "")]
        self.left_out += [(name, "object of a missing image", "")] * object_count

    def iterate_shapes(self) -> Iterable[Shape]:
        return (shape for image in self.images.values() for shape in image.shapes if shape.points)

    def get_class_names(self) -> tuple[str, ...]:
        """The declared classes, then the others in alphabetical order. Spellings of one name are one class."""
        spellings: dict[str, str] = {}
        for name in (*self.names, *sorted({shape.name for shape in self.iterate_shapes()})):
            if name and not IGNORED_CLASS.fullmatch(name):
                spellings.setdefault(normalize_class_name(name), name)
        return tuple(spellings.values())

    def has_rotated_boxes(self) -> bool:
        """Whether a box states a rotation, or most shapes have four corners and some of those are not upright."""
        shapes = list(self.iterate_shapes())
        quads = Objects(corners := [s.points for s in shapes if len(s.points) == 8], np.zeros(len(corners)))
        is_turned = quads.areas < _MIN_UPRIGHT_FILL * quads.xywh[:, 2:].prod(1)
        outline_count = sum(len(shape.points) > 4 for shape in shapes)
        return any(shape.is_rotated_box for shape in shapes) or (
            2 * len(quads) > outline_count and bool(is_turned.any())
        )


def to_coords(points: Sequence[float], is_oriented: bool) -> Sequence[float]:
    """A shape's upright envelope, or its four corners: for a polygon, those of the smallest rectangle around it."""
    if is_oriented and len(points) > 4:
        outline = np.reshape(points, (-1, 2))
        centred = (outline - outline[0]).astype(np.float32)  # float32 would round a position in a large raster
        if len(points) == 8 and cv2.isContourConvex(centred):
            return points
        return (cv2.boxPoints(cv2.minAreaRect(centred)) + outline[0]).ravel().tolist()
    left, top, right, bottom = min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
    return (left, top, right, top, right, bottom, left, bottom) if is_oriented else (left, top, right, bottom)


def _fit_shapes(
    shapes: list[Shape], stated: tuple[float, float], size: tuple[int, int], image: Path, label: Path | None
) -> list[Shape]:
    """Labels may be of a resized copy, or of the pixels as stored, before their EXIF rotation."""
    orientation, (width, height) = 1, size
    if (header := read_header(image)) and stated == header.stored_size:
        orientation, (width, height) = header.orientation, header.stored_size
    scale = width / stated[0], height / stated[1]
    if stated != (1, 1) and abs(scale[0] / scale[1] - 1) > _MAX_ASPECT_ERROR + 1 / min(size):
        raise LabelError(f"{label} is for a {stated[0]:g}x{stated[1]:g} image, but {image} is {size[0]}x{size[1]}")
    points = to_upright_points(np.reshape([v for s in shapes for v in s.points], (-1, 2)) * scale, orientation, size)
    values = iter(points.ravel().tolist())
    return [shape._replace(points=[next(values) for _ in shape.points]) for shape in shapes]

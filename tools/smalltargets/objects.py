"""Labelled or detected objects, the scenes that hold them, and splits of scenes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from smalltargets.errors import InputError
from smalltargets.io.images import read_image_size


class Objects:
    """One image's ground truth or detections, in pixels.

    `coords` is (N, 4) upright boxes as xyxy, or (N, 8) or (N, 4, 2) corners. `difficult` is DOTA's flag and
    `ignored` is VisDrone's.
    """

    def __init__(
        self,
        coords: ArrayLike,
        classes: ArrayLike,
        scores: ArrayLike | None = None,
        difficult: ArrayLike | None = None,
        ignored: ArrayLike | None = None,
    ) -> None:
        self.coords = np.asarray(coords, np.float64)
        if self.coords.shape[1:] == (4, 2):
            self.coords = self.coords.reshape(-1, 8)
        elif self.coords.shape == (0,):
            self.coords = self.coords.reshape(0, 4)
        if self.coords.shape[1:] not in ((4,), (8,)):
            raise InputError(f"coordinates must be (N, 4), (N, 8) or (N, 4, 2), not {self.coords.shape}")
        count = len(self.coords)
        self.classes = np.asarray(classes, np.int64)
        self.scores = np.ones(count) if scores is None else np.asarray(scores, np.float64)
        self.difficult = np.zeros(count, bool) if difficult is None else np.asarray(difficult, bool)
        self.ignored = np.zeros(count, bool) if ignored is None else np.asarray(ignored, bool)
        if any(column.shape != (count,) for column in self._get_columns()[1:]):
            raise InputError(f"{count} boxes need {count} classes, scores and flags")

    @classmethod
    def empty(cls, oriented: bool = False) -> Self:
        return cls(np.zeros((0, 8 if oriented else 4)), [])

    @classmethod
    def concatenate(cls, parts: Sequence[Objects]) -> Self:
        """Join parts in order. If any is oriented, so is the result."""
        if not parts:
            return cls.empty()
        if any(part.oriented for part in parts):
            parts = [part if part.oriented else part.with_coords(part.corners) for part in parts]
        return cls(*(np.concatenate(column) for column in zip(*(part._get_columns() for part in parts), strict=True)))

    def _get_columns(self) -> tuple[np.ndarray, ...]:
        return self.coords, self.classes, self.scores, self.difficult, self.ignored

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(column[rows] for column in self._get_columns()))

    def __repr__(self) -> str:
        return f"Objects({len(self)} {'oriented' if self.oriented else 'upright'})"

    def with_coords(self, coords: ArrayLike) -> Self:
        return type(self)(coords, *self._get_columns()[1:])

    def sort_by_score(self) -> Self:
        return self[np.argsort(-self.scores, kind="stable")]

    def group_by_scene(self, owners: np.ndarray, scenes: Sequence[str]) -> dict[str, Self]:
        """Part the rows among scenes, keeping their order. `owners` indexes into `scenes`."""
        order = np.argsort(owners, kind="stable")
        parts = np.split(order, np.searchsorted(owners[order], np.arange(1, len(scenes))))
        return {scene: self[rows] for scene, rows in zip(scenes, parts, strict=True)}

    @property
    def oriented(self) -> bool:
        return self.coords.shape[1] == 8

    @property
    def corners(self) -> np.ndarray:
        return (self.coords if self.oriented else self.coords[:, [0, 1, 2, 1, 2, 3, 0, 3]]).reshape(-1, 4, 2)

    @property
    def xyxy(self) -> np.ndarray:
        """Upright envelopes."""
        return np.hstack([self.corners.min(1), self.corners.max(1)]) if self.oriented else self.coords

    @property
    def xywh(self) -> np.ndarray:
        return to_xywh(self.xyxy)

    @property
    def areas(self) -> np.ndarray:
        return np.abs(compute_signed_areas(self.corners))

    @property
    def repeated(self) -> np.ndarray:
        """Which rows repeat an earlier row's class and coordinates."""
        first: dict[bytes, int] = {}
        rows = np.column_stack([self.coords, self.classes, self.ignored])
        return np.array([first.setdefault(row.tobytes(), index) != index for index, row in enumerate(rows)], bool)


def compute_signed_areas(corners: np.ndarray) -> np.ndarray:
    """Of (N, 4, 2) quadrilaterals: half the cross product of the diagonals."""
    first, second = corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]
    return (first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]) / 2


def to_corners(xywhr: np.ndarray) -> np.ndarray:
    """(N, 4, 2) corners of rectangles given as centre, size and angle in radians."""
    cos, sin = np.cos(xywhr[:, 4]), np.sin(xywhr[:, 4])
    along = np.stack([cos, sin], 1) * xywhr[:, 2:3] / 2
    across = np.stack([-sin, cos], 1) * xywhr[:, 3:4] / 2
    return xywhr[:, None, :2] + np.stack([-along - across, along - across, along + across, across - along], 1)


def to_xywh(xyxy: np.ndarray) -> np.ndarray:
    # The rounding undoes the error of (x + w) - x, so a width read as 2.5 is 2.5 again.
    return np.hstack([xyxy[:, :2], np.round(xyxy[:, 2:] - xyxy[:, :2], 9)])


def to_xyxy(xywh: np.ndarray) -> np.ndarray:
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


@dataclass
class Scene:
    """A whole image. `objects` is None if it is unlabelled; `regions` are VisDrone's ignored regions as xyxy."""

    name: str
    image: Path
    objects: Objects | None = None
    regions: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))

    @cached_property
    def size(self) -> tuple[int, int]:
        """Width and height as the image is shown, from its header."""
        return read_image_size(self.image)


@dataclass
class Split:
    """Scenes in name order. `kind` is "visdrone", "dota" or "yolo"; classes index into `names`."""

    kind: str
    names: tuple[str, ...]
    scenes: list[Scene]

    @property
    def oriented(self) -> bool:
        return any(scene.objects is not None and scene.objects.oriented for scene in self.scenes)

    def adopt(self, objects: Objects, names: Sequence[str] | Mapping[int, str]) -> Objects:
        """Renumber objects whose classes index into `names`. Classes that this split lacks are dropped.

        Raises:
            InputError: No name is one of the split's, or one differs from the split's only by its spelling.
        """
        classes = build_class_table(names, self.names)[objects.classes]
        renumbered = Objects(objects.coords, classes, objects.scores, objects.difficult, objects.ignored)
        return renumbered[classes >= 0]


def normalize_class_name(name: str) -> str:
    """The spelling that "Small Vehicle", "small_vehicle" and "small-vehicle" share."""
    return re.sub(r"[\s_]+", "-", name.strip().lower())


def to_name_tuple(names: Sequence[str] | Mapping[int, str]) -> tuple[str, ...]:
    """Class names in order, from either form that Ultralytics uses."""
    if isinstance(names, Mapping):
        numbered = {str(number): str(name) for number, name in names.items()}
        if numbered.keys() != set(map(str, range(len(names)))):
            raise InputError(f"class names must be numbered from 0 to {len(names) - 1}")
        return tuple(numbered[str(number)] for number in range(len(names)))
    return tuple(map(str, names))


def build_class_table(source: Sequence[str] | Mapping[int, str], target: Sequence[str]) -> np.ndarray:
    """For each source class, its number among the target's, or -1."""
    source = to_name_tuple(source)
    if source == tuple(target):
        return np.arange(len(source))
    numbers = {normalize_class_name(name): number for number, name in enumerate(target)}
    table = np.array([numbers.get(normalize_class_name(name), -1) for name in source], np.int64)
    unmatched = numbers.keys() - set(map(normalize_class_name, source))
    for name in (name for name, number in zip(source, table, strict=True) if number < 0):
        for similar in get_close_matches(normalize_class_name(name), unmatched, 1, cutoff=0.85):
            raise InputError(f"the model's class {name!r} is spelled {similar!r} in the data: rename one of them")
    if not (table >= 0).any():
        raise InputError(f"none of the classes {', '.join(source[:5])}, ... is among {', '.join(target)}")
    return table

"""The steps that preparing VisDrone and DOTA have in common."""

import filecmp
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from smalltargets.errors import DatasetError, InputError
from smalltargets.files import escape_name
from smalltargets.formats.layout import UNNAMED, LabelChoice, find_splits
from smalltargets.io.discovery import find_sidecars
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.runner import Task
from smalltargets.objects import Objects, Scene
from smalltargets.prepare.destination import Destination
from smalltargets.prepare.source import gather_files
from smalltargets.prepare.splits import Splitting
from smalltargets.prepare.summary import Summary
from smalltargets.split_lists import SPLITS
from smalltargets.splits import group_by_pattern

_ERRORS_SHOWN = 10


@dataclass
class Item:
    """A scene, its label file and the split that it goes to.

    Attributes:
        parent: For a block, the whole image's scene, in which the block starts at `origin`.
        masks: xyxy regions to paint over.
        left_out: (reason, detail) for the objects that the scene no longer holds.
    """

    split: str
    scene: Scene
    label: Path | None
    parent: Scene | None = None
    origin: tuple[int, int] = (0, 0)
    masks: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    left_out: list[tuple[str, str]] = field(default_factory=list)

    @property
    def is_block(self) -> bool:
        return self.parent is not None

    @property
    def source_name(self) -> str:
        return (self.parent or self.scene).name

    def create_task(self, convert: Callable[[Item, Transaction], None], settings: object = None) -> Task:
        inputs = [self.scene.image, self.label] if self.label else [self.scene.image]
        return Task(
            f"{self.split}/{self.scene.name}", inputs, lambda transaction, _: convert(self, transaction), settings
        )

    def copy_image(self, transaction: Transaction) -> None:
        stem = self.scene.image.stem
        for path in (self.scene.image, *find_sidecars(self.scene.image)):
            is_renamed = path.name.startswith(stem) and escape_name(stem) != self.scene.name
            name = self.scene.name + path.name.removeprefix(stem) if is_renamed else path.name
            path.copy(transaction.stage(f"scenes/{self.split}/images/{name}"))

    def copy_scene(self, transaction: Transaction, label_directory: str) -> None:
        """Keep the whole image and its raw labels, laid out as published, for whole-scene scoring."""
        self.copy_image(transaction)
        if self.label:
            self.label.copy(transaction.stage(f"scenes/{self.split}/{label_directory}/{self.scene.name}.txt"))


def plan_items(
    source: Path,
    destination: Destination,
    read: Callable[[Path, Path | None], Scene],
    splitting: Splitting,
    sequence_pattern: str,
    summary: Summary,
    choose_labels: LabelChoice = list,
) -> list[Item]:
    """Read every label file, before anything is written, and give each scene its split."""
    files = gather_files(source, destination.scratch_directory)
    raw_splits = find_splits(files, choose_labels)
    image_names = {image.name for raw in raw_splits.values() for image in raw.images.values()}
    summary.add_unread_files(file.path for file in files if file.path.name not in image_names)
    items, errors = [], []
    for split, raw in raw_splits.items():
        for key in sorted(raw.labels.keys() - raw.images.keys()):
            summary.left_out.append((split, raw.labels[key].stem, "label file without an image", ""))
        unlabelled = not raw.labels and split not in ("train", "val")
        for key, image in raw.images.items():
            if key not in raw.labels and not unlabelled:  # training on it as background would teach misses
                summary.left_out.append((split, image.stem, "image without a label file", ""))
                continue
            try:
                items.append(Item(split, read(image, raw.labels.get(key)), raw.labels.get(key)))
            except InputError as error:
                errors.append(str(error))
    if errors:
        more = [f"and {len(errors) - _ERRORS_SHOWN} more files"] if errors[_ERRORS_SHOWN:] else []
        raise InputError("\n".join(errors[:_ERRORS_SHOWN] + more))
    if not items:
        unread = "".join(f"; {name} is a {reason}" for _, name, reason, _ in summary.left_out[:1] if "format" in reason)
        unread += " (see `smalltargets prepare --help` for COCO, VOC, YOLO and vector labels)" * bool(unread)
        raise DatasetError(f"the source has no images with label files, and no unlabelled test images{unread}")

    pool = [item for item in items if item.label and (splitting.requested or item.split == UNNAMED)]
    _check_names(items, pool)
    if pool or splitting.requested:
        pattern = sequence_pattern if splitting.sequence is None else splitting.sequence
        sequences = group_by_pattern((item.scene.name for item in pool), pattern)
        assigned = splitting.assign(sequences, destination.get_previous_splits())
        if not splitting.requested:
            summary.notes.append(
                "no directory name gave a split, so the images were split 6:2:2; see --ratio and --lists"
            )
        for item in pool:
            if item.scene.name not in assigned:
                summary.left_out.append((item.split, item.scene.name, "image in no list", ""))
            item.split = assigned.get(item.scene.name, "")
    labelled_test = any(item.label and item.split == "test" for item in items)
    for item in items:
        if item.split == UNNAMED or (item.split == "test" and not item.label):
            item.split = "test-unlabelled" if labelled_test else "test"
    return sort_items(items)


def sort_items(items: Sequence[Item]) -> list[Item]:
    """Those that have a split, by split and name."""
    order = {split: index for index, split in enumerate(SPLITS)}
    return sorted((i for i in items if i.split), key=lambda i: (order.get(i.split, 3), i.split, i.scene.name))


def _check_names(items: Sequence[Item], pool: Sequence[Item]) -> None:
    """Splits may reuse a name for different images, unless they are about to be pooled."""
    pooled = set(map(id, pool))
    seen: dict[str, Item] = {}
    for item in items:
        first = seen.setdefault(item.scene.name.casefold(), item)
        if first is item:
            continue
        both = f"{first.scene.image} and {item.scene.image}"
        if filecmp.cmp(first.scene.image, item.scene.image, shallow=False):
            raise InputError(f"{both} are one image in two splits: remove it from one")
        if {id(first), id(item)} & pooled or UNNAMED in (first.split, item.split):
            raise InputError(f"{both} have the same name, so they cannot be split anew: rename one")


def filter_objects(objects: Objects, reasons: Mapping[str, np.ndarray]) -> tuple[np.ndarray, list[tuple[str, str]]]:
    """Which objects to keep, and (reason, detail) for each of the others, under the first reason that holds."""
    keep = np.ones(len(objects), bool)
    left_out = []
    for reason, holds in reasons.items():
        left_out += [(reason, format_box(box)) for box in objects.xyxy[holds & keep]]
        keep &= ~holds
    return keep, left_out


def format_box(xyxy: Iterable[float]) -> str:
    return "from ({:g}, {:g}) to ({:g}, {:g})".format(*xyxy)

"""Infrared data sets as published: SIRST, IRSTD-1k, NUDT-SIRST, or any directory of images and masks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from smalltargets.errors import DatasetError, LabelError
from smalltargets.files import escape_name
from smalltargets.io.discovery import is_image, walk_files
from smalltargets.io.images import read_image
from smalltargets.io.masks import read_mask, resize_mask
from smalltargets.io.palettes import convert_to_intensity
from smalltargets.jobs.journal import read_result_names, require_finished_preparation
from smalltargets.names import Key, to_key
from smalltargets.split_lists import SPLITS, assign_from_lists, find_directory_split, find_split_lists

log = logging.getLogger(__name__)

_IMAGE_DIRECTORIES = ("images", "irstd1k_img", "image", "imgs", "img")
_MASK_DIRECTORIES = ("masks", "irstd1k_label", "mask", "labels", "label")
_ASPECT_TOLERANCE = 0.02

Layout = list[tuple[Path, Path]]  # an image and a mask directory: one pair, or a pair for each split


@dataclass(frozen=True)
class Sample:
    name: str
    image: Path
    mask: Path


@dataclass(frozen=True)
class InfraredSet:
    """`splits` has any of train, val and test. Without declared splits, every sample is in train."""

    splits: dict[str, list[Sample]]
    has_splits: bool
    samples: dict[str, Sample]  # listed or not
    unpaired: dict[Path, str]  # the images and masks that lack the other, and the reason


def find_dataset(directory: Path) -> InfraredSet:
    """Pair the images and masks under `directory`, and read its splits.

    Raises:
        DatasetError: There is no such layout, its preparation is unfinished, or a training image has no mask.
    """
    require_finished_preparation(directory)
    return read_layout(directory, find_layout(directory))


def read_layout(directory: Path, layout: Layout) -> InfraredSet:
    if not layout:
        raise DatasetError(
            f"{directory} has no images/ and masks/ directories (or IRSTD1k_Img/ and IRSTD1k_Label/) with images"
        )
    images: dict[Key, tuple[str, Path]] = {}
    masks: dict[Key, tuple[str, Path]] = {}
    for image_directory, mask_directory in layout:
        prefix = f"{image_directory.parent.name}/" if layout[1:] else ""
        images |= index_by_name(image_directory, prefix)
        masks |= index_by_name(mask_directory, prefix)
    samples = {name: Sample(name, path, masks[key][1]) for key, (name, path) in images.items() if key in masks}
    unpaired = {path: "image without a mask" for key, (_, path) in images.items() if key not in masks}
    unpaired |= {path: "mask without an image" for key, (_, path) in masks.items() if key not in images}

    names, root = [name for name, _ in images.values()], layout[0][0].parents[len(layout) > 1]
    files = [path for path in walk_files(directory) if not is_image(path)]
    lists = find_split_lists(root, (path for path in files if path.is_relative_to(root)))
    lists = lists or find_split_lists(directory, files)
    assigned = assign_from_lists(lists, names) if lists else _assign_by_directory(names)
    splits: dict[str, list[Sample]] = {}
    for name, split in (assigned or dict.fromkeys(names, "train")).items():
        if name not in samples:
            raise DatasetError(f"{lists.get(split, root)}: {name} has no mask in {layout[0][1]}")
        splits.setdefault(split, []).append(samples[name])
    return InfraredSet({split: splits[split] for split in SPLITS if split in splits}, bool(assigned), samples, unpaired)


def index_by_name(directory: Path, prefix: str = "") -> dict[Key, tuple[str, Path]]:
    """The name and path of each image under a directory. Keys lack SIRST's `_pixels0` ending."""
    index: dict[Key, tuple[str, Path]] = {}
    depth = len(directory.parts)
    for path in filter(is_image, walk_files(directory)):
        name = escape_name(prefix + "/".join((*path.parts[depth:-1], path.stem)))
        if (first := index.setdefault(to_key(name.removesuffix("_pixels0")), (name, path))[1]) != path:
            raise DatasetError(f"{first} and {path.name} have the same name: keep one")
    return index


def read_sample(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The grey image at its own bit depth, and its boolean mask at the same size."""
    image, mask = convert_to_intensity(read_image(sample.image)), read_mask(sample.mask)
    if mask.shape != image.shape:
        sizes = f"its mask is {mask.shape[1]}x{mask.shape[0]} and its image {image.shape[1]}x{image.shape[0]}"
        if not has_same_aspect(mask.shape, image.shape):
            raise LabelError(f"{sample.name}: {sizes}, another aspect ratio, so they cannot show the same view")
        log.warning("%s: %s; the mask is resized", sample.name, sizes)
        mask = resize_mask(mask, image.shape)
    return image, mask


def has_same_aspect(first_hw: tuple[int, ...], second_hw: tuple[int, ...]) -> bool:
    return abs(first_hw[0] * second_hw[1] / (first_hw[1] * second_hw[0]) - 1) <= _ASPECT_TOLERANCE


def find_layout(directory: Path) -> Layout:
    """Empty if there are no masks."""
    if not directory.is_dir():
        raise DatasetError(f"{directory} is not a directory")
    # An unpacked archive often wraps the data in a directory or two.
    for roots in ([directory], directory.glob("*/"), directory.glob("*/*/")):
        layout = [
            (images, masks)
            for root in sorted(roots)
            if (images := _find_child_directory(root, _IMAGE_DIRECTORIES))
            and (masks := _find_child_directory(root, _MASK_DIRECTORIES))
        ]
        parents = [images.parent for images, _ in layout]
        if layout[1:] and not all(find_directory_split([p.name]) and p.parent == parents[0].parent for p in parents):
            raise DatasetError(f"{directory} holds several data sets; name one of: {', '.join(map(str, parents))}")
        if layout:
            return layout
    return []


def _find_child_directory(root: Path, names: tuple[str, ...]) -> Path | None:
    result_names = read_result_names(root)
    children = {path.name.lower(): path for path in root.glob("*/") if path.name not in result_names}
    return next(
        (children[name] for name in names if name in children and any(map(is_image, walk_files(children[name])))), None
    )


def _assign_by_directory(names: Sequence[str]) -> dict[str, str]:
    assigned = {name: split for name in names if (split := find_directory_split(name.split("/")[:-1]))}
    if assigned and (name := next((name for name in names if name not in assigned), None)):
        raise DatasetError(f"{name} is in no split, but other images are: move it into a train, val or test directory")
    return assigned

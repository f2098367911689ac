"""The splits of a user's own data: those that it declares, or else whole sequences and spatial blocks by ratio."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from smalltargets.errors import DatasetError
from smalltargets.formats.label_set import UPLOAD_PREFIX, LabelSet
from smalltargets.io.photos import is_geotagged
from smalltargets.objects import Objects
from smalltargets.prepare.aerial import Item
from smalltargets.prepare.blocks import MIN_SIDE, find_regions
from smalltargets.prepare.splits import Splitting
from smalltargets.prepare.summary import Summary
from smalltargets.split_lists import assign_from_lists, find_split_lists
from smalltargets.splits import assign_by_ratio

DEFAULT_WEIGHTS = {"train": 8.0, "val": 2.0}
_COPY_SUFFIX = re.compile(r"(_(jpe?g|png|tiff?|bmp|webp))?\.rf\.\w+$", re.IGNORECASE)  # of Roboflow's augmented copies
_MIN_BLOCK_SIDE = 640
_MAX_WHOLE_FRACTION = 0.3  # of all pixels and objects, for an image that is not cut


def split_items(
    items: Sequence[Item],
    labels: LabelSet,
    splitting: Splitting,
    tile: int | None,
    previous: Mapping[str, str],
    summary: Summary,
) -> list[Item]:
    """The items with their splits, some of them replaced by their blocks. `previous` has an earlier run's, by name."""
    stems = {item.scene.image: labels.images[item.scene.image].file.relative_stem for item in items}
    if not splitting.requested and not {"train", "val"} <= {item.split for item in items}:
        _apply_own_lists(items, stems, labels)
    declared = {item.split for item in items}
    if not splitting.requested and {"train", "val"} <= declared:
        return _drop_unassigned(items, summary)
    if splitting.lists:
        assigned = splitting.assign({stem: [stem] for stem in stems.values()}, {})
        for item in items:
            item.split = assigned.get(stems[item.scene.image], "")
        return _drop_unassigned(items, summary)
    weights = splitting.weights if splitting.ratio else DEFAULT_WEIGHTS
    keeps_test = not splitting.ratio and "test" in declared and len(declared) > 1
    kept = [item for item in items if keeps_test and item.split == "test"]
    pool = [item for item in items if not (keeps_test and item.split == "test")]
    if not splitting.ratio:
        summary.notes.append("the source has no train and val splits, so it was split 8:2; see --ratio and --lists")
    pool = _assign_pool(pool, stems, splitting, weights, tile, previous, summary)
    if missing := [split for split, weight in weights.items() if weight and all(each.split != split for each in pool)]:
        raise DatasetError(
            f"there are too few images, sequences or labelled areas for a {missing[0]} split: label more"
        )
    for split in (split for split, weight in weights.items() if weight):
        if not _count_objects([item for item in pool if item.split == split]):
            summary.notes.append(f"the {split} split has no objects: label more, or try another --seed")
    return kept + pool


def _apply_own_lists(items: Sequence[Item], stems: Mapping[Path, str], labels: LabelSet) -> None:
    """Lists count if they name more than one split. CVAT writes a train.txt of everything."""
    files = [file for file in labels.list_files(".txt") if file.path not in labels.read_paths]
    names = {file.path.stem.lower() for file in files}
    files = [file for file in files if file.path.stem.lower() != "trainval" or not {"train", "val"} <= names]
    files = [file for file in files if "main" in file.directories] or files  # VOC has lists for other tasks too
    if not files:
        return
    top = min(files, key=lambda file: len(file.directories)).path.parent
    lists = find_split_lists(top, (file.path for file in files if file.path.is_relative_to(top)))
    if len(lists) > 1:
        missing = (name for name, reason, _ in labels.left_out if reason.endswith("missing"))
        assigned = assign_from_lists(lists, {*(file.relative_stem for file in labels.image_files), *missing})
        for item in items:
            item.split = assigned.get(stems[item.scene.image], "")


def _drop_unassigned(items: Sequence[Item], summary: Summary) -> list[Item]:
    for item in (item for item in items if not item.split):
        summary.left_out.append(("", item.scene.name, "image in no list or split", ""))
        object_count = len(item.scene.objects or ()) + len(item.left_out)
        summary.left_out += [("", item.scene.name, "object of an image in no list or split", "")] * object_count
    return [item for item in items if item.split]


def _assign_pool(
    pool: Sequence[Item],
    stems: Mapping[Path, str],
    splitting: Splitting,
    weights: Mapping[str, float],
    tile: int | None,
    previous: Mapping[str, str],
    summary: Summary,
) -> list[Item]:
    groups, blocks = _group_or_cut(pool, tile, sum(map(bool, weights.values())), summary)
    units = defaultdict[str, list[Item]](list)  # items that must share a split
    for group in groups:
        units[UPLOAD_PREFIX.sub("", _COPY_SUFFIX.sub("", stems[group[0].scene.image]))] += group
    cells = defaultdict(list)
    for cell, block in blocks:
        cells[cell].append(block)
    pinned = {
        key: previous[item.scene.name]
        for key, members in (units | cells).items()
        for item in members
        if item.scene.name in previous
    }
    assigned = {}
    if units:
        images = {key: members[0].scene.image for key, members in units.items()}
        is_ordered = all("frame" in key.lower() for key in images) or is_geotagged(next(iter(images.values())))
        assigned = splitting.assign_images(images, weights, pinned, summary.notes, is_ordered)
    for has_objects in (True, False):  # apart, so that every split gets objects
        keys = [key for key, members in cells.items() if any(item.scene.objects for item in members) == has_objects]
        assigned |= assign_by_ratio({key: [key] for key in keys}, weights, splitting.seed, pinned)
    for key, members in (units | cells).items():
        for item in members:
            item.split = assigned[key]
    return [item for members in (units | cells).values() for item in members]


def _group_or_cut(
    pool: Sequence[Item], tile: int | None, split_count: int, summary: Summary
) -> tuple[list[Sequence[Item]], list[tuple[str, Item]]]:
    """Groups of whole images; and the blocks, with their cells, of regions that are too large a part of the pool."""
    regions, min_side = find_regions(pool), tile or _MIN_BLOCK_SIDE
    pixel_total, object_total = sum(region.pixel_count for region in regions), _count_objects(pool)
    groups, blocks = [], []
    for region in regions:
        fractions = region.pixel_count / pixel_total, _count_objects(region.items) / max(object_total, 1)
        is_dominant = min(fractions) > _MAX_WHOLE_FRACTION
        if len(regions) >= split_count and not (is_dominant and region.size.max() >= 2 * min_side):
            groups.append(region.items)
            continue
        side = region.get_block_side(min_side)
        while True:
            parts = region.cut_blocks(side)
            if len({cell for cell, block in parts if block.scene.objects}) >= split_count or side < 4 * MIN_SIDE:
                break
            side = side * 3 // 4
        blocks += _drop_unlabelled_area(parts, summary)
        summary.notes.append(f"{region.items[0].scene.name} was split by blocks of {side} px or more")
    return groups, blocks


def _count_objects(items: Sequence[Item]) -> int:
    return sum(len(item.scene.objects or ()) for item in items)


def _drop_unlabelled_area(blocks: Sequence[tuple[str, Item]], summary: Summary) -> list[tuple[str, Item]]:
    """Often only a part of a raster is labelled. Training on the rest as background would teach misses."""
    extents: dict[Path, np.ndarray] = {}
    kept = []
    for cell, block in blocks:
        if (path := block.scene.image) not in extents:
            boxes = ((block.parent and block.parent.objects) or Objects.empty()).xyxy
            extents[path] = np.array([boxes[:, :2].min(0, initial=np.inf), boxes[:, 2:].max(0, initial=-np.inf)])
        low, high = extents[path]
        if block.left_out or ((low < np.add(block.origin, block.scene.size)) & (high > block.origin)).all():
            kept.append((cell, block))
        else:
            summary.left_out.append(("", block.scene.name, "image block outside the labelled area", ""))
    return kept

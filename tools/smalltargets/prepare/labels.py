"""A user's own images and labels, in any registered format, as tiles for Ultralytics."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Unpack

import numpy as np

from smalltargets.errors import DatasetError, OptionError
from smalltargets.formats import yolo
from smalltargets.formats.label_set import IGNORED_CLASS, LabelledImage, LabelSet, to_coords
from smalltargets.formats.registry import FORMATS
from smalltargets.io.images import encode_image
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.runner import Task
from smalltargets.names import name_images
from smalltargets.objects import Objects, Scene, normalize_class_name
from smalltargets.prepare.aerial import Item, format_box, sort_items
from smalltargets.prepare.destination import Destination
from smalltargets.prepare.labels_split import split_items
from smalltargets.prepare.source import gather_files
from smalltargets.prepare.splits import Splitting
from smalltargets.prepare.summary import Summary
from smalltargets.prepare.tiles import MAX_TILE, Tiler, Tiling, TilingOptions

_NETWORK_SIDE = 640  # Ultralytics' default imgsz
_MIN_OBJECT_SIDE = 12  # at the network's input
_MIN_TILE, _MAX_CHOSEN_TILE, _WHOLE_IMAGE_MARGIN = 320, 4096, 1.25


def prepare_labels(
    kind: str,
    source: Path,
    directory: Path,
    splitting: Splitting | None = None,
    classes: Sequence[str] = (),
    class_field: str = "class",
    workers: int | None = None,
    overwrite: bool = False,
    **tiling: Unpack[TilingOptions],
) -> Summary:
    """Prepare labelled images. The other arguments, the result and the errors are those of `prepare_dota`.

    Args:
        kind: "coco", "voc", "yolo" or "vector".
        classes: The classes to keep, in order; for YOLO labels without a file of names, their names.
        class_field: The attribute of vector features that holds their class.
        **tiling: Fields of `Tiling`. `tile`, `overlap` and `oriented` follow from the labels unless given, and
            `tile=0` keeps images whole.
    """
    if not (kind in FORMATS and (read_label_set := FORMATS[kind].read_label_set)):
        raise OptionError(
            f"kind={kind}: expected one of {', '.join(k for k, f in FORMATS.items() if f.read_label_set)}"
        )
    Tiling(**{"overlap": 0, **tiling, "tile": tiling.get("tile") or MAX_TILE})  # type: ignore[arg-type]
    splitting = splitting or Splitting()
    settings = {"kind": kind, "classes": classes, "class_field": class_field, **asdict(splitting)}
    settings |= {key: tiling.get(key, "default") for key in TilingOptions.__annotations__}
    with Destination(directory, source, settings, overwrite) as destination:
        labels = LabelSet(gather_files(source, destination.scratch_directory), class_field, list(classes))
        read_label_set(labels)
        summary = Summary(_choose_classes(labels, classes, kind, source))
        _report_unused_files(labels, summary)
        is_oriented = tiling["oriented"] if "oriented" in tiling else labels.has_rotated_boxes()
        indices = {normalize_class_name(name): index for index, name in enumerate(summary.names)}
        items = [
            _create_item(name, labels.images[path], indices, is_oriented)
            for name, path in name_images(list(labels.images)).items()
        ]
        previous = destination.get_previous_splits()
        items = sort_items(split_items(items, labels, splitting, tiling.get("tile"), previous, summary))
        for item in items:
            if item.split == "train":
                item.masks = np.vstack([item.masks, item.scene.regions])
        tiler = Tiler(_choose_tiling(items, tiling, is_oriented, summary), summary.names, splitting.seed)
        is_tiled = any(max(item.scene.size) > min(tiler.tiling.sides) for item in items)
        tasks = [_create_task(item, tiler, is_tiled) for item in items]
        model = "aclc-obb.yaml" if is_oriented else "aclc-p2.yaml"
        summary.notes.append(f"the labels are {'oriented' if is_oriented else 'upright'} boxes, which suit {model}")
        with tiler.prepare_items(destination, items, tasks, summary, kind, workers):
            return summary


def _choose_classes(labels: LabelSet, classes: Sequence[str], kind: str, source: Path) -> tuple[str, ...]:
    if not labels.images:
        missing = [name for name, reason, _ in labels.left_out if reason.endswith("missing")]
        cause = f"the images that they name, such as {missing[0]}, are missing" if missing else "it has no such labels"
        raise DatasetError(f"{source} cannot be prepared as {kind} ({FORMATS[kind].description}): {cause}")
    used = {normalize_class_name(shape.name) for shape in labels.iterate_shapes()}
    names = tuple(classes) or labels.get_class_names()
    if len(set(map(normalize_class_name, names))) < len(names):
        raise OptionError(f"--classes {','.join(classes)} repeats a class")
    if not used & set(map(normalize_class_name, names)):
        found = f"; the labels have {', '.join(sorted(used)[:20])}" if any(used) else ""
        raise DatasetError(
            f"{source} has no box or polygon {'of those --classes' if classes else 'with a class'}{found}"
        )
    return names


def _report_unused_files(labels: LabelSet, summary: Summary) -> None:
    summary.left_out += [("", *row) for row in labels.left_out]
    for file in labels.image_files:
        if file.path not in labels.images:  # training on it as background would teach misses
            summary.left_out.append(("", file.path.stem, "image without labels", ""))
    known = labels.read_paths | {file.path for file in labels.image_files}
    summary.add_unread_files(file.path for file in labels.files if file.path not in known)


def _create_item(name: str, image: LabelledImage, indices: Mapping[str, int], is_oriented: bool) -> Item:
    normalize = cache(normalize_class_name)
    coords, classes, regions, left_out = [], [], [], []
    for shape in image.shapes:
        index = indices.get(normalize(shape.name))
        if shape.defect:
            left_out.append((shape.defect, shape.name))
        elif shape.is_ignored or (index is None and (not shape.name or IGNORED_CLASS.fullmatch(shape.name))):
            regions.append(box := to_coords(shape.points, False))
            reason = "crowd or ignored region" if shape.name else "object without a class"
            left_out.append((f"{reason} (painted over for training)", format_box(box)))
        elif index is None:
            left_out.append(("class not in --classes", shape.name))
        else:
            coords.append(to_coords(shape.points, is_oriented))
            classes.append(index)
    objects = Objects(coords, classes) if coords else Objects.empty(is_oriented)
    scene = Scene(name, image.file.path, objects, np.reshape(regions, (-1, 4)))
    scene.size = image.size
    return Item(image.split or "", scene, image.label_path, left_out=left_out)


def _choose_tiling(items: Sequence[Item], given: TilingOptions, is_oriented: bool, summary: Summary) -> Tiling:
    """The largest tile in which the smaller objects are still clear once it is resized to the network's input."""
    training = [item for item in items if item.split == "train" and item.scene.objects] or items
    objects = Objects.concatenate([item.scene.objects or Objects.empty() for item in training])
    objects = objects[objects.areas > 0] or Objects([(0, 0, _MIN_OBJECT_SIDE, _MIN_OBJECT_SIDE)], [0])
    small, median, large = np.percentile(np.sqrt(objects.areas), (10, 50, 90)).tolist()
    longest = float(np.percentile(objects.xywh[:, 2:].max(1), 99))
    image_side = min(max(32, *(max(item.scene.size) for item in items)), MAX_TILE)
    if (tile := given.get("tile")) is None:
        tile = (
            round(min(max(_NETWORK_SIDE * small / _MIN_OBJECT_SIDE, 3 * longest, _MIN_TILE), _MAX_CHOSEN_TILE) / 32)
            * 32
        )
        tile = image_side if _WHOLE_IMAGE_MARGIN * tile >= image_side else tile
    tile = tile or image_side
    overlap = round(min(max(0.2 * tile, longest), 0.5 * tile))
    tiling = replace(Tiling(tile, overlap, oriented=is_oriented), **{**given, "tile": tile})  # type: ignore[arg-type]
    summary.notes.append(
        f"objects measure {small:.0f}, {median:.0f} and {large:.0f} px (10th, 50th and 90th percentiles); "
        f"tiles have {tile} px and overlap by {tiling.overlap_pixels:.0f} (see --tile)"
    )
    return tiling


def _create_task(item: Item, tiler: Tiler, is_tiled: bool) -> Task:
    """One label file may serve every image, so a task depends on its own objects and not on that file."""
    objects = item.scene.objects or Objects.empty()
    digest = hashlib.sha256(b"".join(each.tobytes() for each in (objects.coords, objects.classes, item.masks)))
    settings = (
        digest.hexdigest(),
        item.left_out,
        item.origin,
        item.scene.size,
        tiler.names,
        asdict(tiler.tiling),
        is_tiled,
    )
    convert = partial(_convert_item, item, tiler, is_tiled and item.split != "train")
    return Task(f"{item.split}/{item.scene.name}", [item.scene.image], convert, settings)


def _convert_item(item: Item, tiler: Tiler, keeps_scene: bool, transaction: Transaction, _: object) -> None:
    tiler.write_tiles(item, transaction)
    if not keeps_scene:
        return
    scene, tiling = item.scene, tiler.tiling
    if item.is_block:
        with tiler.open_pixels(item) as read_window:
            encoded = encode_image(tiling.suffix, read_window(np.array([0, 0, *scene.size])), tiling.quality)
        transaction.write(f"scenes/{item.split}/images/{scene.name}{tiling.suffix}", encoded)
    else:
        item.copy_image(transaction)
    objects = scene.objects or Objects.empty()
    clipped = objects.with_coords(objects.coords.clip(0, np.resize(scene.size, objects.coords.shape[1])))
    labels = yolo.format_labels(clipped[(clipped.areas > 0) & ~clipped.repeated], scene.size)
    transaction.write(f"scenes/{item.split}/labels/{scene.name}.txt", labels)

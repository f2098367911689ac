"""VisDrone-DET as YOLO labels and COCO JSON."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from smalltargets.formats import coco, visdrone, yolo
from smalltargets.io.contrast import to_8bit
from smalltargets.io.images import encode_image, read_image, verify_image
from smalltargets.jobs.output_directory import Transaction
from smalltargets.objects import Objects, Split
from smalltargets.prepare.aerial import Item, filter_objects, format_box, plan_items
from smalltargets.prepare.destination import Destination
from smalltargets.prepare.splits import Splitting
from smalltargets.prepare.summary import Summary, describe_image
from smalltargets.prepare.tiles import Tiler, Tiling, mask_regions

SEQUENCE = r"^\d{7}(?=_)"  # the flight's number


def prepare_visdrone(
    source: Path,
    directory: Path,
    splitting: Splitting | None = None,
    mask_ignored: bool = True,
    workers: int | None = None,
    overwrite: bool = False,
    tiling: Tiling | None = None,
) -> Summary:
    """Convert VisDrone-DET. The other arguments, the result and the errors are those of `prepare_dota`.

    Args:
        mask_ignored: Whether to paint over the ignored regions of training images, where objects are not labelled.
        tiling: By default images are kept whole.
    """
    splitting, summary = splitting or Splitting(), Summary(visdrone.NAMES)
    settings = {"kind": "visdrone", "mask_ignored": mask_ignored, **asdict(splitting)}
    settings |= asdict(tiling) if tiling else {"tile": None}
    tiler = Tiler(tiling, visdrone.NAMES, splitting.seed) if tiling else None
    with Destination(directory, source, settings, overwrite) as destination:
        items = plan_items(source, destination, visdrone.read_scene, splitting, SEQUENCE, summary)
        tasks = [item.create_task(partial(_convert_scene, mask_ignored=mask_ignored, tiler=tiler)) for item in items]
        splits: dict[str, Split] = {}
        for item in items:
            splits.setdefault(item.split, Split("visdrone", visdrone.NAMES, [])).scenes.append(item.scene)
        if tiler:
            description = tiler.prepare_items(destination, items, tasks, summary, "visdrone", workers)
        else:
            for item, record in zip(items, destination.convert_images(tasks, summary, workers), strict=True):
                summary.add_image(item.split, item.scene.name, record)
                item.scene.size = tuple(record["size"])
            images = [directory / "images" / item.split / item.scene.image.name for item in items]
            description = destination.describe_dataset(
                summary, images, splits, {"kind": "visdrone", "scenes": "scenes"}
            )
        with description as transaction:
            for name, split in splits.items():
                coco.write_annotations(transaction.stage(f"annotations/{name}.json"), split)
    return summary


def _convert_scene(item: Item, transaction: Transaction, mask_ignored: bool, tiler: Tiler | None) -> None:
    scene = item.scene
    objects = scene.objects or Objects.empty()
    clipped = objects.with_coords(np.clip(objects.xyxy, 0, scene.size * 2))
    reasons = {
        'category 11, "others"': objects.classes == visdrone.OTHERS,
        "flagged as ignored": objects.ignored,
        "zero width or height": objects.areas == 0,
        "outside the image": clipped.areas == 0,
        "duplicate row": objects.repeated,
    }
    keep, left_out = filter_objects(objects, reasons)
    left_out += [("category 0, ignored region (kept for scoring)", format_box(region)) for region in scene.regions]

    masks = scene.regions if mask_ignored and item.split == "train" else scene.regions[:0]
    if tiler:
        kept = replace(scene, objects=None if scene.objects is None else clipped[keep])
        tiler.write_tiles(replace(item, scene=kept, masks=masks, left_out=left_out), transaction)
        item.copy_scene(transaction, "annotations")
        return
    name = f"images/{item.split}/{scene.image.name}"
    if len(masks):
        pixels = mask_regions(to_8bit(read_image(scene.image)), scene.regions, clipped.xyxy[keep])
        transaction.write(name, encode_image(scene.image.suffix, pixels))
    else:
        verify_image(scene.image)  # so that a damaged file is found now, and not in training
        scene.image.copy(transaction.stage(name))
    item.copy_scene(transaction, "annotations")  # after decoding, so that an oversized file is refused uncopied
    if item.label:
        transaction.write(f"labels/{item.split}/{scene.name}.txt", yolo.format_labels(clipped[keep], scene.size))
    transaction.record = describe_image(clipped[keep], scene.size, visdrone.NAMES, left_out)

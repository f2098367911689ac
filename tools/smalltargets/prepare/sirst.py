"""Infrared images and masks in one layout, and as YOLO boxes."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from smalltargets import sirst
from smalltargets.archives import unpack_archive
from smalltargets.errors import DatasetError
from smalltargets.formats import yolo
from smalltargets.io.contrast import to_8bit
from smalltargets.io.discovery import is_image, walk_files
from smalltargets.io.images import encode_image, read_image_size
from smalltargets.jobs.journal import require_finished_preparation
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.runner import ProgressCallback, Task
from smalltargets.objects import Objects, to_xyxy
from smalltargets.prepare.destination import Destination
from smalltargets.prepare.splits import Splitting
from smalltargets.prepare.summary import Summary, describe_image
from smalltargets.split_lists import SPLITS

_NAMES = ("target",)


def prepare_sirst(
    source: Path,
    directory: Path,
    splitting: Splitting | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> Summary:
    """Prepare infrared images and masks. The arguments, result and errors are those of `prepare_dota`."""
    splitting, summary = splitting or Splitting(), Summary(_NAMES)
    require_finished_preparation(source)
    with Destination(directory, source, {"kind": "sirst", **asdict(splitting)}, overwrite) as destination:
        root = _unpack_source(source, destination.scratch_directory)
        dataset = sirst.read_layout(root, sirst.find_layout(root))
        previous = destination.get_previous_splits()
        splits = _assign_splits(dataset, splitting, previous, summary)
        _report_unused_files(root, dataset, splits, summary)
        samples = [dataset.samples[name] for name in splits]
        yolo_splits = dict(splits)
        if (training := [s for s in samples if splits[s.name] == "train"])[1:] and "val" not in splits.values():
            # Ultralytics picks its best checkpoint on val, so that must not be the test list.
            yolo_splits |= _divide_samples(training, splitting, {"train": 9, "val": 1}, previous, summary)
            summary.notes.append("data.yaml's val is a tenth of the training list, held out from its train")
        if len({_flatten_name(name).casefold() for name in splits}) < len(splits):
            raise DatasetError(f"{source} has images whose paths differ only by / and __: rename them")

        tasks = [
            Task(f"{yolo_splits[s.name]}/{s.name}", (s.image, s.mask), partial(_convert_sample, s, yolo_splits[s.name]))
            for s in samples
        ]
        for name, record in zip(splits, destination.convert_images(tasks, summary, workers), strict=True):
            summary.add_image(splits[name], name, record)
        images = [directory / f"yolo/images/{split}/{_flatten_name(name)}.png" for name, split in yolo_splits.items()]
        present = [split for split in SPLITS if split in yolo_splits.values()]
        with destination.describe_dataset(summary, images, present, {"kind": "sirst"}, root="yolo/") as transaction:
            for split in summary.counts:
                transaction.write(f"{split}.txt", "".join(f"{name}\n" for name in splits if splits[name] == split))
    return summary


def _unpack_source(source: Path, scratch_directory: Path) -> Path:
    """The source itself, unless it is a zip, or a directory that has its images only in zips."""
    files = [source] if source.is_file() else list(walk_files(source))
    archives = [path for path in files if path == source or path.suffix.lower() == ".zip"]
    if not archives or any(map(is_image, files)):
        return source
    shutil.rmtree(scratch_directory, ignore_errors=True)  # an earlier version of a zip may have had other members
    for path in files:
        target_path = scratch_directory / path.relative_to(source.parent if path == source else source)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if path in archives:
            unpack_archive(path, target_path.with_suffix(""), lambda path, size: True)
        else:
            path.copy(target_path)
    return scratch_directory


def _assign_splits(
    dataset: sirst.InfraredSet, splitting: Splitting, previous: Mapping[str, str], summary: Summary
) -> dict[str, str]:
    """Each name's split, ordered by split."""
    if dataset.has_splits and not splitting.requested:
        return {sample.name: split for split, samples in dataset.splits.items() for sample in samples}
    if not splitting.requested:
        summary.notes.append("there were no list files, so the images were split 6:2:2; see --ratio and --lists")
    if not splitting.weights.get("val"):  # only the YOLO copy has that split
        previous = {name: split.replace("val", "train") for name, split in previous.items()}
    assigned = _divide_samples(list(dataset.samples.values()), splitting, None, previous, summary)
    return dict(sorted(assigned.items(), key=lambda item: SPLITS.index(item[1])))


def _divide_samples(
    samples: Sequence[sirst.Sample],
    splitting: Splitting,
    weights: Mapping[str, float] | None,
    previous: Mapping[str, str],
    summary: Summary,
) -> dict[str, str]:
    """By `weights`, or without them as `splitting` asks."""
    images = {sample.name: sample.image for sample in samples}
    return splitting.assign_images(images, weights, previous, summary.notes)


def _report_unused_files(root: Path, dataset: sirst.InfraredSet, splits: Mapping[str, str], summary: Summary) -> None:
    summary.left_out += [("", name, "image in no list", "") for name in dataset.samples if name not in splits]
    summary.left_out += [("", path.stem, reason, "") for path, reason in dataset.unpaired.items()]
    used = {*dataset.unpaired, *(path for sample in dataset.samples.values() for path in (sample.image, sample.mask))}
    summary.add_unread_files(path for path in walk_files(root) if path not in used)


def _flatten_name(name: str) -> str:
    """Ultralytics tells images apart by their stems."""
    return name.replace("/", "__")


def _convert_sample(sample: sirst.Sample, yolo_split: str, transaction: Transaction, _: ProgressCallback) -> None:
    image, mask = sirst.read_sample(sample)
    name, size, pixels = sample.name, (image.shape[1], image.shape[0]), mask.astype(np.uint8) * 255
    boxes = cv2.connectedComponentsWithStats(pixels, connectivity=8)[2][1:, :4]
    targets = Objects(to_xyxy(boxes), np.zeros(len(boxes)))
    if np.ma.isMaskedArray(image):
        image = np.ma.filled(image.astype(np.float32), np.nan)
    suffix = ".png" if image.dtype in (np.uint8, np.uint16) else ".tif"
    transaction.write(f"images/{name}{suffix}", encoded := encode_image(suffix, image))
    transaction.write(f"masks/{name}.png", encode_image(".png", pixels))
    encoded = encoded if image.dtype == np.uint8 else encode_image(".png", to_8bit(image))
    transaction.write(f"yolo/images/{yolo_split}/{_flatten_name(name)}.png", encoded)
    transaction.write(f"yolo/labels/{yolo_split}/{_flatten_name(name)}.txt", yolo.format_labels(targets, size))
    notes = [f"the mask of {name} was resized to its image"] if read_image_size(sample.mask) != size else []
    counts = {"images without targets": int(not targets)}
    transaction.record = describe_image(targets, size, _NAMES, []) | {"counts": counts, "notes": notes}

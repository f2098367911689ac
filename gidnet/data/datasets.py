"""A data directory as splits of clips."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gidnet.data.box_layout import find_box_clips
from gidnet.data.clips import Clip
from smalltargets import sirst
from smalltargets.errors import DatasetError
from smalltargets.formats import yolo
from smalltargets.io.sources import Source
from smalltargets.jobs.journal import require_finished_preparation
from smalltargets.split_lists import SPLITS, assign_from_lists

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """`splits` has any of train, val and test. Without declared splits, every clip is in train."""

    splits: dict[str, list[Clip]]
    has_splits: bool
    has_masks: bool


def find_dataset(directory: Path) -> Dataset:
    """Masks take precedence over boxes, and a data.yaml or list files over the names of directories."""
    require_finished_preparation(directory)
    if layout := sirst.find_layout(directory):
        dataset = sirst.read_layout(directory, layout)
        splits = {
            split: [Clip(Source(sample.name, "image", (sample.image,)), sample.mask) for sample in samples]
            for split, samples in dataset.splits.items()
        }
        _report_unused(directory, len(dataset.samples) + len(dataset.unpaired), splits)
        return Dataset(splits, dataset.has_splits, has_masks=True)
    clips, lists = find_box_clips(directory)
    by_name = {clip.name: clip for _, clip in clips}
    assigned = _assign_from_yaml(directory, by_name) or assign_from_lists(lists, by_name)
    if not assigned:
        assigned = {clip.name: split for split, clip in clips if split}
        if assigned and (unassigned := [clip for split, clip in clips if not split]):
            raise DatasetError(
                f"{unassigned[0].source.label} is in no split, but other files under {directory} are: "
                "move it into a train, val or test directory"
            )
    splits = defaultdict(list)
    for name, split in (assigned or dict.fromkeys(by_name, "train")).items():
        splits[split].append(by_name[name])
    _report_unused(directory, len(clips), splits)
    return Dataset(dict(splits), bool(assigned), has_masks=False)


def _assign_from_yaml(directory: Path, clips: dict[str, Clip]) -> dict[str, str]:
    """The splits of an Ultralytics data.yaml. One that only repeats an earlier split is none."""
    path = next((path for name in ("data.yaml", "dataset.yaml") if (path := directory / name).is_file()), None)
    if not path:
        return {}
    data, names = yolo.read_data_yaml(path), {clip.source.files[0].resolve(): name for name, clip in clips.items()}
    members: dict[str, set[str]] = {}
    for split in filter(data.get, SPLITS):
        sources = [source for source in yolo.resolve_split_sources(path, data, split) if source.exists()]
        listed = {
            names[file]
            for source in sources
            for image in yolo.list_images(source)
            if (file := image.resolve()) in names
        }
        if listed and listed not in members.values():
            for other, other_names in members.items():
                if shared := listed & other_names:
                    raise DatasetError(f"{path}: {min(shared)} is in both {other} and {split}: remove it from one")
            members[split] = listed
    return {name: split for split, listed in members.items() for name in clips if name in listed}


def _report_unused(directory: Path, total_count: int, splits: dict[str, list[Clip]]) -> None:
    if unused_count := total_count - sum(map(len, splits.values())):
        log.warning("%d files or clips under %s are in no split, and are not used", unused_count, directory)

"""Opening a split of whole scenes from a data.yaml or a published directory."""

import re
from collections.abc import Sequence
from pathlib import Path

from smalltargets.errors import DatasetError
from smalltargets.formats import yolo
from smalltargets.formats.layout import find_splits, list_source_files
from smalltargets.formats.registry import FORMATS
from smalltargets.formats.rows import Rows, split_fields
from smalltargets.jobs.journal import FORMAT, require_finished_preparation
from smalltargets.objects import Split, to_name_tuple


def open_split(
    path: str | Path, split: str = "val", kind: str | None = None, version: str | None = None, names: Sequence[str] = ()
) -> Split:
    """Read the whole scenes of a split, with their labels.

    Args:
        path: A split's directory, a YOLO data.yaml, or a prepared data set, which leads to its scenes and raw labels.
        split: Which split, where `path` has several.
        kind: A directory's format, such as "visdrone" or "dota"; by default it is told from the labels.
        version: DOTA's version.
        names: The classes of other data in DOTA's format.

    Raises:
        DatasetError: The path or split does not exist, or its preparation is unfinished.
        LabelError: A label file is malformed.
    """
    path = Path(path)
    require_finished_preparation(path)
    if (path / "data.yaml").is_file():
        path /= "data.yaml"
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    if path.is_file():
        return _open_yaml(path, split)
    kind = kind or _detect_format(path)
    if not (kind in FORMATS and (read_split := FORMATS[kind].read_split)):
        raise DatasetError(f"kind={kind} is not a format of labelled directories")
    return read_split(path, split, version, names)


def _detect_format(directory: Path) -> str:
    files = list_source_files(directory)
    for raw in find_splits(files, lambda labels: list({file.path.stem: file for file in labels}.values())).values():
        for rows in (Rows(label, "[a-z]") for label in raw.labels.values()):
            if rows.lines:
                field_count = len(split_fields(rows.lines[0]))
                if kind := next((name for name, each in FORMATS.items() if field_count in each.field_counts), None):
                    return kind
                rows.fail(0, "the row is in no known label format")
    return next(
        (name for name, each in FORMATS.items() if each.read_split and name in str(directory.resolve()).lower()), "dota"
    )


def _open_yaml(path: Path, split: str) -> Split:
    data = yolo.read_data_yaml(path)
    if not data.get(split):
        raise DatasetError(f"{path} has no {split} split")
    names, sources = to_name_tuple(data["names"]), yolo.resolve_split_sources(path, data, split)
    prepared = data.get("smalltargets")
    if not isinstance(prepared, dict):
        return yolo.read_split(sources, names)
    if prepared.get("format") != FORMAT:
        raise DatasetError(f"{path} was prepared by a later release: upgrade smalltargets")
    # The user may have pointed the split at other directories, so their whole scenes are what is read.
    scene_directories = [
        source.parents[1] / str(prepared.get("scenes")) / source.name for source in map(Path.resolve, sources)
    ]
    if "scenes" not in prepared or not all(map(Path.is_dir, scene_directories)):
        return yolo.read_split(sources, names)
    if prepared.get("kind") not in ("dota", "visdrone"):
        return yolo.read_split([each / "images" for each in scene_directories], names)
    parts = [
        open_split(each, re.sub("-unlabelled$", "", each.name), prepared.get("kind"), names=names)
        for each in scene_directories
    ]
    scenes = sorted((scene for part in parts for scene in part.scenes), key=lambda scene: scene.name)
    if len({scene.name for scene in scenes}) < len(scenes):
        raise DatasetError(
            f"{path}: the directories of {split} have scenes of the same name, so their results would mix"
        )
    return Split(parts[0].kind, parts[0].names, scenes)

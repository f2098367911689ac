"""YOLO data sets as labelling tools write them: Darknet's layout and Ultralytics', with any file of class names."""

from itertools import pairwise
from pathlib import Path

from smalltargets.errors import DatasetError, InputError
from smalltargets.files import read_text
from smalltargets.formats import yolo
from smalltargets.formats.base import Format
from smalltargets.formats.label_set import LabelSet, Shape
from smalltargets.formats.layout import LABEL_DIRECTORY
from smalltargets.objects import to_name_tuple
from smalltargets.split_lists import SPLITS, is_split_list

_NAME_FILES = ("classes.txt", "labels.txt", "labelmap.txt")


def read_label_set(labels: LabelSet) -> None:
    splits = _read_class_names(labels)
    for file in labels.list_files(".txt"):
        if file.path in labels.read_paths:
            continue
        if image := labels.find_image(file.relative_stem, file):
            labels.add_image(
                image, file.path, _read_shapes(file.path, labels), (1, 1), splits.get(image.path.resolve())
            )
            labels.read_paths.add(file.path)
        elif any(map(LABEL_DIRECTORY.search, file.directories[1:])) and not is_split_list(file.path):
            labels.skip_missing_image(file.path.stem, len(_read_shapes(file.path, labels)))
    if all(len(shape.points) == 8 for shape in labels.iterate_shapes()):  # the OBB format, even if none is turned
        for each in labels.images.values():
            each.shapes = [shape._replace(is_rotated_box=True) for shape in each.shapes]
    directories = {image.parent for image in labels.images}
    for image in labels.image_files:  # as in Ultralytics, these are background
        if image.path not in labels.images and image.path.parent in directories:
            labels.add_image(image, None, [], split=splits.get(image.path.resolve()))


def _read_shapes(path: Path, labels: LabelSet) -> list[Shape]:
    classes, points, starts = yolo.read_points(path, len(labels.names) or None)
    values, bounds = points.ravel().tolist(), pairwise([*(2 * starts).tolist(), points.size])
    return [
        Shape(labels.names[index] if labels.names else f"class_{index}", values[start:end])
        for index, (start, end) in zip(classes.astype(int).tolist(), bounds, strict=False)
    ]


def _read_class_names(labels: LabelSet) -> dict[Path, str]:
    """Set the classes from the files that state them. Returns the split that a data.yaml gives each image."""
    candidates: dict[tuple[str, ...], Path] = {}
    splits: dict[Path, str] = {}
    for path in (file.path for file in labels.list_files(".yaml", ".yml") if "names" in read_text(file.path)):
        candidates[to_name_tuple((data := yolo.read_data_yaml(path))["names"])] = path
        for split in (split for split in reversed(SPLITS) if data.get(split)):  # one that repeats train is not a split
            try:
                sources = yolo.resolve_split_sources(path, data, split)
                splits |= {image.resolve(): split for source in sources for image in yolo.list_images(source)}
            except InputError, OSError:  # its paths are another machine's, so the directories' names decide
                continue
    for file in labels.files:
        if file.path.suffix.lower() in (".names", ".labels") or file.path.name.lower() in _NAME_FILES:
            candidates[tuple(filter(None, map(str.strip, read_text(file.path).splitlines())))] = file.path
            labels.read_paths.add(file.path)
    longest = max(candidates, key=len, default=())
    for names, path in candidates.items():
        if names != longest[: len(names)]:
            raise DatasetError(f"{path} and {candidates[longest]} name other classes: keep one")
    labels.names = list(longest) or labels.names
    labels.read_paths |= {file.path for file in labels.list_files(".yaml", ".yml", ".data")}
    labels.read_paths |= {file.path for file in labels.list_files(".json") if file.path.name == "notes.json"}
    return splits


FORMAT = Format(read_label_set=read_label_set, description="YOLO text: boxes, oriented boxes or polygons")

"""DOTA label files, and result files of task 1 (oriented) and task 2 (horizontal)."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from smalltargets.archives import write_submission
from smalltargets.errors import InputError, LabelError
from smalltargets.formats.base import Format
from smalltargets.formats.layout import SourceFile, find_split
from smalltargets.formats.rows import MAX_RESULT_BYTES, Rows, is_number, split_fields
from smalltargets.io.discovery import IMAGE_SUFFIXES, walk_files
from smalltargets.objects import Objects, Scene, Split, normalize_class_name

# In Ultralytics' order, so that its pretrained DOTA models keep their class numbers.
ALL_NAMES = (
    *("plane", "ship", "storage-tank", "baseball-diamond", "tennis-court", "basketball-court", "ground-track-field"),
    *("harbor", "bridge", "large-vehicle", "small-vehicle", "helicopter", "roundabout", "soccer-ball-field"),
    *("swimming-pool", "container-crane", "airport", "helipad"),
)
NAMES = {"1.0": ALL_NAMES[:15], "1.5": ALL_NAMES[:16], "2.0": ALL_NAMES}

_LABEL_HEADER = r"""'?(imagesource|gsd|acquisition.dates?)["']?\s*:|x1\W+y1\W+x2\W+y2\W+x3\W+y3\W+x4\W+y4\W"""
_RESULT_HEADER = r"(image|img|file)\w*\W+(score|conf\w*)\W+(x1\W+y1\W+x2|xmin\W+ymin\W+xmax)"
_RESULT_FILE = re.compile(r"task([12])_(.+)\.txt", re.IGNORECASE)
_VERSION = re.compile(r"v(1\.0|1\.5|2\.0)")


def read_labels(path: Path, names: Sequence[str] = ALL_NAMES) -> Objects:
    rows = Rows(path, _LABEL_HEADER)
    fields = [split_fields(line) for line in rows.lines]
    rows.require([len(cells) >= 9 for cells in fields], "expected x1 y1 x2 y2 x3 y3 x4 y4 class difficult")
    flagged = [cells if len(cells) > 9 and is_number(cells[-1]) else [*cells, "0"] for cells in fields]
    values = rows.parse_numbers([[*cells[:8], cells[-1]] for cells in flagged], 9)
    written = [" ".join(cells[8:-1]) for cells in flagged]
    numbers = {normalize_class_name(name): number for number, name in enumerate(names)}
    spellings = {name: numbers.get(normalize_class_name(name), -1) for name in set(written)}
    classes = np.array([spellings[name] for name in written], np.int64)
    rows.require(classes >= 0, "the class is not one of this data set's (--version or --classes sets them)")
    return Objects(values[:, :8], classes, difficult=values[:, 8] != 0)


def format_labels(objects: Objects, names: Sequence[str]) -> str:
    rows = zip(objects.corners.reshape(-1, 8).tolist(), objects.classes, objects.difficult.tolist(), strict=True)
    return "".join(("%.1f " * 8 + "%s %d\n") % (*corners, names[number], flag) for corners, number, flag in rows)


def choose_labels(files: list[SourceFile], version: str | None = None) -> list[SourceFile]:
    """The full download has several label sets. Take the oriented ones of one version."""

    def is_named(file: SourceFile, pattern: str) -> bool:
        return any(re.search(pattern, directory) for directory in file.directories[1:])

    def detect_version(file: SourceFile) -> str | None:
        return next(
            (match[1] for directory in reversed(file.directories[1:]) if (match := _VERSION.search(directory))), None
        )

    files = [file for file in files if not is_named(file, "hbb|reclabel|task2|meta")] or files
    files = [file for file in files if is_named(file, "_original")] or files  # Ultralytics' copy has YOLO labels too
    matches = sorted({number for file in files if (number := detect_version(file))})
    if version is None and len(matches) > 1:
        raise InputError(f"there are labels of DOTA {' and '.join(matches)}: choose with --version")
    chosen = [file for file in files if version and detect_version(file) == version]
    if version and not chosen:
        chosen = [file for file in files if detect_version(file) is None]
        if files and not chosen:
            raise InputError(f"there are no labels of DOTA {version}, only of {' and '.join(matches)}")
    return chosen or files


def get_class_names(objects: Iterable[Objects | None]) -> tuple[str, ...]:
    """The classes of the earliest version that has all these objects."""
    highest = max((int(each.classes.max()) for each in objects if each), default=0)
    return next(names for names in NAMES.values() if highest < len(names))


def read_split(directory: Path, split: str = "val", version: str | None = None, names: Sequence[str] = ()) -> Split:
    """The scenes that have a label file, or all of them if none has. Scoring does not need the images."""
    raw = find_split(directory, split, lambda files: choose_labels(files, version))
    names = tuple(names) or NAMES.get(version or "", ())
    scenes = []
    for key, path in (raw.labels or raw.images).items():
        image = raw.images.get(key, directory / "images" / f"{path.stem}.png")
        scenes.append(Scene(image.stem, image, read_labels(path, names or ALL_NAMES) if raw.labels else None))
    scenes.sort(key=lambda scene: scene.name)
    return Split("dota", names or get_class_names(scene.objects for scene in scenes), scenes)


def find_results(directory: Path, task: int | None = None) -> tuple[int, dict[str, Path]]:
    """The task, and its result files by class."""
    tasks: dict[int, dict[str, Path]] = {}
    for path in walk_files(directory):
        if (match := _RESULT_FILE.fullmatch(path.name)) and task in (None, int(match[1])):
            first = tasks.setdefault(int(match[1]), {}).setdefault(normalize_class_name(match[2]), path)
            if first != path:
                raise InputError(f"{first} and {path} are results for the same class: keep one")
    if not tasks:
        raise InputError(f"{directory} holds no result files named Task{task or '1_CLASS.txt or Task2'}_CLASS.txt")
    if len(tasks) > 1:
        raise InputError(f"{directory} holds results of both tasks: choose with --task")
    return tasks.popitem()


def read_results(
    files: Mapping[str, Path], task: int, scenes: Sequence[str], names: Sequence[str]
) -> dict[str, Objects]:
    """The detections of `find_results`' files, by scene."""
    classes = {to_file_label(name): number for number, name in enumerate(names)}
    owners, parts = [], []
    for name, path in files.items():
        owner, values = _read_class(path, task, scenes)
        if name not in classes and values[:, 0].any():  # a score of 0 is a placeholder
            raise LabelError(f"{path}: {name} is not one of the classes {', '.join(names)}")
        count = len(values) * (name in classes)
        owners.append(owner[:count])
        parts.append(Objects(values[:count, 1:], np.full(count, classes.get(name, 0)), values[:count, 0]))
    return Objects.concatenate(parts).group_by_scene(np.concatenate(owners), scenes)


def _read_class(path: Path, task: int, scenes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = Rows(path, _RESULT_HEADER, MAX_RESULT_BYTES)
    width = 9 if task == 1 else 5
    known = {name.casefold() + end: index for end in (*IMAGE_SUFFIXES, "") for index, name in enumerate(scenes)}
    known |= {name: index for index, name in enumerate(scenes)}
    owners, values = np.empty(len(rows.lines), np.int64), np.empty((len(rows.lines), width))
    for row, line in enumerate(rows.lines):
        cells = line.rsplit(None, width)  # from the right, since a scene's name may hold spaces
        if len(cells) <= width or cells[0] not in known:
            cells = split_fields(line)
            if len(cells) <= width or (len(cells) > width + 1 and cells[0] in known):
                rows.fail(row, "expected image score " + ("x1 y1 x2 y2 x3 y3 x4 y4", "xmin ymin xmax ymax")[task - 1])
            cells[:-width] = [" ".join(cells[:-width]).casefold()]
            if cells[0] not in known:
                rows.fail(row, "the image is not in the split being scored")
        owners[row] = known[cells[0]]
        try:
            values[row] = cells[1:]
        except ValueError:
            rows.fail(row, "a value is not a number")
    rows.require_bounded(values)
    if task == 2:
        rows.require((values[:, 3:] >= values[:, 1:3]).all(1), "xmax or ymax is less than xmin or ymin")
    return owners, values


def write_results(folder: Path, detections: Mapping[str, Objects], names: Sequence[str], task: int = 1) -> Path:
    """Write a submission, with one file for each class.

    Args:
        folder: The directory to write.
        detections: By scene name.
        names: The names that the detections' classes index.
        task: 1 for oriented boxes, 2 for their upright envelopes.

    Returns:
        The zip to upload, beside `folder`.

    Raises:
        InputError: There is no scene, or two class names give one file name.
    """
    if not detections:
        raise InputError("there are no scenes to write results for")
    row_format = "%s %.6g" + " %.2f" * (8 if task == 1 else 4) + "\n"

    def format_rows(scene: str, objects: Objects) -> str:
        coords = objects.corners.reshape(-1, 8) if task == 1 else objects.xyxy
        return "".join(row_format % (scene, *row) for row in np.column_stack([objects.scores, coords]).tolist())

    def format_class(number: int) -> str:
        matches = "".join(
            format_rows(scene, objects[objects.classes == number]) for scene, objects in detections.items()
        )
        # An empty file stops the official program. This box is off the image, so it matches nothing.
        return matches or format_rows(next(iter(detections)), Objects([[-9, -9, -8, -8]], [number], [0]))

    labels = [to_file_label(name) for name in names]
    if len(set(labels)) < len(labels):
        raise InputError(f"two of the classes {', '.join(names)} would share one result file: rename one")
    # The devkit opens a file for every class of its version, also for those that the model lacks.
    version_names = next((each for each in NAMES.values() if set(labels) <= set(each)), ())
    files = [f"Task{task}_{label}.txt" for label in dict.fromkeys([*labels, *version_names])]
    return write_submission(folder, ((file, format_class(number)) for number, file in enumerate(files)))


def to_file_label(class_name: str) -> str:
    return re.sub(r'[/\\:*?"<>|]', "-", normalize_class_name(class_name))


FORMAT = Format(
    lambda directory, run: write_results(directory / "dota", run.detections, run.names, task=1 if run.oriented else 2),
    ("dota", "dota.zip"),
    lambda names, oriented: oriented or set(map(normalize_class_name, names)) <= set(ALL_NAMES),
    read_split,
    range(9, 100),
)

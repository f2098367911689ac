"""Finding the splits, images and label files of VisDrone or DOTA, however they were unpacked."""

import filecmp
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from smalltargets.errors import DatasetError
from smalltargets.io.discovery import is_image, walk_files
from smalltargets.split_lists import find_split_in_name

UNNAMED = "all"

LABEL_DIRECTORY = re.compile(r"label|annotation|annfiles|dota-v")


@dataclass(frozen=True)
class SourceFile:
    """`directories` are the lower-case names of the directories and zips above the file, from the source's own down."""

    path: Path
    directories: tuple[str, ...]

    @cached_property
    def split(self) -> str:
        return next(filter(None, map(find_split_in_name, reversed(self.directories))), UNNAMED)

    @property
    def relative_stem(self) -> str:
        """Its path inside the source, without the suffix."""
        return "/".join((*self.directories[1:], self.path.stem))


@dataclass
class RawSplit:
    """Images and label files, each by lower-case name."""

    images: dict[str, Path] = field(default_factory=dict)
    labels: dict[str, Path] = field(default_factory=dict)


LabelChoice = Callable[[list[SourceFile]], list[SourceFile]]


def list_source_files(directory: Path, above: tuple[str, ...] = ()) -> list[SourceFile]:
    """`above` stands for the directory's own name."""
    above, depth = above or (Path(os.path.normpath(directory.absolute())).name.lower(),), len(directory.parts)
    return [SourceFile(path, (*above, *map(str.lower, path.parts[depth:-1]))) for path in walk_files(directory)]


def find_splits(files: Iterable[SourceFile], choose: LabelChoice = list) -> dict[str, RawSplit]:
    """Sort files into splits by the directory names above them. `choose` picks among several sets of labels."""
    files = list(files)
    images = [file for file in files if is_image(file.path)]
    names = {file.path.stem.casefold() for file in images}
    texts = [file for file in files if file.path.suffix.lower() == ".txt"]
    labels = (
        [file for file in texts if any(map(LABEL_DIRECTORY.search, file.directories[1:]))]
        or [file for file in texts if file.path.stem.casefold() in names]
        or [file for file in texts if len(file.directories) == 1 and LABEL_DIRECTORY.search(file.directories[0])]
    )
    # Images beside a split's image directory are previews or masks, not scenes.
    nested = {file for file in images if any("image" in name for name in file.directories[1:])}
    nested_splits = {UNNAMED, *(file.split for file in nested)} if nested else set()
    images = [file for file in images if file in nested or file.split not in nested_splits]
    labels = choose(labels)
    # Where only the images or only the labels are in a split's directory, the other follows.
    named = {file.path.stem.casefold(): file.split for file in (*images, *labels) if file.split != UNNAMED}
    splits: dict[str, RawSplit] = {}
    for file in (*images, *labels):
        split = named.get(file.path.stem.casefold(), UNNAMED) if file.split == UNNAMED else file.split
        raw = splits.setdefault(split, RawSplit())
        _add_file(raw.images if is_image(file.path) else raw.labels, file.path)
    return splits


def _add_file(index: dict[str, Path], path: Path) -> None:
    first = index.setdefault(path.stem.casefold(), path)
    if first != path and not filecmp.cmp(first, path, shallow=False):
        raise DatasetError(f"{first} and {path} have the same name but differ: keep one")


def find_split(directory: Path, name: str, choose: LabelChoice = list) -> RawSplit:
    """The directory's only split, or else the named one."""
    splits = find_splits(list_source_files(directory), choose)
    if not splits:
        raise DatasetError(
            f"{directory} holds no images or label files; if they are in zips, unpack or prepare them first"
        )
    if len(splits) > 1 and name not in splits:
        raise DatasetError(f"{directory} has no {name} split, only {', '.join(splits)}")
    return splits[name] if len(splits) > 1 else next(iter(splits.values()))

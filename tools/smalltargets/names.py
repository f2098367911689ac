"""Matching the names in lists and label files to files, however their paths are spelled."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from smalltargets.errors import InputError
from smalltargets.files import escape_name
from smalltargets.io.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES

Key = tuple[str, ...]  # a path's parts in lower case, without the directories that only name a file type

_TYPE_DIRECTORIES = re.compile(r"\.?|images?|imgs?|img1|frames|videos?|labels?|annotations?|gt")


def to_key(name: str) -> Key:
    *directories, stem = re.split(r"[/\\]", unicodedata.normalize("NFC", escape_name(name)).casefold())
    return (*(part for part in directories if not _TYPE_DIRECTORIES.fullmatch(part)), stem)


def remove_media_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if (suffix := dot + suffix.lower()) in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES else name


class NameIndex[Value]:
    """Values by relative paths that have no suffix."""

    def __init__(self, items: Iterable[tuple[str, Value]]) -> None:
        self._by_key: dict[Key, list[Value]] = defaultdict(list)
        self._by_ending: dict[Key, list[Value]] = defaultdict(list)
        for name, value in items:
            self._by_key[key := to_key(name)].append(value)
            for start in range(1, len(key)):
                self._by_ending[key[start:]].append(value)

    def find(self, name: str) -> list[Value]:
        """The values that `name` can mean. It may add a suffix, and have more or fewer leading directories."""
        for key in map(to_key, (name, remove_media_suffix(name))):
            shorter = (self._by_key.get(key[start:]) for start in range(1, len(key)))
            if values := self._by_key.get(key) or self._by_ending.get(key) or next(filter(None, shorter), None):
                return values
        return []


def name_images(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each image by its stem or, where two would clash, by as much of its path as tells them apart."""
    paths = list({path.absolute(): path for path in paths}.values())
    stem_counts = Counter(path.stem.casefold() for path in paths)
    root = os.path.commonpath([path.absolute().parent for path in paths]) if len(stem_counts) < len(paths) else ""
    images: dict[str, Path] = {}
    for path in paths:
        is_unique = stem_counts[path.stem.casefold()] == 1
        name = escape_name(path.stem if is_unique else "_".join(path.absolute().relative_to(root).parts))
        if images.setdefault(name, path) != path:
            raise InputError(f"{images[name]} and {path} would both be called {name}: rename one")
    return images

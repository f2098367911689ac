"""The splits that a data set declares: by list files, or by the names of its directories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from smalltargets.errors import DatasetError
from smalltargets.files import read_text
from smalltargets.formats.rows import Rows, is_number, split_fields
from smalltargets.names import NameIndex

SPLITS = ("train", "val", "test")

_SPLIT_WORD = r"(trainval|train|val|test)(?:id|idation|ing)?"
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){_SPLIT_WORD}(?:set|list)?([-_]challenge)?(?![a-z])")
_SPLIT_DIRECTORY = re.compile(rf"(?:obj_|.*det-)?{_SPLIT_WORD}(?:[-_]?(?:\d{{4}}|set|data|dev|images?|imgs?))?")
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")
_LIST_HEADER = re.compile(r"((file|image|img)[ _]?)?(name|id|path)s?|files?|images?", re.IGNORECASE)
_MAX_LIST_DEPTH = 2
_MIN_LABEL_NUMBERS = 4


def find_split_in_name(name: str) -> str | None:
    """The split that a word of a lower-case name gives, as in visdrone2019-det-val or instances_train2017."""
    match = _SPLIT_IN_NAME.search(name)
    return match and match[1].replace("trainval", "train") + ("-challenge" if match[2] else "")


def find_directory_split(directories: Iterable[str]) -> str | None:
    """The split of the innermost directory that is named for one and nothing else, unlike a clip called test_flight."""
    matches = filter(None, (_SPLIT_DIRECTORY.fullmatch(name.casefold()) for name in reversed(list(directories))))
    return next((match[1].replace("trainval", "train") for match in matches), None)


def is_split_list(path: Path) -> bool:
    """Whether a file is named for a split and holds names, unlike the label file of a clip called test_1."""
    if path.suffix.lower() not in _LIST_SUFFIXES or not _SPLIT_IN_NAME.search(path.stem.lower()):
        return False
    if not (rows := Rows(path, "(?!)").lines):
        return bool(_SPLIT_IN_NAME.fullmatch(path.stem.lower()))
    return sum(map(is_number, split_fields(rows[-1]))) < _MIN_LABEL_NUMBERS


def find_split_lists(root: Path, files: Iterable[Path]) -> dict[str, Path]:
    """The list of each split among `files`: those nearest to `root`, with the plainest names."""
    candidates: dict[tuple[int, bool], list[tuple[str, Path]]] = defaultdict(list)
    for path in files:
        if is_split_list(path) and (match := _SPLIT_IN_NAME.search(stem := path.stem.lower())):
            # SIRST also publishes an older, smaller split in idx_320.
            is_superseded = path.parent.name == "idx_320" and path.parent.with_name("idx_427").is_dir()
            if (depth := len(path.relative_to(root).parts) - 1) <= _MAX_LIST_DEPTH and not is_superseded:
                is_prefixed = not stem.startswith(match[0]) or path.suffix.lower() == ".csv"
                candidates[depth, is_prefixed].append((match[1], path))
    lists: dict[str, Path] = {}
    for split, path in candidates[min(candidates)] if candidates else ():
        if lists.setdefault(split, path) != path:
            raise DatasetError(f"{lists[split]} and {path} are both {split} lists: keep one")
    if "trainval" in lists:  # the published protocol trains on all of it
        lists |= {"train": lists["trainval"]}
        lists.pop("val", None)
    return {split: lists[split] for split in SPLITS if split in lists}


def assign_from_lists(lists: Mapping[str, Path], names: Iterable[str]) -> dict[str, str]:
    """The split of each listed name, in the lists' order. A row may also name a directory of frames.

    Raises:
        DatasetError: A list is empty, or a row matches no name, several names, or a name that is listed already.
    """
    members: dict[str, list[str]] = defaultdict(list)
    for name in (names := list(names)):
        members[name.rpartition("/")[0]].append(name)
    indices = NameIndex((name, [name]) for name in names), NameIndex(item for item in members.items() if item[0])
    assigned: dict[str, str] = {}
    for split, path in lists.items():
        rows = [line for line in read_text(path).splitlines() if line.strip(' \t",;')]
        previous_count = len(assigned)
        for number, line in enumerate(rows):
            spellings = (line, row := line.strip(" \t\"',;/"), re.split(r"[,;\t]| +", row)[0].strip("\"'"))
            matches = next(filter(None, (index.find(each) for each in spellings for index in indices)), [])
            if not matches and (
                row.startswith(("#", "sep=")) or (not number and _LIST_HEADER.fullmatch(spellings[-1]))
            ):
                continue
            if len(matches) != 1:
                cause = f"matches {len(matches)} files: add its directory" if matches else "has no image or video"
                raise DatasetError(f"{path}: {row[:200]} {cause}")
            for name in matches[0]:
                if (other := assigned.get(name)) == split:
                    raise DatasetError(f"{path} lists {name} 2 times: keep one")
                if other:
                    raise DatasetError(f"{name} is in both {lists[other]} and {path}: remove it from one")
                assigned[name] = split
        if len(assigned) == previous_count:
            raise DatasetError(f"{path} lists no images")
    return assigned

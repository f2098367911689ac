"""The options that decide a prepared data set's splits."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from smalltargets.errors import DatasetError, OptionError
from smalltargets.split_lists import SPLITS, assign_from_lists, find_split_lists
from smalltargets.splits import (
    Sequences,
    assign_by_ratio,
    assign_in_order,
    find_dominant_sequence,
    group_by_pattern,
    group_frames,
)

PAPER_RATIO = (6.0, 2.0, 2.0)
_NO_SEQUENCES = "the names show no sequences, so each image was assigned by itself; see --sequence"


@dataclass(frozen=True)
class Splitting:
    """`lists` is a directory with train.txt, val.txt or test.txt, and `ratio` is train:val or train:val:test.

    `sequence` is a regular expression; names in which it matches the same text stay in one split.
    """

    lists: Path | None = None
    ratio: tuple[float, ...] | None = None
    seed: int = 0
    sequence: str | None = None

    def __post_init__(self) -> None:
        if self.lists and self.ratio:
            raise OptionError("give list files or a ratio, not both")
        if self.ratio and not (len(self.ratio) in (2, 3) and min(self.ratio) >= 0 and 0 < sum(self.ratio) < math.inf):
            raise OptionError("a ratio is train:val or train:val:test, such as 6:2:2")
        try:
            re.compile(self.sequence or "")
        except re.error as error:
            raise OptionError(f"--sequence is not a regular expression: {error}") from error

    @property
    def requested(self) -> bool:
        return bool(self.lists or self.ratio)

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(SPLITS, self.ratio or PAPER_RATIO, strict=False))

    def assign(self, sequences: Sequences, previous: Mapping[str, str]) -> dict[str, str]:
        """Each name's split, which under a ratio stays its `previous` one. Names that are in no list are absent."""
        if self.lists:
            return _assign_from_directory(self.lists, sequences)
        if self.ratio and len(sequences) < sum(fraction > 0 for fraction in self.ratio):
            raise DatasetError(f"{len(sequences)} sequences are too few for that ratio (--sequence '' parts sequences)")
        return assign_by_ratio(sequences, self.weights, self.seed, previous)

    def assign_images(
        self,
        images: Mapping[str, Path],
        weights: Mapping[str, float] | None,
        previous: Mapping[str, str],
        notes: list[str],
        is_ordered: bool = False,
    ) -> dict[str, str]:
        """As `assign`, or by `weights` if given, with sequences told from the images. See `group_frames`."""
        sequences = (
            group_frames(images, is_ordered) if self.sequence is None else group_by_pattern(images, self.sequence)
        )
        if self.sequence is None and (key := find_dominant_sequence(sequences)):
            recording = sequences.pop(key)
            if weights or not self.lists:
                notes.append(f"{len(recording)} frames are one recording, so it was cut into consecutive parts")
                weights = weights or self.weights
                others = assign_by_ratio(sequences, weights, self.seed, previous)
                return assign_in_order(recording, weights, previous) | others
            sequences |= {name: [name] for name in recording}
        if not self.lists and len(sequences) == len(images) and _NO_SEQUENCES not in notes:
            notes.append(_NO_SEQUENCES)
        return assign_by_ratio(sequences, weights, self.seed, previous) if weights else self.assign(sequences, previous)


def _assign_from_directory(directory: Path, sequences: Sequences) -> dict[str, str]:
    lists = find_split_lists(directory, directory.iterdir() if directory.is_dir() else ())
    if not lists:
        raise DatasetError(f"{directory} is not a directory with train.txt, val.txt or test.txt")
    assigned = assign_from_lists(lists, (name for names in sequences.values() for name in names))
    for names in sequences.values():
        if len(examples := {assigned[name]: name for name in names if name in assigned}) > 1:
            assignments = " and ".join(f"{name} in {split}" for split, name in examples.items())
            raise DatasetError(f"the lists part one sequence or scene: {assignments} (--sequence '' allows that)")
    return assigned

"""Making splits by a seeded ratio, with each sequence kept whole and each item's split kept as others are added."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from smalltargets.io.discovery import get_natural_sort_key
from smalltargets.io.images import read_image, read_image_size
from smalltargets.io.pixels import to_grey

_MAX_SIZE_ERROR = 0.08  # of all items
_FRAME_NUMBER = re.compile(r"\d+$")
_DOMINANT_FRACTION = 0.9
_PROBED_PAIR_COUNT = 8
_MIN_FRAME_CORRELATION = 0.9
_MAX_FRAME_PIXELS = 70_000_000  # a larger image is a mosaic

Sequences = dict[str, list[str]]


def hash_to_unit_interval(seed: int, name: str) -> float:
    """A number from 0 to 1 that is the same on every machine and in every release."""
    digest = hashlib.sha256(f"{seed} {name}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6]) / (1 << 48)


def group_by_pattern(names: Iterable[str], pattern: str) -> Sequences:
    """Names in which `pattern` matches the same text are one sequence."""
    sequences: Sequences = defaultdict(list)
    for name in names:
        match = re.search(pattern, name)
        sequences[(match and match[0]) or name].append(name)
    return dict(sequences)


def group_frames(images: Mapping[str, Path], is_ordered: bool = False) -> Sequences:
    """Names that differ only by a final number are one sequence, in order.

    A prefix that nearly all names share, like SIRST's Misc_, is no evidence, so there neighbours must also look alike,
    unless `is_ordered` says that they are a recording.
    """
    groups: Sequences = defaultdict(list)
    for name in sorted(images, key=lambda name: get_natural_sort_key(Path(name))):
        groups[_FRAME_NUMBER.sub("*", name)].append(name)
    for key, names in [] if is_ordered else list(groups.items()):
        if len(names) >= _DOMINANT_FRACTION * len(images) and not _is_recording([images[name] for name in names]):
            del groups[key]
            groups |= {name: [name] for name in names}
    return dict(groups)


def assign_by_ratio(
    sequences: Sequences, ratio: Mapping[str, float], seed: int, previous: Mapping[str, str] = {}
) -> dict[str, str]:
    """Each name's split. A sequence's hash decides, unless it has a `previous` split or the sizes would be far off."""
    splits = [split for split, weight in ratio.items() if weight]
    fractions = np.array([ratio[split] for split in splits]) / sum(ratio.values())
    bounds, total = np.cumsum(fractions), sum(map(len, sequences.values()))
    expected_sizes = dict(zip(splits, (total * fractions).tolist(), strict=True))
    positions = {key: hash_to_unit_interval(seed, key) for key in sequences}
    pinned = {key: previous[name] for key, names in sequences.items() for name in names if previous.get(name) in splits}
    chosen = {key: splits[int(np.searchsorted(bounds[:-1], position))] for key, position in positions.items()} | pinned
    sizes = {split: sum(len(sequences[key]) for key in chosen if chosen[key] == split) for split in splits}
    movable = [key for key in sequences if key not in pinned]

    def get_surplus(split: str) -> float:
        return sizes[split] - expected_sizes[split]

    def move_sequence(key: str, split: str) -> None:
        sizes[chosen[key]] -= len(sequences[key])
        sizes[split] += len(sequences[key])
        chosen[key] = split

    for split, centre in 2 * list(zip(splits, (bounds - fractions / 2).tolist(), strict=True)):
        for key in sorted(movable, key=lambda key: abs(positions[key] - centre)):
            if all(abs(get_surplus(each)) <= min(_MAX_SIZE_ERROR * total, expected_sizes[each] / 2) for each in splits):
                break
            if len(sequences[key]) < get_surplus(chosen[key]) - get_surplus(split):  # it reduces the squared error
                move_sequence(key, split)
    for split in (split for split in splits if not sizes[split]):
        if spare := [key for key in movable if len(sequences[key]) < sizes[chosen[key]]]:
            move_sequence(min(spare, key=lambda key: (len(sequences[key]), positions[key])), split)
    return {name: chosen[key] for key, names in sequences.items() for name in names}


def assign_in_order(names: Sequence[str], ratio: Mapping[str, float], previous: Mapping[str, str]) -> dict[str, str]:
    """Cut one recording into consecutive parts, so that only the frames at a cut are neighbours across splits."""
    splits = [split for split, weight in ratio.items() if weight]
    assigned: dict[str, str] = {}
    for index, split in enumerate(splits):
        count = max(math.floor(len(names) * ratio[split] / sum(ratio.values()) + 0.5), 1)
        end = len(names) if split == splits[-1] else min(len(assigned) + count, len(names) - len(splits) + index + 1)
        assigned |= dict.fromkeys(names[len(assigned) : max(end, 0)], split)
    return assigned | {name: previous[name] for name in names if previous.get(name) in splits}


def find_dominant_sequence(sequences: Sequences) -> str | None:
    """The recording that holds nearly all the frames, which no ratio could keep whole."""
    key, total = max(sequences, key=lambda key: len(sequences[key])), sum(map(len, sequences.values()))
    return key if len(sequences[key]) >= max(_DOMINANT_FRACTION * total, 2) else None


def _is_recording(paths: Sequence[Path]) -> bool:
    """Whether neighbouring images typically show the same view."""
    if len(paths) < 2:
        return False
    starts = np.unique(np.linspace(0, len(paths) - 2, _PROBED_PAIR_COUNT).astype(int))
    failure_count = 0
    for start in starts:
        pair = paths[start : start + 2]
        sizes = set(map(read_image_size, pair))
        is_comparable = len(sizes) == 1 and math.prod(*sizes) <= _MAX_FRAME_PIXELS
        failure_count += int(not is_comparable or np.dot(*map(_read_thumbnail, pair)) <= _MIN_FRAME_CORRELATION)
        if failure_count > (len(starts) - 1) / 4:
            return False
    return True


def _read_thumbnail(path: Path) -> np.ndarray:
    """A vector of zero mean and unit norm."""
    step = max(min((image := read_image(path)).shape[:2]) // 256, 1)
    image = np.nan_to_num(np.ma.filled(to_grey(image[::step, ::step]), 0).astype(np.float32), posinf=0, neginf=0)
    pixels = cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA).ravel().astype(np.float64)
    pixels -= pixels.mean()
    return pixels / (np.linalg.norm(pixels) or 1)

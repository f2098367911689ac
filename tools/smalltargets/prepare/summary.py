"""What a preparation wrote, and everything that it left out."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from smalltargets.io.discovery import SIDECAR_SUFFIX_PATTERN, is_image
from smalltargets.jobs.journal import FORMAT, Entry
from smalltargets.objects import Objects

_AUXILIARY_FILE = re.compile(
    rf"readme.*|licen[cs]e.*|.*\.(txt|md|pdf|zip|ini|db|cache|aux\.xml|{SIDECAR_SUFFIX_PATTERN})"
)
_SIDES = (8, 16, 32, 96)
_SIDE_NAMES = ("under 8 px", "8 to 16 px", "16 to 32 px", "32 to 96 px", "96 px or more")


def describe_image(
    objects: Objects, size: tuple[int, int], names: Sequence[str], left_out: Iterable[Sequence[Any]]
) -> Entry:
    """One image's record. `objects` are those kept, and `left_out` has (reason, detail) for each of the others."""
    sides = np.searchsorted(_SIDES, np.sqrt(objects.areas), side="right")
    return {
        "size": list(size),
        "objects": np.bincount(objects.classes, minlength=len(names)).tolist(),
        "sides": np.bincount(sides, minlength=len(_SIDE_NAMES)).tolist(),
        "difficult": int(objects.difficult.sum()),
        "left_out": list(left_out),
    }


@dataclass
class Summary:
    names: Sequence[str]
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    objects: dict[str, Counter[str]] = field(default_factory=dict)
    sides: dict[str, Counter[str]] = field(default_factory=dict)
    image_sizes: set[tuple[int, int]] = field(default_factory=set)
    left_out: list[tuple[str, str, str, str]] = field(default_factory=list)  # split, image, reason, detail
    notes: list[str] = field(default_factory=list)

    def add_image(self, split: str, name: str, record: Entry) -> None:
        counts = self.counts.setdefault(split, Counter())
        counts.update({"images": 1, "objects": sum(record["objects"]), "difficult objects": record["difficult"]})
        counts.update(record.get("counts", {}))
        self.objects.setdefault(split, Counter()).update(dict(zip(self.names, record["objects"], strict=False)))
        self.sides.setdefault(split, Counter()).update(dict(zip(_SIDE_NAMES, record["sides"], strict=True)))
        self.image_sizes.add(tuple(record["size"]))
        self.left_out += [(split, name, reason, detail) for reason, detail in record["left_out"]]
        self.notes += record.get("notes", [])

    def add_unread_files(self, paths: Iterable[Path]) -> None:
        """Count the source's files that may hold images or labels."""
        for path in paths:
            if not _AUXILIARY_FILE.fullmatch(path.name.lower()):
                reason = "file outside the image directory" if is_image(path) else "file in a format that is not read"
                self.left_out.append(("", path.name, reason, str(path.parent.name)))

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "counts": self.counts,
            "objects_by_class": self.objects,
            "objects_by_side": self.sides,
            "smallest_image": min(self.image_sizes, key=math.prod),
            "largest_image": max(self.image_sizes, key=math.prod),
            "left_out": Counter(reason for _, _, reason, _ in self.left_out),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        data = self.as_dict()
        lines = []
        for title, table in (("Split", self.counts), ("Objects by class", self.objects), ("By side", self.sides)):
            lines.append(f"{title:26}" + "".join(f" {split:>10}" for split in table))
            for key in dict.fromkeys(key for column in table.values() for key in column):
                if any(column[key] for column in table.values()):
                    lines.append(f"  {key:24}" + "".join(f" {column[key]:>10}" for column in table.values()))
        lines.append("Images are {}x{} to {}x{}".format(*data["smallest_image"], *data["largest_image"]))
        lines.append("Left out (each is listed in left-out.csv)" if self.left_out else "Nothing was left out")
        for reason, count in data["left_out"].items():
            images = list(dict.fromkeys(image for _, image, why, _ in self.left_out if why == reason))
            lines.append(f"  {count:>7}  {reason}: {', '.join(images[:3])}{', ...' if images[3:] else ''}")
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])

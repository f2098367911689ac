"""What a format's module offers to the registry."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from smalltargets.formats.label_set import LabelSet
from smalltargets.objects import Objects, Split


@dataclass(frozen=True)
class Predictions:
    """A model's detections by scene. `image_ids` are COCO's, where the scenes are those of a split."""

    detections: Mapping[str, Objects]
    names: Sequence[str]
    oriented: bool
    image_ids: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Format:
    """
    Attributes:
        description: Its name in `--help` and in messages.
        read_label_set: Reads a user's own labels, for `smalltargets prepare`.
        write_predictions: Writes the format's files into a run's directory.
        output_names: The entries of that directory which it writes.
        suits_model: Whether a model with these class names, oriented or not, gets these files by default.
        read_split: Reads a labelled directory, given the split, the data set's version and any class names.
        field_counts: The numbers of fields that identify a row of its label files.
    """

    write_predictions: Callable[[Path, Predictions], object] | None = None
    output_names: tuple[str, ...] = ()
    suits_model: Callable[[Sequence[str], bool], bool] = lambda names, oriented: True
    read_split: Callable[[Path, str, str | None, Sequence[str]], Split] | None = None
    field_counts: Container[int] = ()
    read_label_set: Callable[[LabelSet], None] | None = None
    description: str = ""

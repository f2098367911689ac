"""Which clips train and which validate. A test split is never opened."""

from pathlib import Path

from gidnet.data.clips import Clip
from gidnet.data.datasets import find_dataset
from smalltargets.errors import DatasetError
from smalltargets.splits import assign_by_ratio, find_dominant_sequence, group_frames

_MIN_SEQUENCE_COUNT = 4  # with fewer, a held-out sequence would cost over a quarter of the data


def split_training_clips(directory: Path, val_fraction: float) -> tuple[list[Clip], list[Clip]]:
    """Without a val split, whole sequences of the training split are held out: the same ones for every seed."""
    splits = find_dataset(directory).splits
    clips = splits.get("train", [])
    if not clips or (val_fraction >= 1 and "val" not in splits):
        raise DatasetError(f"{directory} has nothing to train on: it needs a train split, and val_share below 1")
    if "val" in splits or len(clips) * val_fraction < 1:
        return clips, splits.get("val", [])
    sequences = group_frames({clip.name: clip.source.files[0] for clip in clips if not clip.is_temporal})
    sequences |= {f"{clip.name}/": [clip.name] for clip in clips if clip.is_temporal}
    if len(sequences) < _MIN_SEQUENCE_COUNT:
        return clips, []
    dominant = dict.fromkeys(sequences.get(find_dominant_sequence(sequences) or "", ()), "train")
    assigned = assign_by_ratio(sequences, {"train": 1 - val_fraction, "val": val_fraction}, 0, dominant)
    return [c for c in clips if assigned[c.name] == "train"], [c for c in clips if assigned[c.name] == "val"]

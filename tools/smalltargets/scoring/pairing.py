"""Putting each scene's truth beside its detections."""

from collections.abc import Mapping

import numpy as np

from smalltargets.errors import InputError
from smalltargets.objects import Objects, Scene, Split


def pair_scenes(split: Split, detections: Mapping[str, Objects]) -> list[tuple[Scene, Objects, Objects]]:
    """(scene, truth, detections) in the split's order. A scene that `detections` lacks has none."""
    if unknown := detections.keys() - {scene.name for scene in split.scenes}:
        raise InputError(f"there are detections for {min(unknown)}, which is not in the split being scored")
    pairs = []
    for scene in split.scenes:
        if scene.objects is None:
            raise InputError(f"{scene.name} has no labels, so it cannot be scored")
        predictions = detections.get(scene.name) or Objects.empty()
        if not (np.isfinite(predictions.coords).all() and np.isfinite(predictions.scores).all()):
            raise InputError(f"a detection in {scene.name} has a coordinate or score that is not finite")
        pairs.append((scene, scene.objects, predictions))
    if not any((truth.classes < len(split.names)).any() for _, truth, _ in pairs):
        raise InputError("the split has no labelled objects to score against")
    return pairs

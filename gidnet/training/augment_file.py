"""A saved albumentations pipeline as an extra augmentation."""

import os
from pathlib import Path

import numpy as np

from smalltargets.errors import InputError, import_extra


class AlbumentationsFile:
    """The pipeline sees each crop as float32 from 0 to 1, and must keep its size."""

    def __init__(self, path: Path) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # importing it would otherwise call the network
        albumentations = import_extra("albumentations", "augment")
        try:
            self.pipeline = albumentations.load(path, "json" if path.suffix.lower() == ".json" else "yaml")
        except Exception as error:  # it raises whatever its parsers and transforms do
            raise InputError(f"{path} is not a saved albumentations pipeline: {error}") from error

    def __call__(self, image: np.ndarray, mask: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        low, spread = image.min(), max(np.ptp(image), 1)
        self.pipeline.set_random_seed(seed)
        result = self.pipeline(image=(image - low) / spread, mask=mask)
        if result["image"].shape != image.shape:
            raise InputError(
                "the --augment pipeline changes the image's size: use the recipe's crops and zoom for that"
            )
        return result["image"] * spread + low, result["mask"]

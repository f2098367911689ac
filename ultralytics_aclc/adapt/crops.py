"""Random crops of unlabelled images, at the scales at which a model meets them."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import batched, count
from pathlib import Path

import cv2
import numpy as np
import torch

from smalltargets.concurrency import get_worker_count, map_concurrently
from smalltargets.io.contrast import BandChoice, EightBitReader
from smalltargets.io.images import open_image

_MAX_SIDE = 320
_MAX_REDUCTION = 4  # a larger scene is tiled, not shrunk
_PADDING = 114  # Ultralytics' grey


def generate_batches(
    paths: Sequence[Path], imgsz: int, channels: int, batch_size: int, seed: int
) -> Generator[torch.Tensor]:
    """Endless NCHW batches from 0 to 1. Each pass takes every image once."""
    side = max(min(imgsz, _MAX_SIDE) // 32 * 32, 64)

    def read_crop(item: tuple[int, int]) -> np.ndarray:
        rng = np.random.default_rng((seed, *item))
        with closing(open_image(paths[item[1]], channels)) as image:
            reduction = min(max(image.size) / imgsz, _MAX_REDUCTION)
            step = math.exp(
                rng.uniform(math.log(0.8 * min(reduction, max(1, reduction / 2))), math.log(1.2 * reduction))
            )
            size = np.minimum(max(round(side * step), 1), image.size)
            corner = rng.integers(np.subtract(image.size, size).astype(np.int64) + 1)
            pixels = EightBitReader(image, BandChoice(channels)).read((*corner, *corner + size))
        pixels = cv2.resize(pixels, np.clip((size / step).round().astype(int), 1, side).tolist())
        if channels == 1 and pixels.ndim == 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
        crop = np.full((side, side, channels), _PADDING, np.uint8)
        crop[: pixels.shape[0], : pixels.shape[1]] = np.atleast_3d(pixels)
        return crop[:, :: rng.choice((-1, 1)), :: -1 if channels == 3 else 1]

    rng = np.random.default_rng(seed)
    items = ((epoch, int(index)) for epoch in count() for index in rng.permutation(len(paths)))
    for crops in batched(map_concurrently(read_crop, items, get_worker_count()), batch_size, strict=False):
        yield torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255

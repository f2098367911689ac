"""Generated infrared scenes, for trying the commands with no download."""

from pathlib import Path

import cv2
import numpy as np

from smalltargets.files import write_text
from smalltargets.io.images import write_image


def generate_clouds(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """A smooth float32 background, in grey levels."""
    layers = (
        cv2.resize(
            rng.normal(0, cell / 4, (height // cell + 2, width // cell + 2)),
            (width, height),
            interpolation=cv2.INTER_CUBIC,
        )
        for cell in (64, 24, 10)
    )
    return (90 + np.sum(list(layers), axis=0)).astype(np.float32)


def add_target(frame: np.ndarray, x: float, y: float, sigma: float = 1.3, peak: float = 80) -> np.ndarray:
    """Add a Gaussian spot to a float frame, and return its mask."""
    rows, columns = np.ogrid[: frame.shape[0], : frame.shape[1]]
    spot = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
    frame += peak * spot
    return spot > 0.3


def add_sensor_noise(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The frame as an 8-bit sensor would give it."""
    return (frame + rng.normal(0, 1.5, frame.shape)).clip(0, 255).astype(np.uint8)


def write_demo_set(directory: Path, train: int = 80, test: int = 20, size: int = 128) -> Path:
    rng = np.random.default_rng(0)
    names = [f"scene_{index:03}" for index in range(train + test)]
    for name in names:
        frame, mask = generate_clouds(rng, size, size), np.zeros((size, size), bool)
        for _ in range(rng.integers(1, 4)):
            x, y = rng.uniform(4, size - 4, 2)
            mask |= add_target(frame, x, y, rng.uniform(0.9, 2), rng.uniform(35, 110))
        write_image(directory / "images" / f"{name}.png", add_sensor_noise(frame, rng))
        write_image(directory / "masks" / f"{name}.png", mask.astype(np.uint8) * 255)
    write_text(directory / "train.txt", "\n".join(names[:train]) + "\n")
    write_text(directory / "test.txt", "\n".join(names[train:]) + "\n")
    return directory

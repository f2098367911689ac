"""8-connected blobs, found in time that follows the set pixels more than the frame."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class Blobs:
    """Every set pixel's position and blob number. Pixel centres are at whole coordinates."""

    x: np.ndarray
    y: np.ndarray
    label: np.ndarray
    count: int

    def __len__(self) -> int:
        return self.count

    def sum_per_blob(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Each blob's sum of per-pixel weights; without weights, its area."""
        return np.bincount(self.label, weights, self.count)

    def max_per_blob(self, values: np.ndarray) -> np.ndarray:
        peaks = np.full(self.count, -np.inf)
        np.maximum.at(peaks, self.label, values.astype(np.float64))
        return peaks

    def compute_centres_xy(self, weights: np.ndarray | None = None) -> np.ndarray:
        moments = [self.sum_per_blob(axis if weights is None else axis * weights) for axis in (self.x, self.y)]
        return np.stack(moments, axis=1) / self.sum_per_blob(weights)[:, None]

    def compute_boxes_xyxy(self) -> np.ndarray:
        """Right and bottom are exclusive."""
        sides = (
            -self.max_per_blob(-self.x),
            -self.max_per_blob(-self.y),
            self.max_per_blob(self.x) + 1,
            self.max_per_blob(self.y) + 1,
        )
        return np.stack(sides, axis=1).astype(int)


def find_blobs(mask: np.ndarray) -> Blobs:
    rows, columns = find_occupied_lines(mask.max(axis=1)), find_occupied_lines(mask.max(axis=0))
    blobs = label_pixels(mask[rows][:, columns])
    return Blobs(columns[blobs.x], rows[blobs.y], blobs.label, blobs.count)


def group_pixels(x: np.ndarray, y: np.ndarray, shape: tuple[int, ...]) -> Blobs:
    """`find_blobs` for a mask of `shape` whose set pixels are given row by row."""
    rows, columns = (
        find_occupied_lines(np.bincount(axis, minlength=length) > 0) for axis, length in zip((y, x), shape, strict=True)
    )
    mask = np.zeros((len(rows), len(columns)), bool)
    mask[rows.searchsorted(y), columns.searchsorted(x)] = True
    blobs = label_pixels(mask)
    return Blobs(x, y, blobs.label, blobs.count)


def find_occupied_lines(occupied: np.ndarray) -> np.ndarray:
    """The occupied rows or columns, with one empty line after each run to keep blobs apart."""
    keep = occupied.copy()
    keep[1:] |= occupied[:-1]
    return np.flatnonzero(keep)


def label_pixels(mask: np.ndarray) -> Blobs:
    pixels = np.flatnonzero(mask)
    if not pixels.size:
        return Blobs(pixels, pixels, pixels, 0)
    count, labels = cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8), connectivity=8)
    y, x = np.divmod(pixels, mask.shape[1])
    return Blobs(x, y, labels.ravel()[pixels] - 1, count - 1)

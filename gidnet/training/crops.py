"""Drawing batches of crops from a frame store, with tensor operations that run on a CPU or in a CUDA graph."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gidnet.training.frame_store import FrameStore
from gidnet.training.photometric import augment_intensities, draw_factor, draw_uniform
from gidnet.training.recipe import Recipe

_ASPECT_JITTER = 1.25
_UNIFORM = -1.0  # an anchor coordinate that stands for a uniformly random position


class Batch(NamedTuple):
    images: Tensor  # (N, 1, size, size) float32
    labels: Tensor  # (N, 1, size, size) uint8, with the values of label_maps
    source_indices: Tensor  # (N,)


class CropSampler:
    """Each crop covers an anchor: a target, a point of clutter or a random position. Uses torch's global generator."""

    def __init__(
        self,
        store: FrameStore,
        source_weights: list[float],
        source_has_masks: list[bool],
        recipe: Recipe,
        device: torch.device,
    ) -> None:
        self.recipe, self.device = recipe, device
        frame_table, anchor_table, weights = _build_anchor_table(store, source_weights, recipe)
        self.pixels, self.labels, self.frames, self.anchors, self.cumulative_weights, self.source_has_masks = (
            torch.from_numpy(np.asarray(array)).to(device)
            for array in (
                *(store.pixels.get_view(), store.labels.get_view(), frame_table, anchor_table),
                *(np.cumsum(weights) / weights.sum(), source_has_masks),
            )
        )

    def sample_batch(self, size: int, settled: bool = False) -> Batch:
        """In the `settled` stage, crops of frames with masks are exact copies."""
        recipe = self.recipe
        count = max(round(recipe.batch * (recipe.crops[-1] / size) ** 2), 1)
        # Stratified, so that every batch has each data set's share.
        quantiles = torch.rand(count, dtype=torch.float64, device=self.device) + torch.arange(count, device=self.device)
        rows = torch.searchsorted(self.cumulative_weights, quantiles / count).clamp(max=len(self.anchors) - 1)
        frames = self.frames[rows]
        source_indices = frames[:, 3]
        augmented = ~(self.source_has_masks[source_indices] & settled).view(-1, 1, 1, 1)
        images, labels = self._extract_crops(frames, self.anchors[rows], size, augmented)
        if recipe.rotate:
            images, labels = _rotate_crops(images, labels, math.radians(recipe.rotate), augmented)
        images, labels = augment_intensities(images, labels, recipe, augmented)
        transposed = augmented & (draw_uniform(images) < 0.5)
        return Batch(
            torch.where(transposed, images.mT, images), torch.where(transposed, labels.mT, labels), source_indices
        )

    def _extract_crops(self, frames: Tensor, anchors: Tensor, size: int, augmented: Tensor) -> tuple[Tensor, Tensor]:
        """Zoomed and flipped crops: bilinear for the image and nearest for the labels."""
        recipe = self.recipe
        augmented, offset, frame_wh = augmented.view(-1, 1), frames[:, :1], frames[:, 1:3]
        zoom = draw_uniform(anchors, *map(math.log, recipe.zoom)).exp()
        aspect = draw_factor(anchors, _ASPECT_JITTER)
        zoomed = augmented & (draw_uniform(anchors) < recipe.zoom_share)
        step_xy = torch.where(zoomed, torch.cat((aspect, 1 / aspect), 1) / zoom, 1)
        span_xy = step_xy * size
        anchors = torch.where(anchors == _UNIFORM, torch.rand_like(anchors) * frame_wh, anchors)
        corner = (anchors - (0.1 + 0.8 * torch.rand_like(anchors)) * span_xy).minimum(frame_wh - span_xy).clamp(min=0)
        corner = torch.where(zoomed, corner, corner.floor())
        axis = torch.arange(size, device=self.device)
        flipped = augmented & (torch.rand_like(anchors) < 0.5)
        positions = corner[..., None] + torch.where(flipped[..., None], size - 1 - axis, axis) * step_xy[..., None]

        def get_indices(coordinates: Tensor) -> tuple[Tensor, Tensor]:
            """Flat row and column indices, mirrored where the frame is smaller than the crop."""
            period = 2 * frame_wh[..., None]
            wrapped = coordinates.long() % period
            x, y = wrapped.minimum(period - 1 - wrapped).unbind(1)
            return (offset + y * frame_wh[:, :1])[:, None, :, None], x[:, None, None, :]

        (top, left), (bottom, right) = get_indices(positions), get_indices(positions + 1)
        weight_x, weight_y = positions.frac().unbind(1)
        upper, lower = (
            self.pixels.take(row + left).float().lerp(self.pixels.take(row + right).float(), weight_x[:, None, None, :])
            for row in (top, bottom)
        )
        return upper.lerp(lower, weight_y[:, None, :, None]), self.labels.take(torch.add(*get_indices(positions + 0.5)))


def _build_anchor_table(
    store: FrameStore, source_weights: list[float], recipe: Recipe
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each anchor: its frame's offset, width, height and source index; its x and y; and its probability."""
    frame_counts = np.bincount([record.source_index for record in store.records])
    frames, anchors, weights = [], [], []
    for record in store.records:
        target_count, clutter_count = len(record.targets_xy), len(record.clutter_xy)
        target_weight = recipe.target_share if target_count else 0
        clutter_weight = min(recipe.target_share + recipe.clutter_share, 1) - target_weight if clutter_count else 0
        anchor_weights = np.r_[
            np.full(target_count, target_weight / max(target_count, 1)),
            clutter_weight * np.diff(np.linspace(0, 1, clutter_count + 1) ** 0.5),  # the strongest most often
            1 - target_weight - clutter_weight,
        ]
        weights.append(anchor_weights * source_weights[record.source_index] / frame_counts[record.source_index])
        anchors += [record.targets_xy, record.clutter_xy, np.full((1, 2), _UNIFORM)]
        frames.append((record.offset, record.width, record.height, record.source_index))
    frame_table = np.repeat(np.array(frames, np.int64), list(map(len, weights)), axis=0)
    return frame_table, np.concatenate(anchors).astype(np.float32), np.concatenate(weights)


def _rotate_crops(images: Tensor, labels: Tensor, max_radians: float, augmented: Tensor) -> tuple[Tensor, Tensor]:
    angle = draw_uniform(images, -max_radians, max_radians)[:, 0]
    x = (torch.arange(images.shape[-1], device=images.device) * 2 + 1) / images.shape[-1] - 1
    y = x[:, None]
    grid = torch.stack((x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()), dim=-1)
    rotated_images = F.grid_sample(images, grid, "bilinear", "reflection", align_corners=False)
    rotated_labels = F.grid_sample(labels.float(), grid, "nearest", "reflection", align_corners=False).byte()
    return torch.where(augmented, rotated_images, images), torch.where(augmented, rotated_labels, labels)

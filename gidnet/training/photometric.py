"""Intensity augmentations of a batch of stretched crops, which imitate other cameras."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from gidnet.stretch import Stretch
from gidnet.training.label_maps import BACKGROUND, IGNORED
from gidnet.training.recipe import Recipe

_MIN_CROP_SPREAD = 0.06  # of the frame's; less would magnify an 8-bit frame's rounding steps into targets


def draw_uniform(batch: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """One value per item of `batch`, shaped to broadcast against it."""
    return torch.rand(len(batch), *[1] * (batch.ndim - 1), device=batch.device) * (high - low) + low


def draw_factor(batch: Tensor, limit: float) -> Tensor:
    """Log-uniform from 1 / `limit` to `limit`."""
    return (draw_uniform(batch, -1, 1) * math.log(limit)).exp()


def augment_intensities(images: Tensor, labels: Tensor, recipe: Recipe, enabled: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the recipe's intensity keys to the crops that are `enabled`."""
    original, stretch = images, Stretch()
    if recipe.blur:  # a negative amount sharpens
        amount = draw_uniform(images, -recipe.blur, recipe.blur) * (draw_uniform(images) < 0.3)
        images = images.lerp(F.avg_pool2d(images, 3, 1, 1, count_include_pad=False), amount)
    if recipe.noise:
        line_noise = torch.randn_like(images[:, :, :1]) * (draw_uniform(images) < 0.3)
        images = images + (torch.randn_like(images) + 0.5 * line_noise) * (recipe.noise * draw_uniform(images) ** 4)
    if recipe.restretch:
        sample = images[..., ::3, ::3].flatten(1).sort().values[..., None, None, None]
        cut = int(stretch.tail * sample.shape[1])
        spread = (sample[:, -1 - cut] - sample[:, cut]).clamp(min=_MIN_CROP_SPREAD)
        restretched = (images - sample[:, sample.shape[1] // 2]) / spread
        images = torch.where(draw_uniform(images) < recipe.restretch, restretched, images)
    if recipe.tone:  # a monotonic curve, with one slope below a random level and another above it
        distance = images - draw_uniform(images, -0.3, 0.3)
        images = images + draw_uniform(images, -recipe.tone, recipe.tone) * ((distance**2 + 0.04).sqrt() - 0.2)
    images = (images * draw_factor(images, recipe.contrast)).clamp(-stretch.limit, stretch.limit)
    if recipe.invert:  # no target in the wrong polarity is what lets prediction choose the right one
        inverted = enabled & (draw_uniform(images) < recipe.invert)
        images = torch.where(inverted, -images, images)
        labels = torch.where(inverted & (labels != IGNORED), BACKGROUND, labels)
    return torch.where(enabled, images, original), labels

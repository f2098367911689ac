"""Losses of (N, 1, H, W) logits against masks of 0 and 1. All compute in fp32."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_IMAGE = (1, 2, 3)
FAR_LOGIT = 100.0  # finite, so that an image without a target gives 0 and not NaN
_AREA_WINDOW = 15  # an object up to about this side has a total weight of 1; larger ones have more
_MAX_IMAGE_WEIGHT = 10  # of all its objects, so that one swarm does not decide a step
_BACKGROUND_WEIGHT = 0.1  # so that a false blob of 10 pixels weighs as much as a target
_EDGE_WEIGHT = 0.01  # within 2 pixels of an object, where the outline channel decides


def sls_loss(logits: Tensor, masks: Tensor, eps: float = 1e-6) -> Tensor:
    """The scale and location sensitive loss (GIDNet, equations 22-28).

    Beta is an image's fraction of the batch's target pixels. An image with no target has no centroid,
    so it has no weight in either term.
    """
    probabilities, masks = logits.float().sigmoid(), masks.float()
    predicted, target = probabilities.sum(_IMAGE), masks.sum(_IMAGE)
    gap = ((predicted - target) / 2) ** 2
    alpha = (torch.minimum(predicted, target) + gap + eps) / (torch.maximum(predicted, target) + gap + eps)
    beta = target / target.sum().clamp(min=1)
    scale = (beta * (1 - alpha * _compute_soft_iou(probabilities, masks, _IMAGE, eps))).sum()

    (length_p, angle_p), (length_g, angle_g) = (
        _compute_polar_centroid(probabilities, eps),
        _compute_polar_centroid(masks, eps),
    )
    length = torch.minimum(length_p, length_g) / (torch.maximum(length_p, length_g) + eps)
    angle = 4 / math.pi**2 * (angle_p - angle_g) ** 2
    return scale + ((1 - length + angle) * (target > 0)).mean()


def image_iou_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Soft IoU per image, so that a small target counts as much as a large one."""
    return 1 - _compute_soft_iou(logits.float().sigmoid(), masks.float(), _IMAGE, 1.0).mean()


def pooled_iou_loss(logits: Tensor, masks: Tensor, groups: Tensor | None = None) -> Tensor:
    """Soft IoU over the whole batch, as IoU is scored; or over each row of the (G, N) `groups`, weighted by size."""
    probabilities, masks = logits.float().sigmoid(), masks.float()
    groups = masks.new_ones(1, len(masks)) if groups is None else groups.float()
    overlap, total = ((groups * part.sum(_IMAGE)).sum(1) for part in (probabilities * masks, probabilities + masks))
    return ((1 - (overlap + 1) / (total - overlap + 1)) * groups.mean(1)).sum()


def pixel_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy per thousand pixels. Unlike soft IoU, it still pushes on a confident mistake."""
    return 1000 * F.binary_cross_entropy_with_logits(logits.float(), masks.float())


def peak_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy of each image's best target pixel. Soft IoU has no gradient left for a target that is missed."""
    best = logits.float().masked_fill(masks == 0, -FAR_LOGIT).amax(_IMAGE)
    has_target = masks.float().amax(_IMAGE)
    return (F.softplus(-best) * has_target).sum() / has_target.sum().clamp(min=1)


def confidence_loss(logits: Tensor, objects: Tensor, ignored: Tensor) -> Tensor:
    """Cross-entropy per image, weighted so that its optimum estimates the probability that a blob is a target."""
    objects, radius = objects.float(), _AREA_WINDOW // 2
    row_sums = F.avg_pool2d(objects, (1, _AREA_WINDOW), 1, (0, radius), divisor_override=1)
    local_area = F.avg_pool2d(row_sums, (_AREA_WINDOW, 1), 1, (radius, 0), divisor_override=1)
    background_weights = torch.where(F.max_pool2d(objects, 5, 1, 2) > 0, _EDGE_WEIGHT, _BACKGROUND_WEIGHT) * ~ignored
    object_weights = objects / local_area.clamp(min=1)
    object_weights = object_weights / (object_weights.sum(_IMAGE, keepdim=True) / _MAX_IMAGE_WEIGHT).clamp(min=1)
    weights = torch.where(objects > 0, object_weights, background_weights)
    return (F.binary_cross_entropy_with_logits(logits.float(), objects, reduction="none") * weights).sum() / len(logits)


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sls": sls_loss,
    "image_iou": image_iou_loss,
    "pooled_iou": pooled_iou_loss,
    "pixel": pixel_loss,
    "peak": peak_loss,
}


def _compute_soft_iou(probabilities: Tensor, masks: Tensor, dims: tuple[int, ...], eps: float) -> Tensor:
    overlap = (probabilities * masks).sum(dims)
    return (overlap + eps) / (probabilities.sum(dims) + masks.sum(dims) - overlap + eps)


def _compute_polar_centroid(weights: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    def compute_mean_position(profile: Tensor) -> Tensor:
        positions = torch.arange(profile.shape[1], device=profile.device)
        return (profile * positions).sum(1) / (profile.sum(1) + eps) + eps

    x, y = compute_mean_position(weights.sum((1, 2))), compute_mean_position(weights.sum((1, 3)))
    return torch.hypot(x, y), torch.atan2(y, x)

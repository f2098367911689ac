"""Inner-CIoU and the box losses that the paper compares it with.

Each measure takes broadcastable xyxy boxes (..., 4) and returns a similarity (..., 1), as Ultralytics' `bbox_iou`
does. The loss is one minus that.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.utils.metrics import bbox_iou

from ultralytics_aclc.constants import CHECKPOINT_MODULE

_EPS = 1e-7


def inner_ciou(box1: Tensor, box2: Tensor, ratio: float = 1.15) -> Tensor:
    """CIoU with its IoU term taken on boxes scaled by `ratio` about their centres (eq. 17-20)."""
    if not 0 < ratio < math.inf:
        raise ValueError(f"the Inner-CIoU ratio must be a positive number, not {ratio}")
    box1, box2 = _upcast_to_fp32(box1), _upcast_to_fp32(box2)
    inner = bbox_iou(_scale_boxes(box1, ratio), _scale_boxes(box2, ratio), xywh=False)
    return bbox_iou(box1, box2, xywh=False, CIoU=True) + (inner - bbox_iou(box1, box2, xywh=False))


def diou(box1: Tensor, box2: Tensor) -> Tensor:
    return bbox_iou(_upcast_to_fp32(box1), _upcast_to_fp32(box2), xywh=False, DIoU=True)


def siou(box1: Tensor, box2: Tensor) -> Tensor:
    """IoU less the mean of SIoU's angle-aware distance cost and its shape cost (theta 4)."""
    box1, box2 = _upcast_to_fp32(box1), _upcast_to_fp32(box2)
    (low1, high1), (low2, high2) = box1.chunk(2, -1), box2.chunk(2, -1)
    offset = (low1 + high1 - low2 - high2) / 2
    hull = high1.maximum(high2) - low1.minimum(low2) + _EPS
    # The angle cost is sin(2 alpha). Written without arcsin, it has a finite gradient where the centres meet.
    angle = 2 * (offset[..., :1] * offset[..., 1:]).abs() / (offset.square().sum(-1, keepdim=True) + _EPS)
    distance = 1 - ((angle - 2) * (offset / hull).square()).exp()
    size1, size2 = high1 - low1, high2 - low2
    shape = (1 - (-(size1 - size2).abs() / (size1.maximum(size2) + _EPS)).exp()) ** 4
    return bbox_iou(box1, box2, xywh=False) - (distance + shape).sum(-1, keepdim=True) / 2


def _upcast_to_fp32(box: Tensor) -> Tensor:
    return box.to(torch.promote_types(box.dtype, torch.float32))


def _scale_boxes(box: Tensor, ratio: float) -> Tensor:
    low, high = box.chunk(2, -1)
    margin = (high - low) * ((ratio - 1) / 2)
    return torch.cat((low - margin, high + margin), -1)


class BoxLoss(nn.Module):
    """Ultralytics' box loss with another measure in place of CIoU. Its distribution term is kept."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, stock: nn.Module, name: str, ratio: float) -> None:
        super().__init__()
        self.stock, self.name, self.ratio = stock, name, ratio

    def forward(
        self,
        distribution: Tensor,
        boxes: Tensor,
        anchors: Tensor,
        targets: Tensor,
        scores: Tensor,
        total_score: Tensor,
        foreground: Tensor,
        *rest: Any,
    ) -> tuple[Tensor, Tensor]:
        _, distribution_loss = self.stock(distribution, boxes, anchors, targets, scores, total_score, foreground, *rest)
        chosen = foreground.nonzero(as_tuple=True)
        if self.name == "inner-ciou":
            similarity = inner_ciou(boxes[chosen], targets[chosen], self.ratio)
        else:
            similarity = {"diou": diou, "siou": siou}[self.name](boxes[chosen], targets[chosen])
        return ((1 - similarity) * scores[chosen].sum(-1, keepdim=True)).sum() / total_score, distribution_loss

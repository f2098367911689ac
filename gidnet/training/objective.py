"""A recipe's total loss on a batch."""

import torch
from torch import Tensor

from gidnet.nn.losses import FAR_LOGIT, LOSSES, confidence_loss, pooled_iou_loss
from gidnet.training.crops import Batch
from gidnet.training.label_maps import BODY, IGNORED, TARGET


def compute_loss(
    logits: Tensor, batch: Batch, loss_weights: dict[str, float], confidence_weight: float, source_count: int
) -> Tensor:
    """Without a confidence channel, an object's body is part of its target, since only that keeps it in one piece."""
    logits, labels, has_confidence = logits.float(), batch.labels, logits.shape[1] > 1
    objects, ignored = (labels == TARGET) | (labels == BODY), labels == IGNORED
    masks = labels == TARGET if has_confidence else objects
    # A pixel with this logit and no target adds nothing to any loss, and gets no gradient.
    outline = logits[:, :1].masked_fill(ignored | (objects & ~masks), -FAR_LOGIT)
    # Pooled by data set, so that one's large targets do not outweigh another's small ones.
    groups = batch.source_indices == torch.arange(source_count, device=labels.device)[:, None]
    terms = [
        weight * (pooled_iou_loss(outline, masks, groups) if name == "pooled_iou" else LOSSES[name](outline, masks))
        for name, weight in loss_weights.items()
    ]
    if has_confidence:
        terms.append(confidence_weight * confidence_loss(logits[:, 1:], objects, ignored))
    return torch.stack(terms).sum()

"""A detection head that computes boxes only at the anchors that score above a threshold.

The box branch is a quarter of a small network's work, and nearly all its anchors are background.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from ultralytics.nn.modules import Conv

from ultralytics_aclc.folding import replace_layer


def supports_sparse_head(network: Any) -> bool:
    """Whether every box and angle branch is Ultralytics', with its norms fused: two 3x3 convolutions and a 1x1."""
    head = network.model[-1]
    return all(
        list(map(type, branch)) == [Conv, Conv, nn.Conv2d]
        and all(type(block.conv) is nn.Conv2d and not hasattr(block, "bn") for block in branch[:2])
        and all((block.conv.kernel_size, block.conv.groups) == ((3, 3), 1) for block in branch[:2])
        for branch in (*head.cv2, *getattr(head, "cv4", ()))
    )


class SparseDetector(nn.Module):
    """Takes over a fused network. Gives the columns of its output whose best class logit exceeds `min_logit`.

    Shape:
        Input: (1, C, H, W) images and a (1,) `min_logit`.
        Output: (1, 4 + classes [+ 1], K) columns, with boxes in cells and relative to their anchor's centre; and
        (1, 3, K) integer anchors: cell x, cell y and stride. No position is a float, which bf16 would round.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.body, self.head = network, network.model[-1]
        replace_layer(network.model, len(network.model) - 1, nn.Identity())
        self.strides = [int(stride) for stride in self.head.stride]
        self.boxes = nn.ModuleList(map(_SparseBranch, self.head.cv2))
        self.angles = nn.ModuleList(map(_SparseBranch, getattr(self.head, "cv4", ())))

    def forward(self, images: Tensor, min_logit: Tensor) -> tuple[Tensor, Tensor]:
        levels = [self._run_level(*level, min_logit) for level in enumerate(self.body(images))]
        anchors, logits, bins, *angles = (torch.cat(parts).T[None] for parts in zip(*levels, strict=True))
        if angles and self.head._squash_angle:
            angles = [(angles[0].sigmoid() - 0.25) * torch.pi]
        boxes = self.head.decode_bboxes(self.head.dfl(bins.contiguous()), bins.new_zeros(1, 2, 1), *angles)
        return torch.cat((boxes, logits.sigmoid(), *angles), 1), anchors

    def _run_level(self, index: int, features: Tensor, min_logit: Tensor) -> list[Tensor]:
        """A row for each selected anchor, in each of: anchors, class logits, box bins and, if oriented, angles."""
        logits = self.head.cv3[index](features)
        is_first = _number_cells(torch.ones_like(logits[0, 0], dtype=torch.bool)) == 1  # no tensor is ever empty
        is_selected = (logits.amax(1)[0] > min_logit) | is_first
        is_near = F.max_pool2d(is_selected[None, None].float(), 3, 1, 1)[0, 0] > 0
        cells, near_cells = is_selected.nonzero(), is_near.nonzero()
        torch._check(cells.shape[0] > 0)
        neighbours = _find_neighbours(torch.ones_like(is_near), near_cells), _find_neighbours(is_near, cells)
        rows = features.permute(0, 2, 3, 1).flatten(0, 2)
        return [
            F.pad(cells.flip(1), (0, 1), value=self.strides[index]),
            logits.permute(0, 2, 3, 1)[0][cells[:, 0], cells[:, 1]],
            *(branches[index](rows, neighbours) for branches in (self.boxes, self.angles) if branches),
        ]


class _SparseBranch(nn.Module):
    """Convolutions as matrix products over gathered rows."""

    def __init__(self, branch: Any) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(_to_linear(block.conv), block.act) for block in branch[:2])
        self.output = _to_linear(branch[2])

    def forward(self, rows: Tensor, neighbours: tuple[Tensor, Tensor]) -> Tensor:
        for block, indices in zip(self.blocks, neighbours, strict=True):
            rows = block(F.pad(rows, (0, 0, 1, 0))[indices].flatten(1))  # row 0 is the convolution's zero padding
        return self.output(rows)


def _number_cells(mask: Tensor) -> Tensor:
    """The set cells of an HxW mask numbered from 1, and 0 in the others."""
    return mask.flatten().long().cumsum(0).view_as(mask) * mask


def _find_neighbours(has_row: Tensor, cells: Tensor) -> Tensor:
    """For each of (K, 2) yx `cells`, the numbers of the 3x3 cells around it among those set in `has_row`."""
    offsets = torch.arange(9)
    return F.pad(_number_cells(has_row), (1, 1, 1, 1))[cells[:, :1] + offsets // 3, cells[:, 1:] + offsets % 3]


def _to_linear(conv: nn.Conv2d) -> nn.Linear:
    weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight, requires_grad=False), conv.bias  # type: ignore[assignment]
    return linear

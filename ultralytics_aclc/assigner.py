"""Task-aligned assignment over each box's own candidate anchors, in place of every box times every anchor."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.utils.ops import xywh2xyxy, xywhr2xyxyxyxy, xyxy2xywh

from ultralytics_aclc.constants import CHECKPOINT_MODULE

_CPU_CHUNK = 1 << 15  # pairs whose IoU temporaries stay in cache


class SparseAssigner(nn.Module):
    """Gives the targets of the stock assigner that it wraps, for xyxy or xywhr boxes, ties aside.

    The work is a flat list of (box, anchor) pairs, sorted by box. A `slot` is an anchor's place in the whole batch.
    """

    __module__ = CHECKPOINT_MODULE

    def __init__(self, dense: Any, strides: list[float]) -> None:
        super().__init__()
        self.dense, self.strides = dense, strides

    @torch.no_grad()
    def forward(
        self,
        scores: Tensor,
        predicted: Tensor,
        anchors: Tensor,
        labels: Tensor,
        boxes: Tensor,
        valid: Tensor,
        anchor_strides: Tensor,
    ) -> tuple[Tensor, ...]:
        (batch, anchor_count, classes), box_count = scores.shape, boxes.shape[1]
        grids = self._build_grids(anchors)
        if not box_count or grids is None:
            return self.dense(scores, predicted, anchors, labels, boxes, valid, anchor_strides)
        boxes, labels = boxes.flatten(0, 1), labels.flatten().long()
        slot_count = batch * anchor_count

        box, slot = self._find_candidates(boxes, valid.flatten().bool(), anchors, grids, box_count)
        overlap = self._compute_overlaps(boxes, predicted.flatten(0, 1), box, slot)
        # A pair without overlap has a zero metric, as has every anchor outside the box, and carries no weight.
        box, slot, overlap = _gather_rows(overlap > 0, box, slot, overlap)
        score = scores.take(slot * classes + labels.index_select(0, box))
        metric = score.pow(self.dense.alpha) * overlap.pow(self.dense.beta)

        chosen = _resolve_conflicts(_select_top_per_box(box, metric, self.dense.topk), slot, overlap, slot_count)
        box, slot, overlap, metric = box[chosen], slot[chosen], overlap[chosen], metric[chosen]
        if self.dense.topk2 != self.dense.topk:
            chosen = _select_top_per_box(box, metric, self.dense.topk2)
            box, slot, overlap, metric = box[chosen], slot[chosen], overlap[chosen], metric[chosen]
        best_overlap, best_metric = (_group_max(values, box, len(boxes))[box] for values in (overlap, metric))
        weight = metric * best_overlap / (best_metric + self.dense.eps)

        target_scores = weight.new_zeros(slot_count * classes).scatter_(0, slot * classes + labels[box], weight)
        # As in the stock assigner, the background points at its image's first box.
        owner = box.new_full((slot_count,), -1).scatter_(0, slot, box % box_count).view(batch, anchor_count)
        foreground, owner = owner >= 0, owner.clamp(min=0)
        return (
            labels.view(batch, -1).gather(1, owner),
            boxes.view(batch, box_count, -1).gather(1, owner[..., None].expand(-1, -1, boxes.shape[1])),
            target_scores.view(batch, anchor_count, classes),
            foreground,
            owner,
        )

    def _build_grids(self, anchors: Tensor) -> Tensor | None:
        """Columns and rows of each level, or None if the anchors are not one grid for each stride."""
        size = [centre + self.strides[-1] / 2 for centre in anchors[-1].tolist()]
        grids = [[round(side / stride) for side in size] for stride in self.strides]
        regular = sum(columns * rows for columns, rows in grids) == len(anchors)
        return torch.tensor(grids, device=anchors.device) if regular else None

    def _find_candidates(
        self, boxes: Tensor, valid: Tensor, anchors: Tensor, grids: Tensor, box_count: int
    ) -> tuple[Tensor, Tensor]:
        """The box and slot of every anchor whose centre lies in a box, after thin boxes are widened."""
        rotated = boxes.shape[1] == 5
        grown = boxes.clone() if rotated else xyxy2xywh(boxes)
        min_stride = self.dense.widen_thin_boxes(grown[:, 2:4], valid[:, None])  # in place
        if rotated:
            corners = xywhr2xyxyxyxy(grown)
            low, high = corners.amin(1) - 0.01, corners.amax(1) + 0.01  # here an anchor on the edge counts
        else:
            low, high = xywh2xyxy(grown).chunk(2, 1)

        # One rectangle of cells for each box and level
        strides = boxes.new_tensor(self.strides)[:, None]
        first = ((low[:, None] / strides - 0.5).floor().long() + 1).clamp(min=0)
        extent = ((high[:, None] / strides - 0.5).ceil().long().minimum(grids) - first).clamp(min=0)
        extent *= valid[:, None, None] & (strides >= min_stride[:, None])
        cells = grids[:, 0] * grids[:, 1]
        image = torch.arange(len(boxes), device=boxes.device)[:, None] // box_count
        corner = image * len(anchors) + cells.cumsum(0) - cells + first[..., 1] * grids[:, 0] + first[..., 0]

        # Rectangles unroll into rows, and rows into slots.
        rectangle, row = _unroll_ranges(extent[..., 1].flatten())
        row_start = corner.flatten()[rectangle] + row * grids[:, 0][rectangle % len(grids)]
        line, column = _unroll_ranges(extent[..., 0].flatten()[rectangle])
        box, slot = (rectangle // len(grids)).index_select(0, line), row_start.index_select(0, line).add_(column)
        if not rotated:
            return box, slot

        origin = corners[:, 0]
        x, y = (anchors.index_select(0, slot % len(anchors)) - origin.index_select(0, box)).unbind(1)
        inside = torch.ones_like(box, dtype=torch.bool)
        for side in (corners[:, 1] - origin, corners[:, 3] - origin):
            along = x * side[:, 0].index_select(0, box) + y * side[:, 1].index_select(0, box)
            inside &= (along >= 0) & (along <= (side * side).sum(1).index_select(0, box))
        box, slot = _gather_rows(inside, box, slot)
        return box, slot

    def _compute_overlaps(self, boxes: Tensor, predicted: Tensor, box: Tensor, slot: Tensor) -> Tensor:
        def get_columns(table: Tensor, rows: Tensor) -> Tensor:  # contiguous columns let the IoU arithmetic vectorise
            return table.index_select(0, rows).T.contiguous().T

        step = _CPU_CHUNK if box.is_cpu else max(len(box), 1)
        chunks = zip(box.split(step), slot.split(step), strict=True)
        return torch.cat(
            [self.dense.iou_calculation(get_columns(boxes, b), get_columns(predicted, s)) for b, s in chunks]
        )


def _unroll_ranges(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For counts [2, 0, 3]: the groups [0, 0, 2, 2, 2] and the places [0, 1, 0, 1, 2] within them."""
    group = torch.repeat_interleave(counts)
    starts = counts.cumsum(0) - counts
    return group, torch.arange(len(group), device=counts.device).sub_(starts.index_select(0, group))


def _gather_rows(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    rows = mask.nonzero().squeeze(1)
    return [column.index_select(0, rows) for column in columns]


def _group_max(values: Tensor, group: Tensor, group_count: int) -> Tensor:
    return values.new_zeros(group_count).scatter_reduce_(0, group, values, "amax")


def _select_top_per_box(box: Tensor, metric: Tensor, k: int) -> Tensor:
    """Indices of the k pairs with the highest metric in each run of `box`."""
    # Non-negative floats order as their bits do, so one integer sort orders by box and then by falling metric.
    order = ((box << 31) - metric.float().abs().view(torch.int32)).argsort(stable=True)
    leading = torch.ones_like(box, dtype=torch.bool)
    leading[k:] = box[k:] != box[:-k]
    return order[leading]


def _resolve_conflicts(chosen: Tensor, slot: Tensor, overlap: Tensor, slot_count: int) -> Tensor:
    """An anchor chosen twice goes to the box that overlaps its prediction most, even one that did not choose it."""
    claimed = slot[chosen]
    claims = claimed.new_zeros(slot_count).index_add_(0, claimed, torch.ones_like(claimed))
    rival = (claims > 1).index_select(0, slot).nonzero().squeeze(1)
    contested, strength = slot[rival], overlap[rival]
    strongest = strength == _group_max(strength, contested, slot_count)[contested]
    priority = (len(slot) - rival) * strongest  # the first box wins a tie
    winners = rival[priority == _group_max(priority, contested, slot_count)[contested]]
    return torch.cat((chosen[claims[claimed] == 1], winners)).sort().values


def create_sparse_assigner(stock: Any, strides: list[float], rotated: bool) -> SparseAssigner | None:
    """A sparse assigner that gives this one's targets on a trial scene, or None if its rules are not ours."""
    random = torch.Generator().manual_seed(0)
    side = max(4 * max(strides), 16 * min(strides))  # with fewer anchors, large boxes would hide the tiny ones
    axes = [torch.arange(stride / 2, side, stride) for stride in strides]
    anchors = torch.cat([torch.cartesian_prod(axis, axis).flip(1) for axis in axes])
    anchor_strides = torch.tensor(strides).repeat_interleave(torch.tensor([len(axis) ** 2 for axis in axes]))

    def scatter_boxes(centres: Tensor) -> Tensor:
        sizes = 2 + torch.rand(len(centres), 1, generator=random) ** 2 * side / 3
        sizes = sizes * (1 + torch.rand(len(centres), 2, generator=random))
        xywhr = torch.cat((centres, sizes, torch.rand(len(centres), 1, generator=random)), 1)[None]
        return xywhr if rotated else xywh2xyxy(xywhr[..., :4])

    boxes = scatter_boxes((0.3 + 0.7 * torch.rand(48, 2, generator=random)) * side)
    scores = torch.rand(1, len(anchors), stock.num_classes, generator=random)
    scene = scores, scatter_boxes(anchors), anchors, torch.zeros(1, 48, 1), boxes, torch.ones(1, 48, 1), anchor_strides
    untied = copy(stock)
    untied.iou_calculation = lambda *pair: stock.iou_calculation(*pair) + 0.05  # no ties at zero
    keeping_all = copy(untied)  # one anchor a box, as in one-to-one heads, shows too little of the rules
    keeping_all.topk2 = stock.topk
    try:
        trials = [(SparseAssigner(dense, strides)(*scene)[2], dense(*scene)[2]) for dense in (untied, keeping_all)]
    except AttributeError, TypeError:  # a later Ultralytics has changed the assigner's methods or arguments
        return None
    return SparseAssigner(stock, strides) if all(torch.allclose(*pair, atol=1e-5) for pair in trials) else None

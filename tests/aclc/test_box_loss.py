import math

import pytest
import torch
from torchvision.ops import complete_box_iou_loss, distance_box_iou_loss

from ultralytics_aclc import inner_ciou
from ultralytics_aclc.box_loss import diou, siou


@pytest.fixture
def pairs():
    torch.manual_seed(0)
    corners = torch.rand(2, 200, 2, dtype=torch.double) * 12
    return torch.cat((corners, corners + 1 + torch.rand_like(corners) * 10), -1)


def centre_and_size(box):
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]


def scaled_iou(a, b, ratio):
    """Equations 18 to 20."""
    (xa, ya, wa, ha), (xb, yb, wb, hb) = centre_and_size(a), centre_and_size(b)
    width = min(xa + wa * ratio / 2, xb + wb * ratio / 2) - max(xa - wa * ratio / 2, xb - wb * ratio / 2)
    height = min(ya + ha * ratio / 2, yb + hb * ratio / 2) - max(ya - ha * ratio / 2, yb - hb * ratio / 2)
    inter = max(width, 0) * max(height, 0)
    return inter / ((wa * ha + wb * hb) * ratio**2 - inter)


@pytest.mark.parametrize("ratio", [0.5, 1, 1.15, 1.5])
def test_inner_ciou_follows_equation_17(pairs, ratio):
    change = [scaled_iou(a, b, 1) - scaled_iou(a, b, ratio) for a, b in zip(*pairs.tolist(), strict=True)]
    expected = complete_box_iou_loss(*pairs) + torch.tensor(change)
    torch.testing.assert_close(1 - inner_ciou(*pairs, ratio)[:, 0], expected.float(), atol=1e-5, rtol=0)


def test_diou_is_torchvisions(pairs):
    torch.testing.assert_close(1 - diou(*pairs)[:, 0], distance_box_iou_loss(*pairs).float(), atol=1e-5, rtol=0)


def test_siou_follows_its_published_form(pairs):
    for a, b, detections in zip(*pairs.tolist(), siou(*pairs).flatten().tolist(), strict=True):
        (xa, ya, wa, ha), (xb, yb, wb, hb) = centre_and_size(a), centre_and_size(b)
        angle = 1 - 2 * math.sin(math.asin(abs(ya - yb) / math.hypot(xa - xb, ya - yb)) - math.pi / 4) ** 2
        hull = max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1])
        distance = sum(1 - math.exp((angle - 2) * (d / c) ** 2) for d, c in zip((xa - xb, ya - yb), hull, strict=True))
        shape = sum((1 - math.exp(-abs(p - q) / max(p, q))) ** 4 for p, q in ((wa, wb), (ha, hb)))
        assert detections == pytest.approx(scaled_iou(a, b, 1) - (distance + shape) / 2, abs=1e-5)


@pytest.mark.parametrize("measure", [inner_ciou, diou, siou])
@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_degenerate_boxes_have_finite_gradients(measure, dtype):
    boxes = torch.tensor([[0, 0, 0, 0], [5, 5, 5, 5], [1, 1, 1, 9], [1, 1, 9, 1], [1, 1, 4, 3], [300, 300, 600, 640]])
    predicted = boxes[:, None].to(dtype).requires_grad_()
    similarity = measure(predicted, boxes[None].to(dtype))
    assert similarity.isfinite().all() and similarity[4, 4].item() == pytest.approx(1, abs=1e-5)
    assert not torch.autograd.grad(similarity.sum(), predicted)[0].isnan().any()
    wide = predicted.detach().float().requires_grad_()
    assert torch.autograd.grad(measure(wide, boxes[None]).sum(), wide)[0].isfinite().all()


@pytest.mark.parametrize("ratio", [0, -1, math.nan, math.inf])
def test_an_impossible_ratio_is_refused(pairs, ratio):
    with pytest.raises(ValueError, match="ratio"):
        inner_ciou(*pairs, ratio)

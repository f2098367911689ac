import pytest
import torch
from ultralytics.utils.ops import xywh2xyxy
from ultralytics.utils.tal import RotatedTaskAlignedAssigner, TaskAlignedAssigner, make_anchors

from ultralytics_aclc.assigner import SparseAssigner, create_sparse_assigner

CLASSES = 5


def create_scene(seed, strides, rotated, count=None, whole_pixels=False):
    """Crowded boxes from under a pixel to larger than the image, some across its edge, with padding rows."""
    torch.manual_seed(seed)
    height, width = (32 * torch.randint(2, 7, (2,))).tolist()
    batch, count = 3, int(torch.randint(1, 60, ())) if count is None else count
    points, steps = make_anchors([torch.zeros(1, 1, height // s, width // s) for s in strides], strides)
    anchors = points * steps

    def boxes_at(centres, sizes):
        if rotated:
            return torch.cat((centres, sizes, torch.rand(*sizes.shape[:2], 1) * 3.14 - 0.78), -1)
        return xywh2xyxy(torch.cat((centres, sizes), -1))

    sizes = 0.5 + torch.rand(batch, count, 1) ** 4 * 200 * (0.3 + torch.rand(batch, count, 2))
    boxes = boxes_at(torch.rand(batch, count, 2) * torch.tensor([width, height]), sizes + 2 * rotated)
    if whole_pixels:  # edges then fall exactly on anchor centres
        boxes[..., :4] = boxes[..., :4].round() + torch.tensor([0, 0, 1, 1])
    valid = (torch.arange(count) < torch.tensor([count, count // 2, 0])[:, None])[..., None].float()
    noise = torch.rand(2, batch, len(anchors), 2)
    predicted = boxes_at(anchors + (noise[0] - 0.5) * steps / 2, steps * (0.6 + noise[1] * 5))
    labels = torch.randint(CLASSES, (batch, count, 1)).float()
    scores = torch.rand(batch, len(anchors), CLASSES)
    return scores, predicted, anchors, labels * valid, boxes * valid, valid, steps.flatten()


def create_assigners(strides, rotated, topk=10, topk2=None, reg_max=16):
    kind = RotatedTaskAlignedAssigner if rotated else TaskAlignedAssigner
    stock = kind(topk=topk, num_classes=CLASSES, alpha=0.5, beta=6.0, stride=strides, topk2=topk2, reg_max=reg_max)
    sparse = create_sparse_assigner(stock, strides, rotated)
    # A box with too few overlapping predictions fills its top k from a tie at zero. Break it to anchors outside.
    top = stock.select_topk_candidates
    stock.select_topk_candidates = lambda metric, **options: top(metric, **options) * (metric > 0)
    return stock, sparse


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("strides", [[8, 16, 32], [4, 8, 16, 32], [4, 8, 16], [16]])
@pytest.mark.parametrize(("topk", "topk2", "reg_max"), [(10, None, 16), (7, 1, 1), (1, None, 16), (10, None, 3)])
def test_targets_equal_the_stock_assigners(rotated, strides, topk, topk2, reg_max):
    """With reg_max=3, thin boxes exceed the reach of the fine levels and are assigned to coarser ones."""
    stock, sparse = create_assigners(strides, rotated, topk, topk2, reg_max)
    positives = 0
    for seed in range(12):
        inputs = create_scene(seed, strides, rotated, whole_pixels=seed % 3 == 0)
        expected, detections = stock(*inputs), sparse(*inputs)
        assert [(t.shape, t.dtype) for t in detections] == [(t.shape, t.dtype) for t in expected]
        torch.testing.assert_close(detections[2], expected[2], rtol=1e-3, atol=1e-6)
        weighted = expected[2].sum(-1) > 1e-12
        for index in (0, 1, 3, 4):
            assert torch.equal(detections[index][weighted], expected[index][weighted])
        assert (detections[3] != expected[3]).sum() <= 1  # a grazing overlap can give a metric that underflows to zero
        positives += int(weighted.sum())
    assert positives > 50


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("case", ["no boxes", "only padding", "off the image"])
def test_nothing_to_assign(rotated, case):
    *inputs, boxes, valid, anchor_strides = create_scene(0, [8, 16, 32], rotated, count=0 if case == "no boxes" else 4)
    boxes[..., : 2 if rotated else 4] += 5000 * (case == "off the image")
    valid *= case != "only padding"
    _, _, scores, foreground, _ = create_assigners([8, 16, 32], rotated)[1](*inputs, boxes, valid, anchor_strides)
    assert not scores.any() and not foreground.any()


def test_half_precision_scores_and_anchors():
    stock, sparse = create_assigners([8, 16, 32], False)
    scores, predicted, anchors, *truth = create_scene(1, [8, 16, 32], False)
    inputs = scores.half(), predicted, anchors.half(), *truth
    torch.testing.assert_close(sparse(*inputs)[2], stock(*inputs)[2])


def test_anchors_that_are_no_grid_go_to_the_stock_assigner():
    stock, sparse = create_assigners([8, 16, 32], False)
    scores, predicted, anchors, *truth, anchor_strides = create_scene(2, [8, 16, 32], False)
    inputs = scores[:, 5:], predicted[:, 5:], anchors[5:], *truth, anchor_strides[5:]
    assert torch.equal(sparse(*inputs)[2], stock(*inputs)[2])


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("strides", [[8, 16, 32], [4, 8, 16, 32], [4, 8, 16], [8, 16, 32, 64]])
@pytest.mark.parametrize(("topk", "topk2"), [(10, None), (7, 1)])
def test_a_change_in_the_stock_rules_is_noticed(rotated, strides, topk, topk2):
    stock, _ = create_assigners(strides, rotated, topk, topk2)
    state = torch.get_rng_state()
    assert type(create_sparse_assigner(stock, strides, rotated)) is SparseAssigner
    assert torch.equal(torch.get_rng_state(), state)
    candidates = stock.select_candidates_in_gts
    stock.select_candidates_in_gts = lambda anchors, *rest: candidates(anchors + 1, *rest)
    assert create_sparse_assigner(stock, strides, rotated) is None


def test_a_stock_assigner_with_another_signature_is_not_replaced():
    stock, _ = create_assigners([8, 16, 32], False)
    stock.forward = lambda scores, boxes: None
    assert create_sparse_assigner(stock, [8, 16, 32], False) is None

import itertools

import numpy as np
import pytest
from scipy import ndimage

from gidnet.blobs import find_blobs
from gidnet.scoring.evaluate import Protocol
from gidnet.scoring.metrics import count_image
from smalltargets.tracking.assignment import match_points

HALF = np.array([0.5])


def draw_mask(*pixels, size=32):
    mask = np.zeros((size, size), bool)
    for y, x in pixels:
        mask[y, x] = True
    return mask


def plain_blobs(mask):
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    return [(np.argwhere(labels == n).mean(0), (labels == n).sum()) for n in range(1, count + 1)]


def best_matchings(blobs, targets):
    """Matched targets, and the matched areas of all equally good matchings, by trying every one."""
    options = [[None, *(b for b, (at, _) in enumerate(blobs) if np.hypot(*(at - t)) < 3)] for t, _ in targets]
    scored = []
    for choice in itertools.product(*options):
        pairs = [(b, t) for t, b in enumerate(choice) if b is not None]
        if len({b for b, _ in pairs}) == len(pairs):
            length = sum(np.hypot(*(blobs[b][0] - targets[t][0])) for b, t in pairs)
            scored.append((-len(pairs), round(length, 9), sum(blobs[b][1] for b, _ in pairs)))
    return -min(scored)[0], {area for *rank, area in scored if tuple(rank) == min(scored)[:2]}


def test_false_blobs_count_even_when_as_large_as_the_matched_one():
    truth = draw_mask((5, 5), (5, 6))
    predicted = truth | draw_mask((15, 15), (15, 16), (25, 25), (25, 26))
    metrics = count_image(predicted * 1.0, truth, HALF).compute_metrics()
    assert metrics == pytest.approx({"IoU": 100 / 3, "nIoU": 100 / 3, "Pd": 100, "Fa": 4e6 / 32**2, "F1": 50})


def test_one_blob_detects_only_one_of_two_near_targets():
    assert count_image(draw_mask((5, 6)) * 1.0, draw_mask((5, 4), (5, 8)), HALF).compute_metrics()["Pd"] == 50


def test_three_pixels_away_is_a_miss():
    assert count_image(draw_mask((5, 8)) * 1.0, draw_mask((5, 5)), HALF).compute_metrics()["Pd"] == 0


def test_matching_finds_the_most_pairs_where_greedy_matching_would_not():
    blobs, targets = match_points(np.array([[0.0, 0], [-2, 0]]), np.array([[-0.5, 0], [2, 0]]), 3)
    assert sorted(zip(blobs, targets, strict=True)) == [(0, 1), (1, 0)]


def test_iou_is_pooled_and_niou_is_averaged():
    large = draw_mask(*((2, x) for x in range(9)))
    counts = count_image(large * 1.0, large, HALF) + count_image(draw_mask() * 1.0, draw_mask((9, 9)), HALF)
    assert (counts.compute_metrics()["IoU"], counts.compute_metrics()["nIoU"]) == (90, 50)


def test_nothing_to_find_has_no_iou_or_pd():
    metrics = count_image(draw_mask() * 1.0, draw_mask(), HALF).compute_metrics()
    assert metrics == {"IoU": None, "nIoU": None, "Pd": None, "Fa": 0, "F1": None}


@pytest.mark.parametrize("seed", range(25))
def test_sweep_equals_a_plain_count_at_every_threshold(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(6, 22, 2)
    probabilities = rng.random(shape) * (rng.random(shape) < rng.uniform(0.02, 0.6))
    truth = np.zeros(shape, bool)
    truth[rng.integers(shape[0], size=seed % 5), rng.integers(shape[1], size=seed % 5)] = True
    thresholds = np.linspace(0.05, 0.999, 12)
    counts = count_image(probabilities, truth, thresholds)
    for index, threshold in enumerate(thresholds):
        predicted = probabilities > threshold
        detected, matched_areas = best_matchings(plain_blobs(predicted), plain_blobs(truth))
        assert counts.detected[index] == detected
        assert predicted.sum() - counts.unmatched_pixels[index] in matched_areas
        assert counts.true_pixels[index] == (predicted & truth).sum()


@pytest.mark.parametrize("seed", range(10))
def test_blobs_equal_scipys(seed):
    mask = np.random.default_rng(seed).random((30, 41)) < 0.01 * seed**2 / 2
    blobs = find_blobs(mask)
    slices = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    assert sorted(blobs.compute_boxes_xyxy().tolist()) == sorted([x.start, y.start, x.stop, y.stop] for y, x in slices)


def test_match_distance_can_scale_with_the_frame():
    frame = np.zeros((512, 512))
    assert (Protocol().get_match_distance(frame), Protocol(scale_distance=True).get_match_distance(frame)) == (3, 6)

import numpy as np
import pytest
import shapely
import torch
import torchvision

from smalltargets.objects import Objects, to_corners
from ultralytics_aclc.scenes.geometry import apply_nms, compute_areas, compute_intersection_areas, to_xywhr


def random_rectangles(seed, count, spread):
    rng = np.random.default_rng(seed)
    xywhr = np.column_stack([rng.uniform(0, spread, (count, 2)), rng.uniform(1, 60, (count, 2)), rng.random(count) * 7])
    xywhr[::2] = xywhr[::2].round(-1) * [1, 1, 1, 1, np.pi / 20] + [0, 0, 10, 10, 0]  # shared edges and corners
    return Objects(to_corners(xywhr), rng.integers(0, 2, count), rng.random(count))


def test_shared_areas_match_shapely():
    first, second = random_rectangles(0, 20000, 50), random_rectangles(1, 20000, 50)
    polygons = [shapely.polygons(each.corners) for each in (first, second)]
    expected = shapely.area(shapely.intersection(*polygons, grid_size=1e-7))
    np.testing.assert_allclose(compute_intersection_areas(first.coords, second.coords), expected, atol=1e-3)
    np.testing.assert_allclose(
        compute_intersection_areas(first.coords, first.coords), shapely.area(polygons[0]), atol=1e-3
    )
    np.testing.assert_allclose(compute_areas(first.coords), shapely.area(polygons[0]))


def test_corners_and_xywhr_are_inverses():
    corners = random_rectangles(2, 100, 50).corners
    np.testing.assert_allclose(to_corners(to_xywhr(corners)), corners, atol=1e-9)


@pytest.mark.parametrize("iou", [0.11, 0.47, 0.71])
def test_upright_suppression_matches_torchvision(iou):
    detections = random_rectangles(3, 3000, 200)
    detections = detections.with_coords(detections.xyxy)
    kept = torchvision.ops.batched_nms(
        *map(torch.from_numpy, (detections.coords, detections.scores, detections.classes)), iou
    )
    np.testing.assert_array_equal(apply_nms(detections, iou).scores, detections.scores[kept])


@pytest.mark.parametrize("iou", [0.11, 0.47, 0.71])
def test_oriented_suppression_matches_a_plain_loop(iou):
    detections = random_rectangles(4, 250, 60).sort_by_score()
    polygons, kept = shapely.polygons(detections.corners), []
    for row, polygon in enumerate(polygons):
        rivals = polygons[[other for other in kept if detections.classes[other] == detections.classes[row]]]
        shared = shapely.area(shapely.intersection(polygon, rivals, grid_size=1e-7))
        if not (shared > iou * (polygon.area + shapely.area(rivals) - shared)).any():
            kept.append(row)
    np.testing.assert_array_equal(apply_nms(detections, iou).scores, detections.scores[kept])

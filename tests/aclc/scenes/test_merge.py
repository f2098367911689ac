import cv2
import numpy as np
import pytest
import shapely

from smalltargets.formats import dota
from smalltargets.objects import Objects, to_corners
from ultralytics_aclc.scenes.merge import merge_windows
from ultralytics_aclc.scenes.slicer import slice_scene
from ultralytics_aclc.scenes.sources import Source


def create_fake_detector(truth, oriented, jitter=0.0):
    """A detector that returns each tile's clipped ground truth, every fragment kept."""
    polygons = shapely.make_valid(shapely.polygons(truth.corners))

    def detect_one(window):
        pieces = shapely.intersection(polygons, shapely.box(*window))
        rows = np.flatnonzero(shapely.area(pieces) > 0)
        if oriented:
            points = [shapely.get_coordinates(piece).astype("f") for piece in pieces[rows]]
            coords = np.reshape([cv2.boxPoints(cv2.minAreaRect(each)) for each in points], (-1, 4, 2))
        else:
            coords = shapely.bounds(pieces[rows]).reshape(-1, 2, 2)
        rng = np.random.default_rng(window)
        coords = coords - window[:2] + rng.normal(0, jitter, (len(rows), 1, 2))
        scores = rng.uniform(0.5, 1, len(rows)) if jitter else None
        return Objects(coords.reshape(len(rows), 8 if oriented else 4), truth.classes[rows], scores)

    return lambda tiles: [detect_one(tile.window) for tile in tiles]


def slice_and_merge(truth, size, tile, oriented=False, overlap=0.2, jitter=0.0, **options):
    blank = Source(np.broadcast_to(np.uint8(0), (size[1], size[0], 3)))
    return slice_scene(blank, create_fake_detector(truth, oriented, jitter), tile, overlap, **options)


def found_once(truth, detections):
    """How many objects have one detection of their own, with an IoU over 0.5."""
    expected = shapely.polygons(truth.corners) if detections.oriented else shapely.box(*truth.xyxy.T)
    expected, actual = shapely.make_valid(expected)[:, None], shapely.polygons(detections.corners)
    rows, columns = np.nonzero(shapely.intersects(expected, actual) & (truth.classes[:, None] == detections.classes))
    iou = np.zeros((len(truth), len(detections)))
    pair = expected[rows, 0], actual[columns]
    iou[rows, columns] = shapely.area(shapely.intersection(*pair)) / shapely.area(shapely.union(*pair))
    owners = iou.argmax(0)[iou.max(0) > 0.5]
    return int((np.bincount(owners, minlength=len(truth)) == 1).sum())


def create_rectangles(*xywh_degrees):
    xywhr = np.array(xywh_degrees, float) * [1, 1, 1, 1, np.pi / 180]
    return Objects(to_corners(xywhr), np.zeros(len(xywhr)))


both_kinds = pytest.mark.parametrize("oriented", [False, True])


@both_kinds
@pytest.mark.parametrize("x", range(490, 660, 12))
def test_adjacent_cars_on_a_seam_stay_two(oriented, x):
    cars = create_rectangles((x, 100, 30, 14, 0), (x + 30, 100, 30, 14, 0), (x, 114, 30, 14, 0))
    detections = slice_and_merge(cars, (1152, 640), 640, oriented)
    assert len(detections) == found_once(cars, detections) == 3


@both_kinds
@pytest.mark.parametrize("overlap", [0, 0.2, 0.5])
@pytest.mark.parametrize(("length", "degrees"), [(400, 0), (400, 30), (1500, 3), (1500, 45), (900, 90)])
def test_a_ship_longer_than_the_overlap_is_one_box(oriented, overlap, length, degrees):
    ship = create_rectangles((800, 660, length, 70, degrees))
    detections = slice_and_merge(ship, (1920, 1920), 640, oriented, overlap)
    assert len(detections) == 1
    np.testing.assert_allclose(detections.xyxy, ship.xyxy, atol=0.05 * length if oriented else 1e-6)


@pytest.mark.parametrize(("oriented", "length"), [(True, 150), (True, 260), (True, 600), (False, 150)])
def test_parallel_ships_at_45_degrees_stay_apart(oriented, length):
    ships = create_rectangles(*[(520 + 16 * n, 620 - 16 * n, length, 20, 45) for n in range(8)])
    detections = slice_and_merge(ships, (1152, 1152), 640, oriented)
    assert len(detections) == found_once(ships, detections) == 8


@both_kinds
@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_900_crowded_objects_come_back_once(oriented, coarse, seed):
    rng = np.random.default_rng(seed)
    centres = np.mgrid[:30, :30].reshape(2, -1).T * 40 + 30
    truth = create_rectangles(*np.column_stack([centres, rng.uniform(12, 28, (900, 2)), rng.uniform(0, 180, 900)]))
    detections = slice_and_merge(truth, (1230, 1230), 256, oriented, jitter=0.4, coarse=coarse)
    assert found_once(truth, detections) == 900
    assert len(detections) <= 905


def test_a_confident_view_is_not_dragged_by_a_doubtful_one():
    windows = np.array([[0, 0, 640, 640], [512, 0, 1152, 640], [0, 0, 1152, 640]])
    views = [
        Objects([[550 + shift, 100, 590 + shift, 120]], [0], [score]) for shift, score in [(6, 0.4), (2, 0.9), (0, 0.9)]
    ]
    merged = merge_windows(views, windows, (1152, 640))
    np.testing.assert_allclose(merged.coords, [[551, 100, 591, 120]], atol=0.05)
    assert merged.scores.tolist() == [0.9]


def test_a_fragment_of_a_mistaken_class_gives_way_to_the_whole():
    windows = np.array([[0, 0, 640, 640], [512, 0, 1152, 640]])
    half_a_van = Objects([[615, 100, 640, 120]], [0], [0.6])
    van = Objects([[615, 100, 665, 120]], [1], [0.8])
    assert merge_windows([half_a_van, van], windows, (1152, 640)).classes.tolist() == [1]


def test_a_person_on_a_seam_is_not_swallowed_by_a_bus_or_a_faint_box():
    windows = np.array([[0, 0, 640, 640], [512, 0, 1152, 640]])
    person = Objects([[632, 100, 640, 120]], [0], [0.6])
    around = Objects([[560, 60, 760, 160], [560, 60, 760, 160]], [1, 0], [0.9, 0.01])
    assert len(merge_windows([person, around], windows, (1152, 640))) == 3


@both_kinds
@pytest.mark.parametrize("tile", [512, 640, 1024])
def test_dota_objects_come_back_once(shared, oriented, tile):
    scenes = [scene for name in ("train", "val") for scene in dota.read_split(shared / "data/DOTA" / name).scenes]
    results = [(scene.objects, slice_and_merge(scene.objects, scene.size, tile, oriented)) for scene in scenes]
    total = sum(len(truth) for truth, _ in results)
    once, boxes = sum(found_once(*result) for result in results), sum(len(detections) for _, detections in results)
    print(f"{once} of {total} objects once, in {boxes} boxes")
    assert len(scenes) == 12
    assert once >= 0.99 * total
    assert boxes <= 1.01 * total

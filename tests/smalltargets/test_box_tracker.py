"""Counting from a moving camera, with the scene's true boxes as detections."""

import cv2
import numpy as np
import pytest

from smalltargets.objects import Objects
from smalltargets.tracking.box_tracker import BoxTracker
from smalltargets.tracking.ground_motion import GroundMotion

FRAME_SIZE = np.array([256, 192])


@pytest.fixture(scope="module")
def ground():
    rng = np.random.default_rng(0)
    return cv2.resize(rng.integers(0, 256, (120, 200), np.uint8), (1000, 600), interpolation=cv2.INTER_CUBIC)


def create_boxes(centres, size=(16, 12)):
    return np.hstack([np.subtract(centres, np.divide(size, 2)), np.add(centres, np.divide(size, 2))])


def track_flight(ground, poses, get_objects):
    """`poses` are x, y, degrees and zoom. Returns the tracker, and the track numbers that each object had."""
    tracker, motion, identities = BoxTracker(2, 0.25), GroundMotion(), {}
    for number, (x, y, degrees, zoom) in enumerate(poses, 1):
        view = cv2.getRotationMatrix2D((float(x), float(y)), degrees, zoom)
        view[:, 2] += FRAME_SIZE / 2 - (x, y)
        objects = get_objects(number)
        moved = objects.with_coords(objects.corners @ view[:, :2].T + view[:, 2])
        visible = moved.with_coords(moved.xyxy.clip(0, np.tile(FRAME_SIZE, 2)))
        rows = np.flatnonzero((visible.areas > 0.4 * moved.areas) & (objects.scores > 0))
        numbers, boxes = tracker(
            motion.update(cv2.warpAffine(ground, view, FRAME_SIZE.tolist())), visible[rows], number
        )
        for identity, box in zip(numbers.tolist(), boxes.coords, strict=True):
            identities.setdefault(np.abs(visible.coords - box).sum(1).argmin(), set()).add(identity)
    return tracker, identities


def test_a_survey_with_a_turn_counts_each_parked_car_once(ground):
    rng = np.random.default_rng(0)
    centres = np.array([(x, y) for x in range(200, 800, 22) for y in range(180, 400, 40)])
    outward = [(x, 230, 0, 1) for x in range(150, 850, 25)]
    turn = [(850, 230 + step * 8, step * 12, 1 + step / 150) for step in range(15)]
    back = [(x, 350, 180, 1.1) for x in range(850, 150, -25)]

    def get_objects(_):
        scores = rng.uniform(0.5, 0.9, len(centres)) * (rng.random(len(centres)) > 0.1)
        return Objects(
            create_boxes(centres + rng.normal(0, 0.7, centres.shape)), rng.random(len(centres)) < 0.1, scores
        )

    tracker, identities = track_flight(ground, outward + turn + back, get_objects)
    assert len(identities) == len(centres) and len(tracker.summaries) == pytest.approx(len(centres), rel=0.01)
    assert sum(summary.class_index for summary in tracker.summaries.values()) <= 1


def test_movers_keep_their_numbers_as_they_pass_and_through_a_gap(ground):
    def get_objects(number):
        centres = [(330 + 9 * number, 300), (480 + 2 * number, 314), (500, 260)]
        return Objects(create_boxes(centres), [0, 0, 1], [0.8 * (number not in range(8, 14)), 0.8, 0.8])

    tracker, identities = track_flight(ground, [(400 + 5 * step, 300, step / 2, 1) for step in range(35)], get_objects)
    assert len(tracker.summaries) == 3 and [len(each) for each in identities.values()] == [1, 1, 1]


def test_flicker_and_a_mostly_weak_object_are_not_counted(ground):
    def get_objects(number):
        scores = [0.4, 0.35 if number % 4 == 0 else 0.15, 0.9 * (number % 20 == 0)]
        return Objects(create_boxes([(450, 300), (500, 300), (550, 300)]), [0, 0, 0], scores)

    tracker, identities = track_flight(ground, [(500, 300, 0, 1)] * 50, get_objects)
    assert identities == {0: {1}} and tracker.summaries[1].score == pytest.approx(0.4)

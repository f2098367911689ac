import numpy as np
import pytest

from gidnet.checkpoint import Calibration
from gidnet.data.clips import Boxes
from gidnet.inference.result import Target, decode_output
from gidnet.scoring.box_metrics import BoxCounts, Outcome
from gidnet.scoring.track_metrics import TrackScorer
from gidnet.training.validation import fit_calibration


def create_boxes(*xyxy, track_ids=None, ignored=()):
    return Boxes(np.reshape(xyxy, (-1, 4)), np.array(track_ids or [-1] * len(xyxy), int), np.reshape(ignored, (-1, 4)))


def decode_points(*points, threshold=0.5):
    """`points` are x, y and a probability."""
    output = np.full((2, 100, 100), -9, np.float32)
    for x, y, probability in points:
        output[:, y, x] = 5, np.log(probability / (1 - probability))
    return decode_output(list(output), np.zeros((100, 100)), threshold, Calibration())


def test_rates_match_a_count_by_hand():
    counts = BoxCounts()
    boxes = create_boxes((10, 10, 30, 20), (50, 50, 60, 60), ignored=[(80, 80, 90, 90)])
    split_object = [(12, 15, 0.9), (20, 15, 0.7), (28, 15, 0.6)]
    counts.add_frame(decode_points(*split_object, (55, 55, 0.3), (85, 85, 0.9), (5, 70, 0.8)).candidates, boxes)
    counts.add_frame(decode_points((40, 40, 0.55)).candidates, create_boxes())
    curves = counts.compute_curves(np.array([0.2, 0.5, 0.75, 0.95]))
    assert {key: values.tolist() for key, values in curves.items()} == {
        "hit_rate": [100, 50, 50, 0],
        "duplicate_rate": [50, 50, 0, 0],
        "false_alarms_per_frame": [1, 1, 0.5, 0],
    }


def test_overlapping_boxes_each_take_a_detection_and_no_objects_give_no_rates():
    counts, empty_counts = BoxCounts(), BoxCounts()
    counts.add_frame(
        decode_points((20, 20, 0.9), (23, 20, 0.8)).candidates, create_boxes((10, 10, 30, 30), (18, 10, 50, 30))
    )
    empty_counts.add_frame(decode_points().candidates, create_boxes())
    assert list(counts.compute_metrics(0.5).values()) == [100, 0, 0]
    assert list(empty_counts.compute_metrics(0.5).values()) == [None, None, 0]


@pytest.mark.parametrize("track_ids", [None, [4, 9]])
def test_track_counts_match_a_count_by_hand(track_ids):
    scorer = TrackScorer(margin=3)
    for time in range(10):
        positions = {1 if time < 5 else 2: (15 + time, 15), 3: (75, 75 - time)} | ({4: (50, 5)} if time > 7 else {})
        tracks = {track: Target(x, y, (0, 0, 1, 1), 1, 0.9, 5) for track, (x, y) in positions.items()}
        scorer.add_frame(
            tracks, create_boxes((10 + time, 10, 20 + time, 20), (70, 70 - time, 80, 80 - time), track_ids=track_ids)
        )
    assert scorer.count_tracks().compute_metrics() == {
        "false_tracks": 1,
        "tracks_per_object": 1.5,
        "tracked_hit_rate": 100,
        "tracked_false_alarms_per_frame": 0.2,
    }


def test_the_confidence_channel_joins_pieces_and_the_threshold_keeps_outlines():
    outline, confidence = np.full((2, 20, 30), -9, np.float32)
    outline[10, [5, 6, 14, 15]], confidence[9:12, 4:17] = 4, 2
    for threshold, expected in ((0.1, [(10, 10, 4)]), (0.7, [(10, 10, 4)]), (0.8, [])):
        result = decode_output([outline.copy(), confidence], outline, threshold, Calibration(0.25, 0.5))
        assert [(round(target.x, 6), round(target.y, 6), target.area) for target in result.targets] == expected
        assert np.array_equal(result.mask, result.probabilities > threshold)
    assert result.candidates.logits.tolist() == pytest.approx([1])


def test_calibration_recovers_the_true_probabilities_and_needs_enough_candidates():
    rng = np.random.default_rng(0)
    raw_logits, previous = rng.normal(0, 8, 20000), Calibration(2, 1)
    is_hit = rng.random(len(raw_logits)) < 1 / (1 + np.exp(-(0.4 * raw_logits - 1)))
    outcomes = np.where(is_hit, Outcome.HIT, Outcome.FALSE_ALARM).tolist()
    fitted = fit_calibration(BoxCounts(1, 1, (2 * raw_logits + 1).tolist(), outcomes), previous)
    assert (fitted.scale, fitted.offset) == pytest.approx((0.4, -1), rel=0.07)
    assert fit_calibration(BoxCounts(1, 1, raw_logits[:30].tolist(), outcomes[:30]), previous) == previous

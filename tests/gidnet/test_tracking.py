from collections import defaultdict

import numpy as np
import pytest

from gidnet import Tracker
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from gidnet.inference.result import Result

FRAMES = 40


def run_tracker(detector, in_scene, on_sensor=(), pan_xy=(0, 0), hot_pixels=()):
    """Track a clip whose targets are functions from time to position. Returns each track's (time, x, y) rows."""
    rng, tracker, tracks = np.random.default_rng(0), Tracker(), defaultdict(list)
    world = generate_clouds(rng, 160 + FRAMES * pan_xy[1], 200 + FRAMES * pan_xy[0])
    for time in range(FRAMES):
        left, top = time * pan_xy[0], time * pan_xy[1]
        frame = world[top : top + 160, left : left + 200].copy()
        positions = [(at[0] - left, at[1] - top) for path in in_scene if (at := path(time))]
        for x, y in positions + [path(time) for path in on_sensor]:
            add_target(frame, x, y, peak=120)
        for x, y in hot_pixels:
            frame[y, x] = 255
        for identity, target in tracker(detector(add_sensor_noise(frame, rng))).items():
            tracks[identity].append((time, target.x + left, target.y + top))
    return [np.array(rows) for rows in tracks.values()]


def assert_follows(tracks, paths, least=FRAMES - 4):
    assert len(tracks) == len(paths)
    for path in paths:
        assert any(
            len(rows) >= least and all(path(t) and np.hypot(*np.subtract(path(t), (x, y))) < 3 for t, x, y in rows)
            for rows in tracks
        )


@pytest.mark.parametrize("pan_xy", [(0, 0), (2, 1)])
def test_several_targets_keep_their_numbers(detector, pan_xy):
    paths = [lambda t: (90 + 2.5 * t, 50 + t), lambda t: (180 - 2 * t, 65 + t), lambda t: (130, 140)]  # the last hovers
    assert_follows(run_tracker(detector, paths, pan_xy=pan_xy), paths)


def test_a_fast_pan_keeps_a_track(detector):
    paths = [lambda t: (100 + 24 * t, 40 + 2 * t)]
    assert len(rows := run_tracker(detector, paths, pan_xy=(24, 0))) == 1 and len(rows[0]) >= FRAMES - 4


def test_flashes_are_dropped_and_a_short_gap_is_bridged(detector):
    steady = [lambda t: None if 15 <= t < 19 else (20 + 4 * t, 80)]
    flashes = [lambda t: (30 + 37 * t % 140, 30) if t % 3 == 0 else None]
    assert_follows(run_tracker(detector, steady + flashes), steady, least=FRAMES - 7)


def test_a_still_camera_keeps_a_hovering_target_but_no_border_spot_or_hot_pixel(detector):
    hovering = [lambda t: (100, 80)]
    assert_follows(run_tracker(detector, hovering, on_sensor=[lambda t: (1, 158)], hot_pixels=[(40, 40)]), hovering)


@pytest.mark.parametrize("jitter", [0, 1.5])
def test_a_pan_keeps_a_target_that_a_gimbal_holds_but_no_hot_pixel(detector, jitter):
    def get_held_position(t):
        return 100 + jitter * np.sin(t), 80 + jitter * np.cos(t)

    tracks = run_tracker(detector, [], on_sensor=[get_held_position], pan_xy=(3, 0), hot_pixels=[(50, 50)])
    assert_follows(tracks, [lambda t: (get_held_position(t)[0] + 3 * t, get_held_position(t)[1])])


@pytest.mark.parametrize(("still_contrast", "kept"), [(4, {40}), (0, {40, 90})])
def test_a_faint_spot_must_move_before_it_may_hover(still_contrast, kept):
    tracker, background = Tracker(still_contrast=still_contrast), np.random.default_rng(0).normal(0, 0.1, (128, 128))
    for time in range(30):
        mask = np.zeros((128, 128), bool)
        mask[50:52, 90:92] = mask[80:82, 20 + 2 * min(time, 10) :][:, :2] = True
        confirmed = tracker(Result(mask, mask * 10.0 - 5, np.where(mask, 0.2, background).astype(np.float32)))
    assert {target.box_xyxy[0] for target in confirmed.values()} == kept


@pytest.mark.parametrize("repeat_count", [2, 3, 6])
def test_repeated_frames_give_one_track(detector, scene, repeat_count):
    tracker, results = Tracker(), [detector(scene([(20 + 6 * time, 60)], 96, 128)) for time in range(12)]
    tracks = [list(tracker(result)) for result in results for _ in range(repeat_count)]
    assert tracks[2 * repeat_count :] == [[1]] * 10 * repeat_count

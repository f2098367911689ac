import json
import tracemalloc

import cv2
import numpy as np
import pytest

from gidnet import VideoDetector, predict
from gidnet.demo import add_target, generate_clouds
from gidnet.inference.result import Result
from gidnet.inference.video_detector import VideoTracker


def generate_clip(velocity_xy, pan_xy=(0, 0), peak=8, frame_count=60):
    """Frames of clouds with noise of 2 levels, and the position of a spot in each."""
    rng = np.random.default_rng(0)
    world = generate_clouds(rng, 240, 280)
    for time in range(frame_count):
        shift_xy = np.multiply(pan_xy, time)
        frame = cv2.warpAffine(world, np.column_stack([np.eye(2), -shift_xy]), (160, 128))
        add_target(frame, *(position := np.add((80, 64), np.multiply(velocity_xy, time - frame_count / 2))), 1.1, peak)
        yield (frame + rng.normal(0, 2, frame.shape)).round().astype(np.uint8), position


@pytest.mark.parametrize(("velocity_xy", "pan_xy"), [((0.5, 0), (0, 0)), ((-1.6, 1.2), (0, 0)), ((0, 1), (1.3, 0.4))])
def test_a_mover_too_faint_for_one_frame_is_tracked(detector, velocity_xy, pan_xy):
    video_detector, rows = VideoDetector(detector), []
    for time, (frame, position) in enumerate(generate_clip(velocity_xy, pan_xy)):
        rows += [(time, track, np.hypot(*position - (t.x, t.y))) for track, t in video_detector(frame).items()]
    assert not detector(frame).targets
    assert {track for _, track, _ in rows} == {1} and sum(time >= 30 and error < 2 for time, _, error in rows) >= 25


@pytest.mark.parametrize("pan_xy", [(0, 0), (1.3, 0.4)])
def test_noise_and_stuck_or_blinking_pixels_give_no_track(detector, pan_xy):
    video_detector = VideoDetector(detector)
    for time, (frame, _) in enumerate(generate_clip((0, 0), pan_xy, peak=0)):
        frame[30, 30] = frame[90:92, 120:122] = 255
        frame[60, 100] = 200 if time % 7 < 4 else frame[60, 100]
        assert video_detector(frame) == {}


def test_a_track_survives_dropped_frames_and_reports_its_events(detector):
    video_detector, events = VideoDetector(detector), []
    for time, (frame, _) in enumerate(generate_clip((2, 0), peak=110)):
        if not 10 < time < 45:
            assert list(video_detector(frame, time / 25)) == [1] * (time >= 2)
            events += video_detector.events
    video_detector(np.zeros_like(frame), time=20)
    assert [event.kind for event in events + video_detector.events] == ["start", *["update"] * 23, "end"]


def test_the_command_gives_the_same_tracks_as_events(detector, capsys):
    frames = [frame.astype(np.uint16) + 7000 for frame, _ in generate_clip((1, 0.5))]
    cv2.imwritemulti("clip.tif", frames)
    predict.main(["clip.tif", "--track", "--events"])
    events = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    video_detector = VideoDetector(detector)
    expected = [(n, round(t.x, 2), t.peak) for n, frame in enumerate(frames, 1) for t in video_detector(frame).values()]
    assert [(each["frame"], each["x"], each["peak"]) for each in events[:-1]] == expected and expected[0][2] > 7000


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_tracks():
    rng, tracker, sizes = np.random.default_rng(0), VideoTracker(), []
    tracemalloc.start()
    for time in range(900):
        mask = np.zeros((64, 64), bool)
        mask[10 + time // 5 % 2 * 30 :][:3, 8 + time % 5 * 2 + time // 10 % 4 * 10 :][:, :3] = True
        tracker(
            Result(mask, mask * 10.0 - 5, (mask + rng.normal(0, 0.01, mask.shape)).astype(np.float32)),
            1 + 999 * (time % 5 == 0),
        )
        sizes += [tracemalloc.get_traced_memory()[0]] if time in (300, 899) else []
    tracemalloc.stop()
    assert tracker.events[-1].track > 150 and sizes[1] - sizes[0] < 30_000

import os
import subprocess
import sys
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest

from gidnet import Detector
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from gidnet.inference.models import load_sparse_runtime
from gidnet.inference.result import Result
from gidnet.inference.sparse_detection import SparseResult
from smalltargets.errors import InputError

POINTS = [(40.3, 50.6), (200.0, 150.5)]


def assert_found(result, points, within=0.6):
    assert len(result.targets) == len(points)
    for x, y in points:
        assert min(np.hypot(target.x - x, target.y - y) for target in result.targets) < within


def test_shipped_weights_find_targets_to_a_fraction_of_a_pixel(detector, scene):
    result = detector(scene(POINTS))
    assert_found(result, POINTS)
    assert result.mask.dtype == bool and result.mask.sum() == sum(target.area for target in result.targets)
    assert detector.weights.stat().st_size < 3e6


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype(np.uint16) * 8 + 7000,
        lambda frame: frame.astype(np.int32) * 64 - 9000,
        lambda frame: frame / 255,
        lambda frame: frame * 1e-3 + 1e6,
        lambda frame: (frame / 255).astype(np.float16),
        lambda frame: np.dstack([frame] * 3),
        lambda frame: np.dstack([frame] * 4),
        lambda frame: frame[..., None],
        np.asfortranarray,
    ],
)
def test_depth_gain_and_colour_change_nothing(detector, scene, convert):
    assert_found(detector(convert(scene(POINTS))), POINTS)


def test_bad_pixels_do_not_ruin_the_stretch(detector, scene):
    frame = scene(POINTS).astype(np.uint16) * 2 + 7000
    frame[100, 100], frame[20, 220] = 16383, 0
    assert_found(detector(frame), POINTS)
    frame = scene(POINTS) * 2.0 + 7000
    frame[100, 100], frame[7, 9], frame[120:140, 30:70] = np.nan, np.inf, np.nan
    assert_found(detector(frame), POINTS)


def test_a_very_bright_sharp_target_is_not_taken_for_a_stuck_pixel(detector, scene):
    frame = scene([]) * 2.0 + 7000
    add_target(frame, 100, 100, sigma=0.6, peak=3000)
    assert_found(detector(frame.astype(np.uint16)), [(100, 100)])


@pytest.mark.parametrize("frame", [np.zeros((64, 64), np.uint8), np.full((64, 80), 7.5), np.full((20, 20), np.nan)])
def test_a_constant_frame_has_no_targets(detector, frame):
    assert detector(frame).targets == []


def test_scenes_without_targets_give_no_detections(detector, scene):
    noise = np.random.default_rng(0).normal(8000, 40, (256, 256)).astype(np.uint16)
    assert not any(detector(frame).targets for frame in (noise, *(scene([], seed=seed) for seed in range(10))))


@pytest.mark.parametrize("shape", [(220, 325), (9, 17), (1, 1), (1, 300), (40, 30000), (1100, 2100)])
def test_the_mask_has_the_frames_size(detector, shape):
    assert detector(np.random.default_rng(0).integers(90, 99, shape, np.uint8)).mask.shape == shape


def test_tiles_find_each_target_once(detector, scene):
    points = [(x + 0.5, 20 + (x * 7) % 660) for x in range(15, 890, 16)]  # some on every seam
    frame = scene(points, 701, 903)
    whole, tiled = detector(frame), Detector(tile=384)(frame)
    assert len(whole.targets) >= 0.9 * len(points)
    assert_found(tiled, [(target.x, target.y) for target in whole.targets], within=0.25)


def test_ignored_pixels_give_no_targets(scene):
    frame, ignore = scene(POINTS), np.zeros((200, 260), np.uint8)
    frame[10:18, 100:160:5], ignore[5:25, 95:165], ignore[140:160, 190:210] = 255, 255, 255
    assert_found(Detector(ignore=ignore)(frame), POINTS[:1])
    with pytest.raises(InputError, match="ignore mask"):
        Detector(ignore=ignore)(frame[:100])


def test_calibration_meets_the_requested_rate():
    rng, detector = np.random.default_rng(1), Detector()
    glints = [generate_clouds(rng, 96, 96) + 70 * rng.random((96, 96)) ** 2000 for _ in range(30)]
    frames = [add_sensor_noise(frame, rng) for frame in glints]
    alarms = {}
    for rate in (0, 0.2, 2):
        detector.calibrate(frames, rate)
        alarms[rate] = sum(len(detector(frame).targets) for frame in frames) / len(frames)
        assert alarms[rate] <= rate
    assert alarms[2] > alarms[0]


def test_target_measurements():
    logits, stretched = np.full((40, 40), -9, np.float32), np.indices((40, 40)).sum(0) % 2 * 2.0 - 1
    logits[10, 20:22], stretched[10, 20:22] = (np.log(9), np.log(1.5)), 6
    (target,) = Result(logits > 0, logits, stretched).targets
    assert (target.box_xyxy, target.area) == ((20, 10, 22, 11), 2)
    assert (target.x, target.y, target.confidence, target.contrast) == pytest.approx((20.4, 10, 0.9, 6))


@pytest.mark.parametrize(
    "frame",
    [np.zeros(5), np.zeros((0, 4)), np.zeros((3, 64, 64)), "a.png", np.broadcast_to(np.uint8(0), (20000, 20000))],
)
def test_what_is_no_frame_is_refused(detector, frame):
    with pytest.raises(InputError, match="frame"):
        detector(frame)


@pytest.mark.parametrize(("backend", "precision"), [("onnx", "fp32"), ("openvino", "fp32"), ("torch", "bf16")])
def test_backends_agree(scene, backend, precision):
    frame = scene(POINTS)
    expected = Detector(backend="torch", precision="fp32")(frame).probabilities
    actual = Detector(backend=backend, precision=precision)(frame).probabilities
    assert np.abs(actual - expected).max() < (1e-3 if precision == "fp32" else 0.2)


def test_compiled_graphs_are_reused_bounded_and_remade_when_damaged(scene, tmp_path, monkeypatch):
    graph = Path(__file__).with_name("format-1.onnx")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("smalltargets.runtimes.cache._MAX_COMPILED_COUNT", 2)
    frame = scene(POINTS)
    expected = Detector(graph, backend="openvino")(frame).logits
    [compiled] = (tmp_path / "smalltargets/compiled").iterdir()
    content, inode = compiled.read_bytes(), compiled.stat().st_ino
    assert np.array_equal(Detector(graph)(frame).logits, expected) and compiled.stat().st_ino == inode
    compiled.write_bytes(content[:999] + bytes(len(content) - 999))
    assert np.array_equal(Detector(graph)(frame).logits, expected)
    for height in (40, 48):
        Detector(graph)(frame[:height])
    assert len(list(compiled.parent.iterdir())) == 2 and not compiled.exists()


def test_a_cached_model_needs_no_torch_and_a_damaged_one_is_remade(detector, scene):
    code = "import sys, gidnet; gidnet.Detector(device='cpu')\n"
    code += "assert not {'torch', 'openvino_telemetry'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    for cached in Path(os.environ["XDG_CACHE_HOME"]).glob("smalltargets/gidnet-*.onnx"):
        cached.write_bytes(cached.read_bytes()[:1000])
    assert_found(Detector()(scene(POINTS)), POINTS)


@pytest.mark.parametrize("backend", ["openvino", "onnx", "torch"])
def test_a_batch_gives_the_results_of_single_calls(scene, backend):
    detector = Detector(backend=backend, precision="fp32", tile=256)
    detector.runtime.batch_size = 2  # as on a GPU
    frames = [scene(POINTS[: seed % 3], seed=seed) for seed in range(3)]
    frames += [np.zeros((9, 17), np.uint8), scene(POINTS, 300, 400), scene(POINTS[:1], 64, 80) / 255]
    results = detector.detect_batch(iter(frames))
    assert [len(result.targets) for result in results] == [0, 1, 2, 0, 2, 1]
    for frame, result in zip(frames, results, strict=True):
        np.testing.assert_allclose(result.probabilities, detector(frame).probabilities, atol=1e-3)
    assert detector.detect_batch([]) == []


@pytest.fixture(scope="module", params=["gidnet-n", "gidnet-t"])
def shipped_detector(request):
    return Detector(request.param)


@pytest.mark.parametrize("size", [1, 3, 8, 20, 60])
def test_a_target_of_any_size_and_depth_gives_one_detection(shipped_detector, size):
    rng = np.random.default_rng(size)
    centre = 120 + (size + 1) % 2 / 2
    disc = np.hypot(*(np.mgrid[:256, :256] - centre)) <= size / 2
    frame = add_sensor_noise(0.5 * generate_clouds(rng, 256, 256) + 110 * disc, rng)
    for converted in (frame, frame.astype(np.uint16) * 16 + 7000, frame / 255):
        assert_found(shipped_detector(converted), [(centre, centre)], within=1.5 + size / 10)


def test_a_swarm_is_found(shipped_detector, scene):
    points = [(x + y % 5, y) for x in range(16, 630, 31) for y in range(20, 500, 48)]
    centres = np.array([(target.x, target.y) for target in shipped_detector(scene(points, 512, 640)).targets])
    assert len(points) == 200 and len(centres) <= 205
    assert (np.linalg.norm(centres[:, None] - points, axis=2).min(0) < 1.5).mean() >= 0.95


@pytest.mark.parametrize("polarity", ["black-hot", "auto"])
def test_black_hot_frames_give_the_white_hot_targets(detector, scene, polarity):
    frame = scene(POINTS)
    expected = [replace(target, peak=255 - target.peak) for target in detector(frame).targets]
    assert detector(255 - frame, polarity).targets == expected
    assert [detector.choose_polarity(frames) for frames in ([frame], [scene([])], [])] == ["white-hot"] * 3


def test_a_signal_is_handled_after_detectors_are_freed_in_any_order(detector):
    code = """if True:
        import gc, signal, numpy, gidnet
        first, second = gidnet.Detector(device="cpu"), gidnet.Detector(device="cpu")
        first(numpy.eye(32)), second(numpy.eye(32))
        del first
        gc.collect()
        del second
        gc.collect()
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.raise_signal(signal.SIGINT)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("fill", [0, 16383])
@pytest.mark.parametrize("region", [np.s_[0], np.s_[:, 131], np.s_[-40:], np.tri(200, 260, -120, bool)])
def test_borders_and_dead_lines_hide_no_target(detector, scene, region, fill):
    frame = scene([(60, 50), (200, 100)]).astype(np.uint16) * 4 + 7000
    frame[region] = fill
    assert sorted((round(t.x), round(t.y)) for t in detector(frame).targets) == [(60, 50), (200, 100)]


def test_masked_pixels_are_no_data(detector, scene):
    frame = scene([(60, 50), (200, 100)])
    assert [round(t.x) for t in detector(np.ma.array(frame, mask=np.indices(frame.shape)[1] > 150)).targets] == [60]


@pytest.mark.parametrize("polarity", ["white-hot", "black-hot"])
def test_the_gpus_sparse_path_gives_the_dense_results(scene, polarity):
    frames = [scene(POINTS), scene([], seed=1), np.full((200, 260), 7, np.uint8), scene(POINTS[:1], seed=2)]
    frames = [~frame if polarity == "black-hot" else frame for frame in frames] + [frames[0].astype(np.uint16)]
    detector = Detector("gidnet-t", backend="torch", device="cpu", precision="fp32", polarity=polarity)
    expected_results = detector.detect_batch(frames)
    detector._sparse_runtime, detector.runtime.batch_size = load_sparse_runtime(detector.runtime, detector.header), 3
    results = detector.detect_batch(frames)
    assert (
        isinstance(results[0], SparseResult)
        and detector(frames[2]).targets == []
        and len(results[0].targets) == len(POINTS)
    )
    for actual, expected in zip(results, expected_results, strict=True):
        for target, other in zip(actual.targets, expected.targets, strict=True):
            assert np.hstack(astuple(target)) == pytest.approx(np.hstack(astuple(other)), rel=1e-3)
        assert (actual.mask == expected.mask).all() and (actual.stretched == expected.stretched).all()
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)

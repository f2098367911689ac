import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from gidnet import Detector, GIDNet, export, predict, val
from gidnet.architecture import Architecture
from gidnet.checkpoint import Header, save_checkpoint
from gidnet.nn.state import get_model_arrays
from smalltargets.io.images import read_image, write_image
from smalltargets.io.masks import read_mask
from smalltargets.sirst import find_dataset


def read_rows(out="out"):
    with Path(out, "targets.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_val(capsys, *arguments):
    capsys.readouterr()
    val.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def directory(scene):
    write_image(Path("in é/=1+1.png"), scene([(40, 50)]))
    write_image(Path("in é/deep/b.TIF"), scene([(60, 70), (150, 20)]).astype(np.uint16) * 64)
    write_image(Path("in é/deep/b.png"), scene([]))
    return Path("in é")


@pytest.fixture
def clip(scene):
    return [scene([(30 + 3 * time, 60)], 96, 128) for time in range(12)]


def write_video(path, frames):
    video = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 10, frames[0].shape[::-1], isColor=False)
    for frame in frames:
        video.write(frame)
    video.release()


def test_a_directory_gives_masks_overlays_and_reports(directory):
    predict.main([str(directory), "--out", "out"])
    assert sorted((round(float(r["x"])), round(float(r["y"]))) for r in read_rows()) == [(40, 50), (60, 70), (150, 20)]
    assert not any(row["file"].startswith("=") for row in read_rows())
    assert [row["area"] for row in json.loads(Path("out/targets.json").read_text())] == [
        int(r["area"]) for r in read_rows()
    ]
    assert read_image(Path("out/masks/=1+1.png"))[50, 40] == 255
    assert len(list(Path("out/masks").rglob("*.png"))) == len(list(Path("out/overlays").rglob("*.jpg"))) == 3


def test_a_bad_file_fails_the_run_but_not_the_others_and_a_rerun_does_only_what_is_left(directory, scene):
    (directory / "cut.png").write_bytes((directory / "=1+1.png").read_bytes()[:300])
    (directory / "empty.mp4").touch()
    with pytest.raises(SystemExit, match=r"(?s)2 of 5.*cut\.png"):
        predict.main([str(directory), "--out", "out"])
    assert len(read_rows()) == 3
    done = Path("out/masks/=1+1.png").stat().st_mtime_ns
    write_image(directory / "cut.png", scene([(90, 90)]))
    (directory / "empty.mp4").unlink()
    predict.main([str(directory), "--out", "out"])
    assert len(read_rows()) == 4 and Path("out/masks/=1+1.png").stat().st_mtime_ns == done
    predict.main([str(directory), "--out", "out", "--threshold", "0.7", "--overwrite"])
    assert Path("out/masks/=1+1.png").stat().st_mtime_ns != done


def test_a_glob_and_outputs_inside_the_source(directory):
    predict.main([f"{directory}/**/*.png", "--out", "out"])
    assert len(read_rows()) == 1
    for _ in range(2):
        predict.main([str(directory), "--out", str(directory / "found")])
        assert len(read_rows(directory / "found")) == 3


def test_a_data_sets_masks_are_never_overwritten(demo_set):
    with pytest.raises(SystemExit, match="already holds other files, such as masks"):
        predict.main([str(demo_set / "images"), "--out", str(demo_set)])


@pytest.mark.parametrize("source", ["clip.avi", "clip.tif", "clip"])
def test_sequences_give_mot_tracks_and_a_video(clip, source):
    write_video("clip.avi", clip)
    cv2.imwritemulti("clip.tif", [frame.astype(np.uint16) * 50 for frame in clip])
    for number, frame in enumerate(clip):
        write_image(Path(f"clip/frame{number}.png"), frame)
    predict.main([source, "--out", "out", *([] if source == "clip.avi" else ["--track"])])
    tracks = np.loadtxt("out/tracks/clip.txt", delimiter=",")
    assert tracks[:, 0].tolist() == list(range(3, 13)) and set(tracks[:, 1]) == {1}
    assert tracks[:, 2] - 1 + (tracks[:, 4] - 1) / 2 == pytest.approx(27 + 3 * tracks[:, 0], abs=1)
    assert cv2.VideoCapture("out/overlays/clip.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 12


def test_tiff_pages_are_separate_frames_by_default(clip):
    cv2.imwritemulti("stack.tiff", [frame.astype(np.float32) for frame in clip])
    predict.main(["stack.tiff", "--out", "out"])
    assert [int(row["frame"]) for row in read_rows()] == list(range(1, 13))
    assert Path("out/masks/stack/000012.png").exists()


def test_a_truncated_video_fails_and_keeps_its_first_frames(clip):
    write_video("clip.avi", clip * 3)
    os.truncate("clip.avi", Path("clip.avi").stat().st_size // 2)
    for _ in range(2):
        with pytest.raises(SystemExit, match="is damaged"):
            predict.main(["clip.avi", "--out", "out"])
        assert len(read_rows()) >= 8


def test_ctrl_c_ends_a_camera_and_keeps_the_recording(clip, monkeypatch):
    real = cv2.VideoCapture

    class Camera:
        frames = iter(clip)
        get = release = lambda *_: 0

        def read(self):
            if (frame := next(self.frames, None)) is None:
                os.kill(os.getpid(), signal.SIGINT)
            return frame is not None, frame

    monkeypatch.setattr(cv2, "VideoCapture", lambda source: Camera() if source == 0 else real(source))
    predict.main(["0", "--out", "out"])
    assert [int(row["frame"]) for row in read_rows()] == list(range(3, 13))


def test_ignore_and_calibrate_options(directory, capsys):
    ignore = np.zeros((200, 260), np.uint8)
    ignore[:35] = 255
    write_image(Path("ignore.png"), ignore)
    predict.main([str(directory), "--out", "out", "--ignore", "ignore.png"])
    assert len(read_rows()) == 2
    # Frames declared free of targets get none, whatever they hold.
    predict.main([str(directory), "--out", "out", "--overwrite", "--calibrate", str(directory), "--false-alarms", "0"])
    assert read_rows() == [] and "calibrated threshold" in capsys.readouterr().out


@pytest.mark.slow
def test_two_ranks_merge_one_report(directory, detector):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "gidnet.predict", str(directory)]
    subprocess.run([*launch, "--out", "two"], check=True, timeout=200, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    predict.main([str(directory), "--out", "one"])
    assert read_rows("one") == read_rows("two")


@pytest.mark.parametrize(
    ("kind", "file"), [("onnx", "gidnet-n.onnx"), pytest.param("openvino", "gidnet-n.xml", marks=pytest.mark.slow)]
)
def test_exports_carry_their_threshold_and_load_everywhere(kind, file, demo_set, directory, capsys):
    export.main(["--format", kind, "--threshold", "0.6"])
    assert Detector(file).threshold == 0.6
    exported = run_val(capsys, "--data", demo_set, "--weights", file)
    assert exported["IoU"] == pytest.approx(run_val(capsys, "--data", demo_set, "--threshold", 0.6)["IoU"])
    predict.main([str(directory), "--weights", file, "--out", "out"])
    assert len(read_rows()) == 3


@pytest.mark.slow
def test_int8_export_calibrated_without_targets_finds_the_checkpoints_targets(scene):
    write_image(Path("empty/sky.png"), scene([], seed=1))
    export.main(["--weights", "gidnet-t", "--format", "openvino", "--int8", "empty"])
    quantized, reference = Detector("gidnet-t-int8.xml"), Detector("gidnet-t", precision="fp32", backend="torch")
    assert quantized.runtime.label == "openvino int8"
    for seed in range(4):
        frame = scene([(30 + 20 * seed, 50)], seed=seed)
        (target,), (expected,) = quantized(frame).targets, reference(frame).targets
        assert (target.x, target.y) == pytest.approx((expected.x, expected.y), abs=0.25)
        assert target.confidence == pytest.approx(expected.confidence, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [("onnx", "a.png", "needs --format openvino"), ("openvino", "0", "live source"), ("openvino", "a.png", "no frame")],
)
def test_invalid_int8_arguments_exit_without_output_files(kind, source, message):
    Path("a.png").write_bytes(b"")
    with pytest.raises(SystemExit, match=message):
        export.main(["--format", kind, "--int8", source])
    assert not list(Path().glob("gidnet-*"))


@pytest.mark.slow
def test_the_papers_network_exports_and_a_failed_check_writes_nothing(monkeypatch):
    weights = Path("paper.safetensors")
    save_checkpoint(weights, Header(Architecture()), get_model_arrays(GIDNet()))
    monkeypatch.setattr(export, "TOLERANCE", 1e-4)
    export.export_model(weights, "onnx", Path("paper.onnx"))
    assert Path("paper.onnx").is_file()
    monkeypatch.setattr(export, "TOLERANCE", -1)
    with pytest.raises(SystemExit, match="not written"):
        export.main(["--format", "onnx"])
    assert not Path("gidnet-n.onnx").exists()


@pytest.mark.parametrize(
    ("suffix", "encode"),
    [
        (".png", lambda mask: mask.astype(np.uint8)),
        (".PNG", lambda mask: np.dstack([mask.astype(np.uint8) * 255] * 3)),
        (".png", lambda mask: (mask * 40000 + 9000).astype(np.uint16)),
        (".png", lambda mask: np.kron(mask, np.full((2, 2), 255)).astype(np.uint8)),
        (".npy", lambda mask: mask * 0.7 + 0.1),
        (".npy", lambda mask: mask * 19.5 - 10),
    ],
)
def test_saved_truth_scores_perfectly_in_any_encoding(demo_set, capsys, suffix, encode):
    Path("saved").mkdir()
    for sample in find_dataset(demo_set).splits["test"]:
        (np.save if suffix == ".npy" else write_image)(
            Path("saved", sample.name + suffix), encode(read_mask(sample.mask))
        )
    actual = run_val(capsys, "--data", demo_set, "--predictions", "saved")
    expected = {"IoU": 100, "nIoU": 100, "Pd": 100, "Fa": 0, "F1": 100, "split": "test", "size": None, "threshold": 0.5}
    assert {key: actual[key] for key in expected} == expected


def test_logits_give_a_real_curve(demo_set, capsys):
    rng = np.random.default_rng(0)
    for sample in find_dataset(demo_set).splits["test"]:
        np.save(sample.name, (read_mask(sample.mask) * 8 - 6 + rng.normal(0, 2, (64, 64))).clip(-10, 10))
    run_val(capsys, "--data", demo_set, "--predictions", ".", "--out", "report")
    curves = np.genfromtxt("report/curves.csv", delimiter=",", names=True)
    assert len(curves) == 100 and len(set(curves["FPR"])) > 30 and (np.diff(curves["recall"]) <= 0).all()
    assert all(Path("report", name).exists() for name in ("curves.png", "worst.png", "score.json"))


def test_a_missing_prediction_is_an_error(demo_set):
    shutil.copytree(demo_set / "masks", "saved")
    Path("saved/scene_022.png").unlink()
    with pytest.raises(SystemExit, match="scene_022"):
        val.main(["--data", str(demo_set), "--predictions", "saved"])


def test_top_hat_finds_plain_targets(demo_set, capsys):
    actual = run_val(capsys, "--data", demo_set, "--top-hat", "--size", 96)
    assert actual["Pd"] > 70 and (actual["method"], actual["size"]) == ("top-hat", 96)

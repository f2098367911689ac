"""train, val and predict on videos with boxes, in both polarities."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from gidnet import Detector, predict, train, val
from gidnet.checkpoint import load_checkpoint
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from smalltargets.files import write_text
from smalltargets.io.images import write_image

FRAME_COUNT = 12


def write_clips(directory, names, inverted=False):
    """One moving spot in each clip. The last clip is the test list."""
    Path(directory, "videos").mkdir(parents=True)
    for seed, name in enumerate(names):
        rng, rows = np.random.default_rng(seed), []
        background = 0.5 * generate_clouds(rng, 64, 96)
        video = cv2.VideoWriter(f"{directory}/videos/{name}.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (96, 64), False)
        for index in range(FRAME_COUNT):
            frame, x, y = background.copy(), 20 + 4 * index, 16 + 7 * seed
            add_target(frame, x, y, peak=120)
            video.write(255 - add_sensor_noise(frame, rng) if inverted else add_sensor_noise(frame, rng))
            rows.append(f"{index + 1},-1,{x - 4},{y - 4},11,11,1,-1,-1,-1\n")
        video.release()
        write_text(Path(directory, "labels", f"{name}.txt"), "".join(rows))
    write_text(Path(directory, "train.txt"), "\n".join(names[:-1]))
    write_text(Path(directory, "test.txt"), names[-1])


def run_val(capsys, *arguments):
    capsys.readouterr()
    val.main([*arguments, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("polarity", ["white-hot", "black-hot"])
def test_val_scores_frames_and_tracks_in_either_polarity(capsys, polarity):
    write_clips("clips", "ab", inverted=polarity == "black-hot")
    score = run_val(capsys, "--data", "clips", "--out", "report")
    expected = {"hit_rate": 100, "duplicate_rate": 0, "false_alarms_per_frame": 0, "false_tracks": 0}
    expected |= {"tracks_per_object": 1, "images": FRAME_COUNT, "split": "test", "polarity": polarity}
    assert {key: score[key] for key in expected} == expected
    curves = np.genfromtxt("report/curves.csv", delimiter=",", names=True)
    assert len(curves) == 100 and (np.diff(curves["hit_rate"]) <= 0).all()
    assert run_val(capsys, "--data", "clips", "--top-hat", "--polarity", polarity)["hit_rate"] == 100


def test_predict_chooses_each_videos_polarity_and_says_so(capsys):
    write_clips("white", "a")
    write_clips("black", "a", inverted=True)
    for options, expected_count in (([], 2 * FRAME_COUNT), (["--polarity", "white-hot"], FRAME_COUNT)):
        predict.main(["white/videos", "black/videos", "--no-track", "--out", "out", "--overwrite", *options])
        with Path("out/targets.csv").open() as file:
            assert sum(abs(float(row["y"]) - 16) < 1 for row in csv.DictReader(file)) == expected_count
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("polarity")]
    assert lines == [f"polarity {name}-hot: {Path(name, 'videos/a.avi').resolve()}" for name in ("black", "white")]


def test_training_learns_from_black_hot_boxes_and_target_free_frames(tiny_arguments, capsys):
    write_clips("clips", "abcde", inverted=True)
    write_image(Path("sky/0.png"), np.full((40, 40), 90, np.uint8))
    options = ["lr=0.02", "video_stride=1", "val_share=0.25", "validations=1", "--epochs", "5", "--out", "run"]
    train.main([*tiny_arguments[2:], *options, "--data", "clips", "sky", "--data-weights", "9", "1"])
    assert "validation: hit_rate" in capsys.readouterr().out
    score = run_val(capsys, "--data", "clips", "--weights", "run/model.safetensors", "--backend", "torch")
    assert score["polarity"] == "black-hot" and score["hit_rate"] > 90 and score["false_alarms_per_frame"] < 0.5


def test_fine_tuning_on_small_targets_keeps_large_ones():
    write_clips("clips", "abc")
    train.main(["--data", "clips", "--weights", "gidnet-t", "--set", "synthetic_frames=40", "--out", "run"])
    assert load_checkpoint(Path("run/model.safetensors"))[0].architecture == Detector("gidnet-t").header.architecture
    detector, rng = Detector("run/model.safetensors", backend="torch"), np.random.default_rng(0)
    for radius in (5, 12, 25):
        disc = np.hypot(*(np.mgrid[:200, :200] - 100)) < radius
        assert [
            round(t.x / 10)
            for t in detector(add_sensor_noise(0.5 * generate_clouds(rng, 200, 200) + 110 * disc, rng)).targets
        ] == [10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "sky"], "no training frame .* has a labelled target"),
        (["--data", "sky", "--data-weights", "1", "2"], "2 values"),
    ],
)
def test_unusable_training_data_is_refused(arguments, message):
    write_image(Path("sky/0.png"), np.zeros((40, 40), np.uint8))
    with pytest.raises(SystemExit, match=message):
        train.main([*arguments, "--out", "run"])
    assert not Path("run").exists()

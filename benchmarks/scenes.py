"""Whole-scene speed against SAHI (pip install sahi), with the same weights, scale and overlap."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from generated import write_coco_model
from timing import Comparison, run_comparisons, run_measured, time_in_turns

from ultralytics_aclc import SceneDetector
from ultralytics_aclc.constants import TILING_ATTRIBUTE

TILE, OVERLAP = 640, 0.2


def sahi_detector(weights, conf, tile=TILE):
    """SAHI as its documentation runs it. Returns a function from a path to its object predictions."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained("ultralytics", str(weights), confidence_threshold=conf, device="cpu")
    tiles = {"slice_height": tile, "slice_width": tile, "overlap_height_ratio": OVERLAP, "overlap_width_ratio": OVERLAP}
    return lambda path: get_sliced_prediction(str(path), model, verbose=0, **tiles).object_prediction_list


def prepare_cases(data):
    listed = (data / "VisDrone-548/val.txt").read_text().split()
    frames = [data / "VisDrone2019-DET-val/images" / f"{Path(name).stem}.jpg" for name in listed]
    cells = [cv2.resize(cv2.imread(str(path)), (1360, 765)) for path in frames[::10][:12]]
    cv2.imwrite("mosaic.jpg", np.vstack([np.hstack(cells[row::4]) for row in range(4)]))
    return {
        "3 small sparse scenes": [data / f"DOTA/val/images/P000{number}.png" for number in (3, 4, 5)],
        "Large sparse scene": [data / "DOTA/train/images/P0020.jpg"],
        "5 small dense scenes": frames[::25],
        "Large dense scene": [Path("mosaic.jpg")],
    }


def compare_in_python(weights, name, paths, **options):
    """From files to merged detections, with the model loaded."""
    ours = SceneDetector(weights, device="cpu", **options)
    detectors, counts = {"sahi": sahi_detector(weights, ours.settings.conf), "ours": ours}, {}

    def detect_all(tool):
        counts[tool] = sum(map(len, map(detectors[tool], paths)))

    cv2.imwrite("warmup.png", cv2.imread(str(paths[0]))[:700, :700])
    for detect in detectors.values():
        detect("warmup.png")
    seconds = time_in_turns({tool: partial(detect_all, tool) for tool in detectors}, 3, 1, warmup=0)
    work = ", ".join([name, *(f"`{key}={value}`" for key, value in options.items())])
    return Comparison(work, "SAHI", *seconds.values(), "{:,} and {:,} objects".format(*counts.values()))


def compare_commands(weights, name, paths, states):
    """From the start of the process to files on disk."""
    (source := Path(name)).mkdir()
    for path in paths:
        path.copy_into(source)
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(Path.cwd() / "cache")}, "stderr": subprocess.DEVNULL}
    ours = [sys.executable, "-m", "ultralytics_aclc.cli", "predict", f"model={weights}", f"source={source}"]
    peer = [sys.executable, "-c", "from sahi.cli import app; app()", "predict", "--model_type", "ultralytics"]
    peer += ["--model_path", weights, "--source", source, "--slice_height", TILE, "--slice_width", TILE]
    peer_seconds, peer_peak = run_measured([*peer, "--model_device", "cpu"], **options)
    for index, state in enumerate(states):
        seconds, peak = run_measured([*ours, f"name={name}{index}", "device=cpu"], **options)
        work = f"`aclc predict`, {name.lower()}{state}"
        yield Comparison(work, "`sahi predict`", peer_seconds, seconds, f"{peer_peak:,.0f} and {peak:,.0f} MB")


def copy_at_tile_size(source, target):
    """Both tools take their input size from the checkpoint."""
    import torch

    checkpoint = torch.load(source, weights_only=False)
    checkpoint["train_args"]["imgsz"] = TILE
    vars(checkpoint["model"]).pop(TILING_ATTRIBUTE, None)
    torch.save(checkpoint, target)


def compare(args):
    copy_at_tile_size(args.weights or write_coco_model(args.data, "coco.pt"), weights := Path("model.pt").resolve())
    cases = prepare_cases(args.data)
    for name, paths in cases.items():
        yield compare_in_python(weights, name, paths)
    for options in ({"conf": 0.01}, {"fit": False}):
        yield compare_in_python(weights, "5 small dense scenes", cases["5 small dense scenes"], **options)
    for name, states in (("5 small dense scenes", (", first run", "")), ("Large sparse scene", ("",))):
        yield from compare_commands(weights, name, cases[name], states)


if __name__ == "__main__":
    run_comparisons(__doc__, compare)

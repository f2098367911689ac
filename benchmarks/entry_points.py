"""Every command and Python entry point on a small generated input, and on one ten times as large."""

import os
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from generated import demo_mosaic, infrared_frame, write_aerial, write_infrared
from timing import create_parser, median_seconds, print_table, run_measured

import ultralytics_aclc
from gidnet import Detector, Tracker
from gidnet.inference.result import Result
from smalltargets.formats import visdrone

SMALL = 30
COMMANDS = {
    "`smalltargets prepare visdrone`, 30 images": "smalltargets prepare visdrone visdrone prepared",
    "`smalltargets prepare dota`, 30 scenes": "smalltargets prepare dota dota tiles",
    "`smalltargets prepare sirst`, 30 frames": "smalltargets prepare sirst infrared frames",
    "`smalltargets score visdrone`, 6 images": "smalltargets score visdrone visdrone/val visdrone-results",
    "`smalltargets score dota`, 6 scenes": "smalltargets score dota dota/val dota-results",
    "`smalltargets score coco`, 6 images": "smalltargets score coco visdrone/val results.json",
    "`gidnet.train`, an epoch of 30 frames": "python -m gidnet.train --data infrared --epochs 1",
    "`gidnet.val`, 30 frames": "python -m gidnet.val --data infrared",
    "`gidnet.val --top-hat`, 30 frames": "python -m gidnet.val --data infrared --top-hat",
    "`gidnet.predict`, 30 frames": "python -m gidnet.predict infrared/images",
    "`gidnet.predict`, 30 frames of as many sizes": "python -m gidnet.predict sizes",
    "`gidnet.predict`, 150 frames of video": "python -m gidnet.predict video.mp4",
    "`gidnet.export`, which has no size": "python -m gidnet.export --format onnx",
    "`aclc predict`, 6 scenes": "aclc predict model=../model.pt source=visdrone/val/images",
    "`aclc val`, 6 scenes": "aclc val model=../model.pt data=prepared/data.yaml conf=0.05",
    "`yolo train`, an epoch of 24 images at 320 px": "yolo train model=aclc.yaml data=prepared/data.yaml epochs=1 "
    "imgsz=320 plots=False project={directory}",
}


def write_model(path):
    """Untrained, so it finds next to nothing: scenes.py times dense detections."""
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel("aclc.yaml", nc=len(visdrone.NAMES), verbose=False)
    network.names = dict(enumerate(visdrone.NAMES))
    torch.save({"model": network.eval(), "train_args": {"imgsz": 640, "task": "detect"}}, path)


def time_commands(directory, chosen):
    for line in chosen:
        program, *words = shlex.split(line.format(directory=shlex.quote(str(directory))))
        yield run_measured([Path(sys.executable).with_name(program), *words], cwd=directory, stderr=subprocess.DEVNULL)


def python_calls(weights, scale):
    rng = np.random.default_rng(7)
    spots = np.zeros((512, 640), bool)
    spots[rng.integers(10, 500, 10 * scale), rng.integers(10, 630, 10 * scale)] = True
    crowd = Result(spots, np.where(spots, 5, -9).astype("f4"), rng.normal(spots, 0.01).astype("f4"))
    boxes = torch.rand(2, 10_000 * scale, 4).cumsum(-1)
    scene = np.tile(demo_mosaic(7, 4, seed=77)[0], (scale, 1, 1))
    return {
        "`Detector`, 640x512": partial(Detector(), infrared_frame(rng, 512 * scale, 640)[0]),
        "`Tracker`, 10 targets": partial(Tracker(), crowd),
        "`SceneDetector`, 1344x768": partial(ultralytics_aclc.SceneDetector(weights), scene),
        "`inner_ciou`, 10,000 pairs": partial(ultralytics_aclc.inner_ciou, *boxes),
    }


def main(work, only):
    os.environ.update(XDG_CACHE_HOME=str(work / "cache"), YOLO_OFFLINE="true")
    write_model(work / "model.pt")
    calls = [python_calls(work / "model.pt", scale) for scale in (1, 10)]  # this also fills the cache
    times = {name: [1000 * median_seconds(each[name], 5) for each in calls] for name in calls[0]}
    rows = [[name, f"{small:.1f}", f"{large:.1f}"] for name, (small, large) in times.items()]
    print_table(["In Python", "Small (ms)", "Ten times (ms)"], rows)

    chosen = {name: line for name, line in COMMANDS.items() if not only or any(word in name for word in only)}
    measured = []
    for count in (SMALL, 10 * SMALL):
        write_aerial(directory := work / str(count), count)
        write_infrared(directory, count)
        measured.append(list(time_commands(directory, chosen.values())))
    rows = [
        [name, f"{small[0]:.2f}", f"{large[0]:.2f}", f"{small[1]:,.0f}; {large[1]:,.0f}"]
        for name, small, large in zip(chosen, *measured, strict=True)
    ]
    print_table(["Whole command", "Small (s)", "Ten times (s)", "Peak MB"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", help="words of the commands to time")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), parser.parse_args().only)

"""Scoring VisDrone's 548 validation images with 500 detections each, from files, against pycocotools."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import create_parser, print_table, run_measured

from smalltargets.formats import coco, visdrone
from smalltargets.objects import Objects, to_xyxy

PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.params.maxDets = [1, 100, 500]
evaluation.evaluate()
evaluation.accumulate()
"""


def made_up_detections(truth, rng, count=500):
    """Jittered copies of the true boxes, some of another class: a detector's output at a low threshold."""
    picked = truth[rng.integers(len(truth), size=count)]
    spread = rng.uniform(0.02, 0.6, (count, 1))
    sizes = picked.xywh[:, 2:]
    corners = picked.xywh[:, :2] + rng.normal(0, spread, (count, 2)) * sizes
    boxes = np.hstack([corners, sizes * np.exp(rng.normal(0, spread, (count, 2)))]).round(2)
    classes = np.where(rng.random(count) < 0.7, picked.classes % 10, rng.integers(10, size=count))
    return Objects(to_xyxy(boxes), classes, rng.random(count) * (1 - spread[:, 0]))


def main():
    directory = create_parser(__doc__).parse_args().data / "VisDrone2019-DET-val"
    split, rng = visdrone.read_split(directory), np.random.default_rng(0)
    detections = {scene.name: made_up_detections(scene.objects, rng) for scene in split.scenes}
    with tempfile.TemporaryDirectory() as scratch:
        texts, truth, results = (Path(scratch) / name for name in ("results", "truth.json", "results.json"))
        visdrone.write_results(texts, detections)
        coco.write_annotations(truth, split)
        coco.write_results(results, detections, image_ids=coco.image_ids(list(detections)))
        score = [sys.executable, "-m", "smalltargets", "score"]
        commands = {
            "pycocotools": [sys.executable, "-c", PYCOCOTOOLS, truth, results],
            "`score visdrone`": [*score, "visdrone", directory, texts],
            "`score coco`, VisDrone's files": [*score, "coco", directory, texts],
            "`score coco`, JSON files": [*score, "coco", truth, results],
        }
        measured = {name: run_measured(command) for name, command in commands.items()}
    peer = measured["pycocotools"][0]
    rows = [(name, f"{s:.2f}", f"{peer / s:.1f}x", f"{megabytes:.0f}") for name, (s, megabytes) in measured.items()]
    print_table(("Whole command", "Seconds", "Ratio", "Peak (MB)"), rows)


if __name__ == "__main__":
    main()

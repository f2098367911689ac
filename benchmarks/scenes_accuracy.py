"""Whole-scene accuracy against SAHI (pip install sahi) on the VisDrone-548 validation list."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from generated import write_coco_model
from scenes import sahi_detector
from timing import create_parser, print_table

from smalltargets.datasets import open_split
from smalltargets.objects import Objects, Split
from smalltargets.scoring import score_coco
from ultralytics_aclc import SceneDetector

COCO_NAMES = {"pedestrian": "person", "people": "person", "van": "car", "motor": "motorcycle"}


def from_sahi(predictions):
    rows = np.reshape([[*each.bbox.to_xyxy(), each.category.id, each.score.value] for each in predictions], (-1, 6))
    return Objects(rows[:, :4], rows[:, 4], rows[:, 5]).sort_by_score()


def open_validation_split(data, names):
    """With the model's class `names`, which are VisDrone's or COCO's. Objects of other classes are left out."""
    split, scenes = open_split(data / "VisDrone2019-DET-val"), []
    listed = {Path(name).stem for name in (data / "VisDrone-548/val.txt").read_text().split()}
    renamed = [name if name in names else COCO_NAMES.get(name) for name in split.names]
    indices = np.array([names.index(name) if name in names else -1 for name in renamed])
    for scene in (each for each in split.scenes if each.name in listed):
        objects = scene.objects[~scene.objects.ignored]
        objects = Objects(objects.coords, indices[objects.classes])
        scenes.append(replace(scene, objects=objects[objects.classes >= 0]))
    return Split("yolo", names, scenes)


def main(directory):
    parser = create_parser(__doc__)
    parser.add_argument("--weights", type=Path, help="a VisDrone or COCO model (default: DATA's COCO YOLO11n)")
    parser.add_argument("--conf", type=float, nargs="+", default=[0.01, 0.25])
    args = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"
    weights, rows = args.weights or write_coco_model(args.data, directory / "coco.pt"), []
    for conf in args.conf:
        variants = {"defaults": {}, "fit=False": {"fit": False}}
        ours = {name: SceneDetector(weights, conf=conf, **options) for name, options in variants.items()}
        split = open_validation_split(args.data, ours["defaults"].names)
        peer = sahi_detector(weights, conf, ours["defaults"].tile)
        tools = {name: lambda path, each=each: each.detect(each.open(path)) for name, each in ours.items()}
        for name, detect in (tools | {"SAHI": lambda path, peer=peer: from_sahi(peer(path))}).items():
            scores = score_coco(split, {scene.name: detect(scene.image) for scene in split.scenes})
            rows.append([conf, name, *(f"{scores[key]:.2f}" for key in ("mAP", "mAP50", "mAP_small"))])
    print_table(["conf", "Tool", "mAP", "mAP50", "Small"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

"""`aclc val`: official and COCO scores over whole scenes."""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Unpack

from smalltargets.datasets import open_split
from smalltargets.distributed import get_rank
from smalltargets.errors import InputError
from smalltargets.formats import yolo
from smalltargets.formats.coco import assign_image_ids
from smalltargets.objects import Objects, Split, build_class_table
from ultralytics_aclc.scenes.detector import SceneDetector
from ultralytics_aclc.scenes.reports import Outputs, choose_formats
from ultralytics_aclc.scenes.runs import open_run_directory, run_scenes
from ultralytics_aclc.scenes.settings import SceneOptions

log = logging.getLogger(__name__)

VAL_CONF = 0.001
_SINGLE_CLASS = "item"  # Ultralytics' name for it


def val_scenes(
    model: Any,
    data: str | Path,
    *,
    split: str = "val",
    project: str | Path = "runs/scenes",
    name: str | None = None,
    formats: str | Collection[str] | None = None,
    progress: bool = True,
    overwrite: bool = False,
    **options: Unpack[SceneOptions],
) -> dict[str, Any]:
    """Score a model on the whole scenes of a data.yaml or a split's directory.

    The other arguments are those of `predict_scenes`, but `conf` defaults to 0.001.

    Args:
        model: A `.pt` file, an export or a `YOLO` object.
        data: A data.yaml, a prepared data set or a split's directory.
        split: Which split, where `data` has several.

    Returns:
        `folder`, `coco` and, where one applies, `official`.

    Raises:
        InputError: An input is invalid, or a scene failed, so that a score would not be the split's.
    """
    truth = _open_truth(Path(data).expanduser(), split)
    if any(scene.objects is None for scene in truth.scenes):
        raise InputError(f"the {split} split of {data} has no labels: write a submission with `aclc predict`")
    options.setdefault("conf", VAL_CONF)
    detector = SceneDetector(model, **options)
    truth = _match_classes(truth, detector.names)
    chosen_formats = choose_formats(formats, detector.names, detector.oriented)
    if formats is None:
        chosen_formats &= {truth.kind}
    scenes = {scene.name: scene.image for scene in truth.scenes}
    job = {"command": "val", "data": Path(data).expanduser().resolve(), "split": split, **detector.describe()}
    with open_run_directory(project, name, job, overwrite) as output:
        run = run_scenes(
            detector, scenes, output, Outputs(chosen_formats, image_ids=assign_image_ids(list(scenes))), progress
        )
        run.raise_on_failure()
        detections = {scene: truth.adopt(objects, detector.names) for scene, objects in run.detections.items()}
        scores = {"folder": str(output.path), **_score_detections(truth, detections, detector.oriented)}
        if get_rank() == 0:
            with output.open_transaction("/scores") as transaction:
                transaction.write("scores.json", json.dumps(scores, indent=1))
    return scores


def _match_classes(truth: Split, names: Sequence[str]) -> Split:
    """Refuse a model with other classes before the work. A `single_cls` model is scored on all classes as one."""
    if tuple(names) == (_SINGLE_CLASS,) and _SINGLE_CLASS not in truth.names:
        for scene in truth.scenes:
            if scene.objects:
                scene.objects = scene.objects[scene.objects.classes < len(truth.names)]
                scene.objects.classes[:] = 0
        return Split("yolo", (_SINGLE_CLASS,), truth.scenes)
    matched = build_class_table(names, truth.names).tolist()
    if missing := [name for index, name in enumerate(truth.names) if index not in matched]:
        log.warning("warning: the model has no class %s, so those objects count as missed", ", ".join(missing))
    if dropped := [name for name, index in zip(names, matched, strict=True) if index < 0]:
        log.warning("warning: the data has no class %s, so those detections are not scored", ", ".join(dropped[:10]))
    return truth


def _score_detections(truth: Split, detections: dict[str, Objects], oriented: bool) -> dict[str, Any]:
    from smalltargets.scoring import score_coco, score_dota, score_visdrone

    scores = {}
    if truth.kind == "visdrone":
        scores["official"] = score_visdrone(truth, detections)
    elif truth.kind == "dota" or (oriented and truth.oriented):
        scores["official"] = score_dota(truth, detections, task=1 if oriented else 2)
    return scores | {"coco": score_coco(truth, detections)}


def _open_truth(data: Path, split: str) -> Split:
    if data.exists() or str(data) != "aerial-demo.yaml":
        return open_split(data, split)
    from ultralytics.data.utils import check_det_dataset

    demo = check_det_dataset(str(data))  # makes it on first use
    if not demo.get(split):
        raise InputError(f"{data} has no {split} split")
    return yolo.read_split(demo[split], demo["names"])

"""`aclc adapt`: a trained YOLO checkpoint and unlabelled images in, its ACLC form out."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

import numpy as np
import torch
from annotated_types import Ge, Interval
from ultralytics.nn.tasks import load_checkpoint
from ultralytics.utils.torch_utils import get_flops, get_num_params

from smalltargets.config import validate_settings
from smalltargets.errors import InputError, OptionError, OutputConflictError
from smalltargets.files import atomic_path
from smalltargets.hardware import keep_freed_memory
from smalltargets.io.discovery import find_files, is_image
from smalltargets.objects import Objects, Scene, Split
from smalltargets.runtimes.devices import select_device
from smalltargets.scoring import score_coco
from smalltargets.splits import hash_to_unit_interval
from ultralytics_aclc.adapt.distillation import BATCH_SIZE, Budget, distil_model
from ultralytics_aclc.adapt.replacement import convert_config, create_student, find_replaced_layers
from ultralytics_aclc.compare.measure import measure_latencies
from ultralytics_aclc.scenes import SceneDetector
from ultralytics_aclc.training import use_all_cores

_MAX_HELD_OUT_COUNT = 24
_MAX_PASSES = 200  # over the images, so that a handful does not take the whole budget
_TRUTH_CONF, _SCORED_CONF, _MIN_CLASS_FRACTION = 0.25, 0.01, 0.03


class AdaptOptions(TypedDict, total=False):
    minutes: float
    imgsz: int | None
    device: str | int | None
    seed: int
    overwrite: bool


@dataclass(frozen=True)
class _Settings:
    minutes: Annotated[float, Interval(gt=0, lt=math.inf)] = 9
    imgsz: Annotated[int, Interval(ge=32, le=8192)] | None = None
    device: str | int | None = None
    seed: Annotated[int, Ge(0)] = 0
    overwrite: bool = False


def adapt_model(
    model: str | Path,
    source: str | Path | Sequence[str | Path],
    out: str | Path = "adapted.pt",
    **options: Unpack[AdaptOptions],
) -> dict[str, Any]:
    """Write the ACLC form of a trained YOLOv8, YOLO11 or YOLO26 checkpoint.

    Args:
        model: A detect or obb `.pt` file, as training saved it.
        source: Files, directories, globs or .txt lists of images like those that the model will see.
        out: The new checkpoint.
        **options: `minutes` to spend; the model's `imgsz`; `device`; `seed`; and whether to `overwrite` the file.

    Returns:
        `agreement`, the new model's mAP50 against the original's detections on `held_out` images, or None if there
        are none; and under `before` and `after`, each model's `parameters`, `GFLOPs` and `milliseconds`.

    Raises:
        OutputConflictError: `out` exists.
        InputError: An option, the model or an image is invalid.
    """
    start, settings = time.monotonic(), validate_settings(_Settings, options, "option")
    model, out = Path(model).expanduser(), Path(out).expanduser()
    if out.suffix != ".pt" or out.resolve() == model.resolve():
        raise OptionError(f"out={out}: expected a new .pt file")
    if out.exists() and not settings.overwrite:
        raise OutputConflictError(f"out={out} exists: choose another, or pass overwrite=True")
    images = find_files([source] if isinstance(source, str | Path) else source, is_image, "image")
    images.sort(key=lambda path: hash_to_unit_interval(settings.seed, path.name))
    held_out_count = min(-(-(len(images) - 1) // 10), _MAX_HELD_OUT_COUNT)
    device = select_device(settings.device)
    teacher, checkpoint = _load_teacher(model)
    imgsz = settings.imgsz or int(np.max(teacher.args.get("imgsz") or 640))
    torch.manual_seed(settings.seed)
    student = create_student(teacher.to(device), convert_config(teacher.yaml, teacher.task == "obb"))
    if not (indices := find_replaced_layers(student, teacher)):
        raise InputError(f"{model} has blocks of other widths than its YAML gives, as after pruning")
    use_all_cores()
    keep_freed_memory()
    with atomic_path(out) as partial:
        partial.touch()  # an unwritable directory shows before the work
        steps = -(-_MAX_PASSES * (len(images) - held_out_count) // BATCH_SIZE)
        budget = Budget(steps, max(60 * settings.minutes - (time.monotonic() - start), 1e-3))
        distil_model(student, teacher, indices, images[held_out_count:], imgsz, budget, settings.seed)
        kept = {key: checkpoint[key] for key in ("version", "license", "docs") if key in checkpoint}
        train_args = checkpoint.get("train_args", {}) | {"imgsz": imgsz}
        torch.save(kept | {"model": deepcopy(student).cpu().half(), "epoch": -1, "train_args": train_args}, partial)
    latencies = measure_latencies({"before": model, "after": out}, imgsz, device, rounds=3)
    return {
        "agreement": _measure_agreement(model, out, images[:held_out_count], imgsz, settings.device),
        "held_out": held_out_count,
        **{
            key: {"parameters": get_num_params(each), "GFLOPs": get_flops(each, imgsz), "milliseconds": latencies[key]}
            for key, each in (("before", teacher), ("after", student))
        },
    }


def format_report(report: dict[str, Any]) -> str:
    lines = [f"{'':8}{'Parameters':>12}{'GFLOPs':>8}{'ms':>8}"]
    for key in ("before", "after"):
        lines.append("{:8}{parameters:12,}{GFLOPs:8.1f}{milliseconds:8.1f}".format(key, **report[key]))
    if report["agreement"] is None:
        return "\n".join(
            [*lines, f"No agreement is measured: the original finds nothing in {report['held_out']} held-out images"]
        )
    return "\n".join(
        [
            *lines,
            f"Agreement with the original on {report['held_out']} held-out images: mAP50 {report['agreement']:.1f}",
        ]
    )


def _load_teacher(path: Path) -> tuple[Any, dict[str, Any]]:
    if not path.is_file() or path.suffix != ".pt":
        raise InputError(f"model={path}: expected an existing .pt file; this command downloads nothing")
    try:
        teacher, checkpoint = load_checkpoint(path)
    except Exception as error:  # torch and pickle each have errors of their own for a damaged file
        raise InputError(f"{path} cannot be loaded as a model: {' '.join(str(error).split())}") from error
    if teacher.task not in ("detect", "obb") or teacher.is_fused():
        raise InputError(f"{path} must be a detect or obb checkpoint as training saved it, and not fused")
    return teacher, checkpoint


def _measure_agreement(
    original: Path, adapted: Path, images: Sequence[Path], imgsz: int, device: str | int | None
) -> float | None:
    detections = []
    for weights, conf in ((original, _TRUTH_CONF), (adapted, _SCORED_CONF)):
        detector, by_image = (
            SceneDetector(
                weights, conf=conf, imgsz=imgsz, tile=4 * imgsz, coarse=False, backend="torch", device=device
            ),
            {},
        )
        for path in images:
            with closing(detector.open(path)) as source:
                by_image[str(path)] = detector.detect(source)
        detections.append(by_image)
    # A class that the original finds once or twice is mostly its own mistake, yet would weigh as much as any other.
    counts = np.bincount(Objects.concatenate(list(detections[0].values())).classes)
    common = np.flatnonzero(counts >= _MIN_CLASS_FRACTION * counts.sum())
    detections[0] = {name: objects[np.isin(objects.classes, common)] for name, objects in detections[0].items()}
    truth = Split("yolo", detector.names, [Scene(name, Path(name), objects) for name, objects in detections[0].items()])
    return score_coco(truth, detections[1])["mAP50"] if any(map(len, detections[0].values())) else None

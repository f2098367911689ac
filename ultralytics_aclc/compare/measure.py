"""Accuracy, size and speed of trained rows."""

import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ultralytics import YOLO
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import get_flops, get_num_params, select_device

from smalltargets.objects import Objects, Split
from smalltargets.scoring import score_coco


def measure_accuracy(weights: Path, split: Split, settings: Mapping[str, Any]) -> dict[str, Any]:
    """COCO metrics by size. Images go one at a time, so Ultralytics' NMS time limit cannot drop any."""
    model = YOLO(weights)
    options = {key: settings[key] for key in ("imgsz", "iou", "max_det", "device") if key in settings}
    detections = {}
    for scene in split.scenes:
        result = model.predict(str(scene.image), conf=0.001, verbose=False, **options)[0]  # type: ignore[index]
        boxes = (result.boxes if result.obb is None else result.obb).cpu().numpy()  # type: ignore[union-attr]
        detections[scene.name] = Objects(boxes.xyxy, boxes.cls, boxes.conf)
    return score_coco(split, detections)


def measure_size(weights: Path, imgsz: int) -> tuple[int, float]:
    """Parameters and GFLOPs of the network as it is trained, before any fusion."""
    model = YOLO(weights).model
    return get_num_params(model), get_flops(model, imgsz)


def measure_latencies(
    models: Mapping[str, Path | DetectionModel], imgsz: int, device: Any, batch: int = 1, rounds: int = 10
) -> dict[str, float]:
    """Median forward time as `yolo predict` runs it: fused, and in fp16 on CUDA. The models take turns."""
    device = device if isinstance(device, torch.device) else select_device(device or "", verbose=False)
    cuda = device.type == "cuda"
    backends = {name: AutoBackend(model, device, fp16=cuda, verbose=False).eval() for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    with torch.inference_mode():
        for name, backend in [*backends.items()] * rounds:
            shape = batch, backend.model.yaml.get("channels", 3), imgsz, imgsz
            images = torch.rand(shape, device=device, dtype=torch.half if cuda else torch.float)
            for _ in range(3):
                start = time.perf_counter()
                backend(images)[0].flatten()[0].item()  # waits for the device
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(taken) for name, taken in times.items()}

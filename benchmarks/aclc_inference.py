"""Forward time at 640 px with 10 classes against YOLO11n, in each runtime. The models take turns."""

import os
from functools import partial
from pathlib import Path

os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true", ORT_DISABLE_TELEMETRY="1")

import onnxruntime
import torch
from timing import Comparison, run_comparisons, time_in_turns
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

from smalltargets.hardware import cpu_has_bf16, get_core_count
from smalltargets.runtimes import import_openvino
from ultralytics_aclc.compare.measure import measure_latencies

MODELS = ("yolo11n", "aclc", "aclc-p2", "yolo26n")
openvino = import_openvino()


def write_checkpoint(name):
    """Untrained, but with norms fitted to the input, so that no activation fades into slow subnormal numbers."""
    model = DetectionModel(f"{name}.yaml", nc=10, verbose=False)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    model(torch.rand(2, 3, 320, 320))
    torch.save({"model": model}, path := Path(f"{name}.pt"))
    return path


def in_onnx_runtime(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_core_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next model's turn
    return partial(onnxruntime.InferenceSession(path, options).run, None, {"images": images})


def in_openvino(precision, path, images):
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    return partial(openvino.compile_model(path, "CPU", config), images)


def compare(_):
    images = torch.rand(1, 3, 640, 640).numpy()
    runtimes = {"OpenVINO fp32": partial(in_openvino, "f32"), "ONNX Runtime": in_onnx_runtime}
    if cpu_has_bf16():
        runtimes["OpenVINO bf16"] = partial(in_openvino, "bf16")
    weights = {name: write_checkpoint(name) for name in MODELS}
    exported = {name: YOLO(path).export(format="onnx", imgsz=640) for name, path in weights.items()}
    results = {
        runtime: time_in_turns({name: load(path, images) for name, path in exported.items()})
        for runtime, load in runtimes.items()
    }
    torch.set_num_threads(get_core_count())
    results["torch"] = {name: ms / 1000 for name, ms in measure_latencies(weights, 640, torch.device("cpu")).items()}
    for runtime, seconds in results.items():
        for name in MODELS[1:] if runtime.startswith("OpenVINO") else MODELS[1:3]:
            yield Comparison(f"`{name}` forward, {runtime}", "YOLO11n", seconds["yolo11n"], seconds[name])


if __name__ == "__main__":
    run_comparisons(__doc__, compare)

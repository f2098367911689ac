"""Choosing the fastest installed backend for a model file and a device."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from smalltargets.errors import InputError
from smalltargets.hardware import has_gpu_driver

BACKENDS = ("auto", "openvino", "onnx", "torch")

ModelFormat = Literal["checkpoint", "onnx", "openvino", "other"]
_CPU_BACKEND_FORMATS = {"openvino": ("checkpoint", "onnx", "openvino"), "onnx": ("checkpoint", "onnx")}


def select_backend(requested: str, model_format: ModelFormat, device: str | int | None, uses_bf16: bool) -> str:
    """Resolve `auto`, and check that a CPU backend can run `model_format` on `device`."""
    if requested not in BACKENDS:
        raise InputError(f"backend={requested}: expected one of {', '.join(BACKENDS)}")
    backend = _find_fastest_backend(model_format, device, uses_bf16) if requested == "auto" else requested
    if backend != "torch" and device not in (None, "cpu"):
        raise InputError(f"backend={backend} runs on the CPU, not on device={device}")
    if backend != "torch" and model_format not in _CPU_BACKEND_FORMATS[backend]:
        raise InputError(f"backend={backend} cannot run a model of format {model_format}")
    return backend


def get_model_format(path: Path, checkpoint_suffix: str) -> ModelFormat:
    if path.is_dir():
        return "openvino" if any(path.glob("*.xml")) else "other"
    formats: dict[str, ModelFormat] = {checkpoint_suffix: "checkpoint", ".onnx": "onnx", ".xml": "openvino"}
    return formats.get(path.suffix.lower(), "other")


def _find_fastest_backend(model_format: ModelFormat, device: str | int | None, uses_bf16: bool) -> str:
    if model_format == "openvino":
        return "openvino"
    if model_format == "other" or (_has_gpu() if device is None else device != "cpu"):
        return "torch"
    if model_format == "onnx":
        return "openvino" if find_spec("openvino") else "onnx"
    if not find_spec("onnxscript"):  # which converts the checkpoint
        return "torch"
    if find_spec("openvino"):
        return "openvino"
    return "onnx" if not uses_bf16 and find_spec("onnxruntime") else "torch"  # ONNX Runtime has no bf16 on a CPU


def _has_gpu() -> bool:
    """Ask torch only where there is a driver: importing it takes longer than a small job does."""
    if not has_gpu_driver():
        return False
    import torch

    return torch.cuda.is_available()

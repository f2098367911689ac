"""Ultralytics models in torch: loading checkpoints, converting them, and running exports of other formats."""

import hashlib
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from ultralytics import YOLO
from ultralytics.nn.autobackend import AutoBackend

from smalltargets.hardware import keep_freed_memory
from smalltargets.runtimes.onnx_export import ONNX_OPSET, serialize_program, silence_exporter
from smalltargets.runtimes.torch_runtime import TorchRuntime
from ultralytics_aclc.constants import TILING_ATTRIBUTE
from ultralytics_aclc.scenes.model_info import ModelInfo
from ultralytics_aclc.scenes.sparse_head import SparseDetector, supports_sparse_head

PLAIN_HEADS = {"Detect", "v10Detect", "OBB", "OBB26"}  # not RT-DETR or those that take text


def load_network(model: Path | nn.Module) -> nn.Module:
    """A fused fp32 copy on the CPU that answers with every anchor, so that no cap applies."""
    loaded: Any = YOLO(model.resolve()) if isinstance(model, Path) else model
    network = deepcopy(loaded.model if hasattr(loaded, "predictor") else loaded).cpu().float().eval()
    head = network.model[-1]
    if getattr(head, "one2one_cv2", None) is not None and head.cv2 is not None:
        network.end2end = False
    head.export, head.dynamic, head.format = True, True, "onnx"
    return network.fuse(verbose=False).requires_grad_(False)


def get_metadata(network: Any) -> dict[str, Any]:
    """As Ultralytics would write it into an export."""
    from ultralytics.nn.tasks import guess_model_task

    args, head = getattr(network, "args", {}), network.model[-1]
    return {
        "names": network.names,
        "task": guess_model_task(network),
        "head": type(head).__name__,
        "imgsz": (args if isinstance(args, dict) else vars(args)).get("imgsz", 640),
        "stride": int(network.stride.max()),
        "channels": network.yaml.get("channels", 3),
        "end2end": bool(getattr(head, "end2end", False)),
        "args": {"dynamic": True},
    } | {key: getattr(network, key) for key in (TILING_ATTRIBUTE,) if hasattr(network, key)}


def to_onnx(network: nn.Module) -> bytes:
    """Convert for any height and width that are multiples of the stride. `yolo export` writes beside the weights."""
    metadata = get_metadata(network)
    info = ModelInfo.from_metadata(metadata)
    if info.final_rows or metadata["head"] not in PLAIN_HEADS:
        raise NotImplementedError(f"its {metadata['head']} head does not trace for every image size")
    sizes = {2: info.stride * Dim("rows", min=1), 3: info.stride * Dim("columns", min=1)}
    examples, dynamic_shapes = [torch.zeros(1, info.channels, 4 * info.stride, 6 * info.stride)], [sizes]
    if supports_sparse_head(network):
        network, metadata["sparse"] = SparseDetector(network), True
        examples, dynamic_shapes = [*examples, torch.zeros(1)], [sizes, {}]
    with silence_exporter():
        # Given a module, torch.onnx.export would try a second, slower capture after a failure.
        captured = torch.export.export(network, tuple(examples), dynamic_shapes=dynamic_shapes)
        # The runtimes optimize the graph themselves, in less time.
        program = torch.onnx.export(captured, opset_version=ONNX_OPSET, optimize=False, verbose=False)
    return serialize_program(program, {key: str(value) for key, value in metadata.items()})


def hash_network(network: nn.Module) -> str:
    digest = hashlib.sha256(f"{network}{get_metadata(network)}".encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    return digest.hexdigest()[:24]


def create_network_runtime(
    network: nn.Module, device: torch.device, thread_count: int, stream_count: int, uses_half: bool
) -> tuple[TorchRuntime, ModelInfo]:
    """`network` is from `load_network`."""
    metadata, dtype = get_metadata(network), torch.float32
    if uses_half and metadata["head"] in PLAIN_HEADS:
        dtype = torch.bfloat16 if device.type == "cpu" else torch.float16
        _lower_precision(network, dtype)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        keep_freed_memory()
    return TorchRuntime(network, device, dtype, thread_count, stream_count), ModelInfo.from_metadata(metadata)


def create_export_runtime(path: Path, device: torch.device, thread_count: int) -> tuple[TorchRuntime, ModelInfo]:
    """For the export formats that only Ultralytics runs."""
    backend = AutoBackend(str(path), device, verbose=False)
    runtime = TorchRuntime(backend, device, torch.float32, thread_count, 1, memory_format=torch.contiguous_format)
    runtime.label = f"ultralytics {path.suffix[1:] or path.name}"
    runtime.batch_size = int(backend.metadata.get("batch", 1))
    return runtime, ModelInfo.from_metadata(backend.metadata)


def _lower_precision(network: Any, dtype: torch.dtype) -> None:
    """All but the decoding, where 16 bits would move boxes by whole pixels."""
    *body, head = network.model
    branches = [branch for child in head.children() if isinstance(child, nn.ModuleList) for branch in child]
    for module in (*body, *branches):
        module.to(dtype)
    head.register_forward_pre_hook(lambda _, inputs: ([level.float() for level in inputs[0]],))
    for branch in branches:
        branch.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype),))
        branch.register_forward_hook(lambda _, inputs, output: output.float())

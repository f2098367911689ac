"""From a weights file to a runtime and the model's header, converting a checkpoint only once."""

from pathlib import Path
from typing import Any

from gidnet.checkpoint import HEADER_KEY, Header, load_checkpoint
from smalltargets.distributed import get_rank_core_count
from smalltargets.errors import InputError, describe_error, import_extra
from smalltargets.hardware import cpu_has_bf16
from smalltargets.runtimes import Runtime
from smalltargets.runtimes.cache import hash_model_files, load_converted
from smalltargets.runtimes.onnx_runtime import OnnxRuntime
from smalltargets.runtimes.openvino_runtime import OpenVinoModel, OpenVinoRuntime
from smalltargets.runtimes.selection import get_model_format, select_backend

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
_GRAPH_VERSION = 2  # raise it when the same weights would export to another graph
_CPU_PRECISIONS = {"openvino": ("fp32", "bf16"), "onnx": ("fp32",)}


def load_runtime(
    weights: Path, backend: str, device: str | int | None, precision: str, stream_count: int
) -> tuple[Runtime, Header]:
    if precision not in PRECISIONS:
        raise InputError(f"precision={precision}: expected one of {', '.join(PRECISIONS)}")
    if not weights.is_file():
        raise InputError(f"no weights at {weights}: name a .safetensors, .onnx or .xml file")
    model_format = get_model_format(weights, ".safetensors")
    is_export = model_format in ("onnx", "openvino")
    uses_bf16 = cpu_has_bf16() if precision == "auto" else precision == "bf16"
    if is_export and device is None:  # only a checkpoint runs on a GPU
        device = "cpu"
    backend = select_backend(backend, model_format if is_export else "checkpoint", device, uses_bf16)
    if backend == "torch":
        if is_export:
            raise InputError(f"the torch backend, which GPUs need, cannot run {weights.name}: name a checkpoint")
        return _load_torch_runtime(weights, device, precision)
    if precision not in ("auto", *_CPU_PRECISIONS[backend]):
        raise InputError(f"backend={backend} computes in {' or '.join(_CPU_PRECISIONS[backend])}, not in {precision}")

    def load_graph(graph: Path | bytes) -> tuple[Runtime, Header]:
        runtime: Runtime
        try:
            if backend == "onnx":
                runtime = OnnxRuntime(graph, get_rank_core_count(), stream_count)
                metadata = runtime.metadata
            else:
                metadata = (model := OpenVinoModel(graph)).metadata
                runtime = OpenVinoRuntime(model, "bf16" if uses_bf16 else "fp32", get_rank_core_count(), stream_count)
        except Exception as error:  # the libraries' errors share no base class
            if describe_error(error):
                raise
            raise InputError(f"{weights} is truncated or not a model that backend={backend} reads") from error
        return runtime, Header.from_json(metadata.get(HEADER_KEY), weights)

    if is_export:
        return load_graph(weights)
    load_checkpoint(weights)  # so that a damaged file is refused before it is read whole
    name = f"gidnet-{_GRAPH_VERSION}-{hash_model_files(weights)}.onnx"
    return load_converted(name, lambda: _convert_checkpoint(weights, backend), load_graph)


def _convert_checkpoint(weights: Path, backend: str) -> bytes:
    import_extra("onnxscript", backend)
    from gidnet.nn.to_onnx import to_onnx  # imports torch

    return to_onnx(weights)


def _load_torch_runtime(weights: Path, name: str | int | None, precision: str) -> tuple[Runtime, Header]:
    import torch

    from gidnet.nn.state import load_inference_network
    from smalltargets.runtimes.devices import select_device, select_training_dtype
    from smalltargets.runtimes.torch_runtime import TorchRuntime

    network, header = load_inference_network(weights)
    device = select_device(name)
    dtype = torch.float16 if device.type == "cuda" and precision == "auto" else select_training_dtype(device, precision)
    network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return TorchRuntime(network, device, dtype, torch.get_num_threads(), 1, captures_graphs=True), header


def load_sparse_runtime(runtime: Any, header: Header) -> Runtime:
    """A `MarkingNetwork` around the network of a torch `runtime`, which gives only the marked pixels."""
    import torch

    from gidnet.nn.sparse_output import MarkingNetwork, list_marked_pixels
    from smalltargets.runtimes.torch_runtime import TorchRuntime

    network = MarkingNetwork(runtime.network, header.stretch.limit)
    return TorchRuntime(
        network,
        runtime.device,
        torch.float32,
        torch.get_num_threads(),
        1,
        captures_graphs=True,
        postprocess=list_marked_pixels,
    )

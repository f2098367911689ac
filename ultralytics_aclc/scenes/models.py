"""From a model file or a `YOLO` object to a runtime, converting a checkpoint only once."""

import logging
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from smalltargets.distributed import get_rank_core_count
from smalltargets.errors import InputError, import_extra
from smalltargets.files import read_text
from smalltargets.hardware import cpu_has_bf16
from smalltargets.runtimes import Runtime, import_openvino
from smalltargets.runtimes.cache import hash_model_files, load_converted
from smalltargets.runtimes.onnx_runtime import OnnxRuntime
from smalltargets.runtimes.openvino_runtime import OpenVinoModel, OpenVinoRuntime
from smalltargets.runtimes.selection import ModelFormat, get_model_format, select_backend
from ultralytics_aclc.scenes.model_info import ModelInfo
from ultralytics_aclc.scenes.settings import Settings
from ultralytics_aclc.shipped import describe_shipped_weights, resolve_weights

CONVERSION_FORMAT = 3
_THREADS_PER_FITTED_WINDOW = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runtime: Runtime
    info: ModelInfo
    digest: str  # of the weights


def load_model(model: Any, settings: Settings) -> LoadedModel:
    """Load a path or a `YOLO` object."""
    model = model.model if isinstance(getattr(model, "model", None), str | Path) else model  # YOLO("best.onnx")
    if isinstance(model, str | Path):
        model = Path(resolve_weights(model)).expanduser()
        if not model.exists():
            raise InputError(
                f"model={model}: there is no such file, and this command downloads nothing. "
                f"The shipped weights are {describe_shipped_weights()}"
            )
        if model.suffix in (".yaml", ".yml"):
            raise InputError(f"model={model} has no weights: train it first, with `yolo train`")
    try:
        digest = hash_model_files(model) if isinstance(model, Path) else _hash_network(model)
        return LoadedModel(*_load_runtime(model, digest, settings), digest)
    except InputError, MemoryError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        name = model if isinstance(model, Path) else type(model).__name__
        raise InputError(f"{name} cannot be loaded as a model: {' '.join(str(error).split())}") from error


def _load_runtime(model: Any, digest: str, settings: Settings) -> tuple[Runtime, ModelInfo]:
    uses_bf16 = settings.half is not False and cpu_has_bf16()
    model_format = get_model_format(model, ".pt") if isinstance(model, Path) else "checkpoint"
    backend = select_backend(settings.backend, model_format, settings.device, uses_bf16)
    if backend == "torch":
        return _load_torch_runtime(model, model_format, settings, uses_bf16)
    load_graph = partial(_load_graph, backend=backend, settings=settings, uses_bf16=uses_bf16)
    if model_format != "checkpoint":
        return load_graph(next(model.glob("*.xml")) if model.is_dir() else model)
    versions = "-".join(version(package) for package in ("ultralytics", "smalltargets"))
    try:
        return load_converted(
            f"{digest}-{versions}-{CONVERSION_FORMAT}.onnx",
            lambda: _convert_checkpoint(model, backend),
            load_graph,
        )
    except Exception as error:
        if settings.backend != "auto" or isinstance(error, InputError):
            raise
        loaded = _load_torch_runtime(model, model_format, settings, uses_bf16)
        log.warning("Running in torch, since the model cannot be converted: %s", str(error).partition("\n")[0])
        return loaded


def _count_threads_and_streams(settings: Settings) -> tuple[int, int]:
    """A tile runs fastest on one core. Fitted windows are large, and often fewer than the cores, so they share some."""
    thread_count = settings.threads or get_rank_core_count()
    return thread_count, -(-thread_count // _THREADS_PER_FITTED_WINDOW) if settings.fits_windows else thread_count


def _load_graph(graph: Path | bytes, backend: str, settings: Settings, uses_bf16: bool) -> tuple[Runtime, ModelInfo]:
    counts = _count_threads_and_streams(settings)
    if backend == "onnx":
        runtime = OnnxRuntime(graph, *counts)
        return runtime, ModelInfo.from_metadata(runtime.metadata)
    model = OpenVinoModel(graph)
    if isinstance(graph, Path) and graph.suffix.lower() == ".xml":
        model.metadata = yaml.safe_load(read_text(graph.with_name("metadata.yaml")))
    info = ModelInfo.from_metadata(model.metadata)
    # Steps after the decoding would round finished pixel coordinates to bf16's 8 bits.
    precision = "bf16" if uses_bf16 and not info.final_rows else "fp32"
    tile_shape = info.get_tile_shape(settings.imgsz)
    return OpenVinoRuntime(model, precision, *counts, lambda shape: shape[2:] == tile_shape), info


def _convert_checkpoint(model: Any, backend: str) -> bytes:
    from ultralytics_aclc.scenes import checkpoints

    import_extra("onnxscript", backend)
    return checkpoints.to_onnx(checkpoints.load_network(model))


def _load_torch_runtime(
    model: Any, model_format: ModelFormat, settings: Settings, uses_bf16: bool
) -> tuple[Runtime, ModelInfo]:
    from smalltargets.runtimes.devices import select_device
    from ultralytics_aclc.scenes import checkpoints

    if model_format == "openvino":
        import_openvino()  # before Ultralytics imports it with its telemetry
    device, counts = select_device(settings.device), _count_threads_and_streams(settings)
    if model_format != "checkpoint":
        return checkpoints.create_export_runtime(model, device, counts[0])
    uses_half = uses_bf16 if device.type == "cpu" else bool(settings.half)
    return checkpoints.create_network_runtime(checkpoints.load_network(model), device, *counts, uses_half)


def _hash_network(model: Any) -> str:
    from ultralytics_aclc.scenes.checkpoints import hash_network

    return hash_network(model.model if hasattr(model, "predictor") else model)

"""The OpenVINO runtime, for CPUs."""

import hashlib
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from smalltargets.errors import import_extra
from smalltargets.hardware import get_cpu_flags, get_cpu_name
from smalltargets.runtimes.cache import hash_model_files, read_compiled, write_compiled
from smalltargets.runtimes.protocol import pad_batch

Shape = tuple[int, ...]

_MAX_STREAM_COUNT = 16
# OpenVINO's Python bindings initialize on first use, and deadlock if two threads get there at once.
_first_call_lock, _first_call_done = threading.Lock(), threading.Event()


def import_openvino() -> ModuleType:
    """Import OpenVINO with its telemetry hidden. Left to itself, it reports every import to Google Analytics."""
    return import_without_telemetry("openvino", "openvino")


def import_without_telemetry(module: str, extra: str) -> ModuleType:
    """For OpenVINO and NNCF, which send nothing if they cannot import `openvino_telemetry`."""
    if module in sys.modules:
        return import_extra(module, extra)
    imported = sys.modules.get("openvino_telemetry")  # by the caller's own use of OpenVINO
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_extra(module, extra)
    finally:
        del sys.modules["openvino_telemetry"]
        if imported:
            sys.modules["openvino_telemetry"] = imported


@cache
def _get_core() -> Any:
    """One for the process. Each installs a signal stack, and freeing two out of order leaves a dangling one."""
    return import_openvino().Core()


class OpenVinoModel:
    """An ONNX graph or an OpenVINO .xml file, read but not compiled. `metadata` is the ONNX file's."""

    def __init__(self, model: Path | bytes) -> None:
        self.graph = _get_core().read_model(model)
        self.digest = hash_model_files(model) if isinstance(model, Path) else hashlib.sha256(model).hexdigest()
        stored = self.graph.get_rt_info("framework").astype(dict) if self.graph.has_rt_info("framework") else {}
        self.metadata: dict[str, str] = {key: value.astype(str) for key, value in stored.items()}


class OpenVinoRuntime:
    """A graph of static shape is faster, so each shape that `is_common_shape` accepts gets one. Others share one.

    By default that is the first shape, since a camera has only one.
    """

    def __init__(
        self,
        model: OpenVinoModel,
        precision: str,
        thread_count: int,
        stream_count: int,
        is_common_shape: Callable[[Shape], bool] | None = None,
    ) -> None:
        self._model, self._is_common_shape = model, is_common_shape
        batch_dimension = model.graph.input(0).partial_shape[0]
        self._fixed_batch_size = batch_dimension.get_length() if batch_dimension.is_static else None
        is_int8 = any(op.get_type_name() == "FakeQuantize" for op in model.graph.get_ops())
        self.label, self.batch_size = f"openvino {'int8' if is_int8 else precision}", self._fixed_batch_size or 1
        self.worker_count = min(stream_count, _MAX_STREAM_COUNT)
        self._config = {
            "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": self.worker_count,
            "CPU_RUNTIME_CACHE_CAPACITY": "500",  # kernels for sizes seen; the default grows past a gigabyte
            "ENABLE_CPU_PINNING": False,  # ranks on one machine would pin to the same cores
        }
        self._compiled: dict[Shape, Any] = {}
        self._lock, self._thread_state = threading.Lock(), threading.local()

    def __call__(self, batch: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
        if self._fixed_batch_size is None and len(batch) > 1:  # on a CPU, single items are faster: they stay in cache
            items = (self(item[None], *parameters) for item in batch)
            return [np.concatenate(parts) for parts in zip(*items, strict=True)]
        padded, is_uint8 = pad_batch(batch, self._fixed_batch_size), batch.dtype == np.uint8
        requests = vars(self._thread_state).setdefault("requests", {})
        with nullcontext() if _first_call_done.is_set() else _first_call_lock:
            if (shape := self._compile_graph(padded.shape, is_uint8)) not in requests:
                requests[shape] = self._compiled[shape].create_infer_request()
            tensor = np.ascontiguousarray(padded.transpose(0, 2, 3, 1) if is_uint8 else padded)
            outputs = requests[shape].infer([tensor, *parameters], share_inputs=True)
            _first_call_done.set()
        return [output[: len(batch)] for output in outputs.values()]

    def _compile_graph(self, shape: Shape, is_uint8: bool) -> Shape:
        """Returns the key of the compiled graph for `shape`."""
        with self._lock:
            is_first_shape = not self._compiled or shape in self._compiled
            if not (self._is_common_shape(shape) if self._is_common_shape else is_first_shape):
                shape = (*shape[:2], -1, -1)
            if shape not in self._compiled:
                self._compiled[shape] = self._load_compiled(shape, is_uint8)
        return shape

    def _load_compiled(self, shape: Shape, is_uint8: bool) -> Any:
        core, versions = _get_core(), (import_openvino().__version__, get_cpu_name(), get_cpu_flags())
        key = repr((self._model.digest, shape, is_uint8, self._config, versions))
        if stored := read_compiled(key):
            return core.import_model(stored, "CPU", self._config)
        graph = self._model.graph.clone()
        if graph.input(0).partial_shape.is_dynamic:
            graph.reshape({0: list(shape)})
        compiled = core.compile_model(_add_uint8_input(graph) if is_uint8 else graph, "CPU", self._config)
        write_compiled(key, compiled.export_model().getvalue())
        return compiled


def _add_uint8_input(graph: Any) -> Any:
    openvino = import_openvino()
    steps = openvino.preprocess.PrePostProcessor(graph)
    steps.input(0).tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input(0).model().set_layout(openvino.Layout("NCHW"))
    steps.input(0).preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    return steps.build()

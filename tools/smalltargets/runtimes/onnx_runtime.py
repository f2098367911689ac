"""The ONNX Runtime runtime, for CPUs."""

from pathlib import Path

import numpy as np

from smalltargets.errors import import_extra
from smalltargets.runtimes.protocol import pad_batch


class OnnxRuntime:
    label = "onnx fp32"

    def __init__(self, model: Path | bytes, thread_count: int, stream_count: int) -> None:
        onnxruntime = import_extra("onnxruntime", "onnx")
        onnxruntime.disable_telemetry_events()  # the caller may have imported it before this package
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(thread_count // stream_count, 1)
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._input = (inputs := self._session.get_inputs())[0]
        self._input_names = [each.name for each in inputs]
        self._fixed_batch_size = self._input.shape[0] if isinstance(self._input.shape[0], int) else None
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.worker_count, self.batch_size = stream_count, self._fixed_batch_size or 1

    def __call__(self, batch: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
        tensor = pad_batch(batch, self._fixed_batch_size)
        if batch.dtype == np.uint8:
            tensor = np.divide(
                tensor, 255, dtype=np.float16 if "float16" in self._input.type else np.float32, order="C"
            )
        outputs = self._session.run(None, dict(zip(self._input_names, (tensor, *parameters), strict=True)))
        return [output[: len(batch)] for output in outputs]

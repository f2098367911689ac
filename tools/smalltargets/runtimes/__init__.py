"""Running a network in OpenVINO, ONNX Runtime or torch, without telemetry. Only the modules that need torch load it."""

import os

from smalltargets.runtimes.openvino_runtime import import_openvino
from smalltargets.runtimes.protocol import Runtime

__all__ = ["Runtime", "import_openvino"]

# ONNX Runtime reads this when it is imported, whether by this package, by torch.onnx or by Ultralytics.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

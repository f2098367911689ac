"""What both models do around `torch.onnx.export`: silence it, and serialize its result."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

ONNX_OPSET = 18  # the lowest that torch.onnx.export writes without a version conversion


@contextmanager
def silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings, which concern the network's source code and not the user's input."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def serialize_program(program: Any, metadata: Mapping[str, str]) -> bytes:
    """Serialize a `torch.onnx.ONNXProgram` with `metadata`, and without its stack traces, which hold local paths."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()

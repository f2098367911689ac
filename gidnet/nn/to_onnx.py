"""A checkpoint as a folded ONNX graph of any batch and frame size, with its header as metadata."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gidnet.checkpoint import HEADER_KEY
from gidnet.nn.state import load_inference_network
from smalltargets.runtimes.onnx_export import ONNX_OPSET, serialize_program, silence_exporter


def to_onnx(weights: Path, threshold: float | None = None) -> bytes:
    network, header = load_inference_network(weights)
    header = replace(header, threshold=threshold or header.threshold, training={})
    stride = header.architecture.stride
    # torch.export specializes dimensions of size 1 and unifies equal ones, so the example has neither at any level.
    example = torch.zeros(2, 1, 3 * stride + 1, 5 * stride + 1)
    with silence_exporter():
        program: Any = torch.onnx.export(
            network,
            (example,),
            input_names=["frames"],
            output_names=["logits", "confidence"][: header.architecture.out_channels],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            opset_version=ONNX_OPSET,
            verbose=False,
        )
    graph = program.model.graph
    for output in graph.outputs:
        output.shape = graph.inputs[0].shape  # the exporter does not simplify the padded and cropped size
    return serialize_program(program, {HEADER_KEY: header.to_json()})

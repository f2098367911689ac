"""The ONNX graph of a checkpoint."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import gidnet
from gidnet.checkpoint import SHIPPED_WEIGHTS
from gidnet.nn.state import load_model
from gidnet.nn.to_onnx import to_onnx
from smalltargets.runtimes import import_openvino
from smalltargets.runtimes.onnx_runtime import OnnxRuntime


@pytest.fixture(scope="module")
def graph():
    return to_onnx(SHIPPED_WEIGHTS)


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
def test_graph_matches_torch_at_any_batch_and_frame_size(graph, backend):
    model = load_model(SHIPPED_WEIGHTS)[0]
    if backend == "onnx":
        infer = OnnxRuntime(graph, thread_count=1, stream_count=1)
    else:
        core = import_openvino().Core()
        infer = core.compile_model(core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for shape in ((1, 1, 1, 1), (1, 1, 9, 17), (3, 1, 64, 64), (2, 1, 110, 163)):
        frames = np.random.default_rng(0).standard_normal(shape, np.float32)
        with torch.no_grad():
            expected = model(torch.from_numpy(frames))
        outputs = infer(frames)
        for channel in range(expected.shape[1]):
            np.testing.assert_allclose(outputs[channel], expected[:, channel, None], atol=1e-3)


def test_graph_declares_its_dimensions_and_holds_no_local_path(graph):
    model = onnx.load_from_string(graph)
    onnx.checker.check_model(model)
    for value in (*model.graph.input, *model.graph.output):
        dimensions = [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        assert dimensions == ["batch", 1, "height", "width"]
    assert bytes(Path(gidnet.__file__).parent) not in graph

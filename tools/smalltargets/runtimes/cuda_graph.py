"""Replaying a fixed-shape computation with one launch, for kernels too short to hide their own launches."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_capture_lock = threading.Lock()  # starting a capture synchronizes the device, which would abort another


def capture_graph[Output](function: Callable[..., Output], *examples: Tensor) -> Callable[..., Output]:
    """`function` must have run before at these shapes. Each call overwrites the previous call's result."""
    static_inputs, graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
    # torch's default capture stream belongs to the first device used. Other threads may use the GPU meanwhile.
    with _capture_lock, torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        result = function(*static_inputs)

    def replay(*inputs: Tensor) -> Output:
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        graph.replay()
        return result

    return replay

"""The torch runtime, for GPUs and for what the others cannot run."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor, nn

from smalltargets.runtimes.cuda_graph import capture_graph

_GPU_BATCH_SIZE = 16
_MAX_CPU_COPY_COUNT = 4  # more would only wait for Python's lock
_SINGLE_COPY_WORKER_COUNT = 3  # spare workers preprocess and decode while the only copy is busy
_EAGER_CALL_COUNT = 3  # a shape that comes this often in a row is a stream, and worth capturing


class TorchRuntime:
    """`network` is on `device` already and takes `dtype`. It may keep state, so no two threads share one copy.

    With `captures_graphs`, a GPU replays a repeated shape as a CUDA graph. `postprocess` runs on the device after
    that graph, so the shapes of its results may vary.
    """

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        thread_count: int,
        stream_count: int,
        *,
        memory_format: torch.memory_format = torch.channels_last,
        captures_graphs: bool = False,
        postprocess: Callable[[list[Tensor]], list[Tensor]] = list,
    ) -> None:
        self.network, self.device, self._dtype, self._memory_format = network, device, dtype, memory_format
        self._postprocess = postprocess
        on_cpu = device.type == "cpu"
        copy_count = min(stream_count, thread_count, _MAX_CPU_COPY_COUNT) if on_cpu else 1
        self.label = f"torch {device.type} {str(dtype).removeprefix('torch.')}"
        self.batch_size = 1 if on_cpu else _GPU_BATCH_SIZE
        self.worker_count = copy_count if copy_count > 1 else _SINGLE_COPY_WORKER_COUNT
        self._thread_count = thread_count // copy_count
        self._captures_graphs = captures_graphs and device.type == "cuda"
        self._idle_copies: SimpleQueue[nn.Module] = SimpleQueue()
        for index in range(copy_count):
            self._idle_copies.put(deepcopy(network) if index else network)
        self._shape: tuple[int, ...] = ()
        self._repeat_count = 0
        self._replay: Callable[..., list[Tensor]] | None = None

    @torch.inference_mode()
    def __call__(self, batch: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
        if self.device.type == "cpu" and torch.get_num_threads() != self._thread_count:
            torch.set_num_threads(self._thread_count)
        network, tensors = self._idle_copies.get(), [torch.from_numpy(array) for array in (batch, *parameters)]
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                forward = partial(self._run_network, network)
                outputs = self._run_graph(forward, tensors) if self._captures_graphs else forward(*tensors)
                return [output.cpu().numpy() for output in self._postprocess(outputs)]
        finally:
            self._idle_copies.put(network)

    def _run_graph(self, forward: Callable[..., list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
        if tensors[0].shape != self._shape:
            self._shape, self._repeat_count, self._replay = tensors[0].shape, 0, None
        outputs = (self._replay or forward)(*tensors)
        self._repeat_count += 1
        if self._repeat_count == _EAGER_CALL_COUNT:  # after a call, since cuDNN is set up for each thread
            self._replay = capture_graph(forward, *(tensor.to(self.device) for tensor in tensors))
        return outputs

    def _run_network(self, network: nn.Module, tensor: Tensor, *parameters: Tensor) -> list[Tensor]:
        planes = tensor.to(self.device).to(self._dtype)
        planes = planes / 255 if tensor.dtype == torch.uint8 else planes
        planes = planes.contiguous(memory_format=self._memory_format)
        outputs = network(planes, *(each.to(self.device) for each in parameters))
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        return [output.float() for output in outputs if isinstance(output, Tensor)]

"""Training on a CPU with all its cores, channels-last, and in bf16 where the processor has it."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from smalltargets.hardware import cpu_has_bf16, get_core_count

_MAX_THREADS = 8  # Ultralytics' own ceiling
_has_bf16 = functools.cache(cpu_has_bf16)


def use_all_cores() -> None:
    # Ultralytics keeps a core free, though on a CPU it starts no loader process that could use it.
    torch.set_num_threads(min(get_core_count(), _MAX_THREADS))


@contextmanager
def channels_last(average: Any) -> Iterator[None]:
    """Stand a channels-last copy in for a ModelEMA's model.

    Converting the model itself would cut it off from later updates, which go to tensors remembered from the first.
    """
    original = average.ema
    average.ema = deepcopy(original).to(memory_format=torch.channels_last)
    try:
        yield
    finally:
        average.ema = original


def forward(model: Any, images: Tensor) -> Any:
    """The model's raw outputs for the loss, never in bf16. `amp=False` keeps the whole step in fp32."""
    if not images.is_cpu:
        return _upcast_to_fp32(model(images))
    bf16 = getattr(model.args, "amp", True) not in (False, "fp32") and _has_bf16()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16), saved_tensors_hooks(_pack_tensor, operator.call):
        return _upcast_to_fp32(
            model(images.to(torch.bfloat16 if bf16 else images.dtype, memory_format=torch.channels_last))
        )


def _pack_tensor(tensor: Tensor) -> Callable[[], Tensor]:
    """A batch norm keeps its input for the backward pass, so its output and SiLU's are cheaper to redo than to keep."""
    node: Any = tensor.grad_fn
    is_activated = node is not None and node.name() == "SiluBackward0"
    if is_activated or (node is not None and node.name() == "CloneBackward0"):  # an in-place SiLU saves a copy
        node = node.next_functions[0][0]
    if node is None or node.name() != "NativeBatchNormBackward0" or not node._saved_training:
        return tensor.detach().detach
    if (bias := getattr(node.next_functions[2][0], "variable", None)) is None:  # frozen
        return tensor.detach().detach
    source, mean, scale = node._saved_input, node._saved_result1, node._saved_result2 * node._saved_weight.detach()

    @torch.no_grad()
    def recompute() -> Tensor:
        output = torch.native_batch_norm(source, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]
        return torch.nn.functional.silu(output, inplace=True) if is_activated else output

    return recompute


def _upcast_to_fp32(outputs: Any, key: str = "") -> Any:
    """The loss lays out anchors in the outputs' type, and bf16 cannot tell cell centres apart beyond the 128th."""
    if isinstance(outputs, dict):
        return {key: _upcast_to_fp32(value, key) for key, value in outputs.items()}
    if isinstance(outputs, list | tuple):
        return type(outputs)(_upcast_to_fp32(value, key) for value in outputs)
    if getattr(outputs, "dtype", None) != torch.bfloat16:
        return outputs
    if key == "feats":  # only their shape and type are read
        return torch.zeros((), device=outputs.device).expand(outputs.shape)
    return outputs.float()

"""Per-channel gains after the new layers, which make up for their gates and end up in the next layers' weights."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Concat

from smalltargets.errors import InputError


@torch.no_grad()
def fold_gains(model: Any, gains: Mapping[int, Tensor], images: Tensor) -> None:
    """Scale the convolutions that read those layers, also through upsampling and concatenation."""
    scaled: dict[int, tuple[Tensor, Tensor]] = {}  # by a tensor's id: the tensor, which keeps that id, and its gain
    readers: dict[nn.Conv2d, Tensor] = {}

    def get_gain(tensor: Tensor) -> Tensor:
        return scaled[id(tensor)][1] if id(tensor) in scaled else tensor.new_ones(tensor.shape[1])

    def trace_layer(layer: Any, arguments: tuple[Any], output: Tensor) -> None:
        if layer.i in gains:
            scaled[id(output)] = output, gains[layer.i].flatten()
        elif isinstance(layer, Concat):
            scaled[id(output)] = output, torch.cat([get_gain(part) for part in arguments[0]])
        elif isinstance(layer, nn.Upsample):
            scaled[id(output)] = output, get_gain(arguments[0])

    def trace_conv(conv: Any, arguments: tuple[Tensor]) -> None:
        if id(arguments[0]) in scaled:
            readers[conv] = get_gain(arguments[0])

    with ExitStack() as hooks:
        for index, gain in gains.items():
            hooks.enter_context(
                model.model[index].register_forward_hook(lambda _, __, output, gain=gain: output * gain)
            )
        for layer in model.model:
            hooks.enter_context(layer.register_forward_hook(trace_layer))
        for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
            hooks.enter_context(conv.register_forward_pre_hook(trace_conv))
        expected = _get_scores(model, images)
    for conv, gain in readers.items():
        conv.weight *= gain.view(conv.groups, -1).repeat_interleave(conv.out_channels // conv.groups, 0)[
            ..., None, None
        ]
    if not torch.allclose(_get_scores(model, images), expected, atol=0.1, rtol=0.02):
        raise InputError("the model cannot be adapted: a layer after a replaced one does not start with a convolution")


def _get_scores(model: Any, images: Tensor) -> Tensor:
    predictions = model(images)[1]
    return predictions.get("one2many", predictions)["scores"]

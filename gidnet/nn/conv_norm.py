"""A convolution and its batch norm, which fold into one layer for inference."""

import copy
from typing import cast

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from gidnet.nn.gisc import GISC


class ConvNorm(nn.Sequential):
    def __init__(self, conv: nn.Conv2d | GISC, channels: int) -> None:
        super().__init__(conv, nn.BatchNorm2d(channels))

    @torch.no_grad()
    def fold_norm(self) -> nn.Conv2d:
        conv, norm = self
        if isinstance(conv, GISC):
            kernel = conv.compute_kernel()
            channels, _, size, _ = kernel.shape
            conv = nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels, bias=False)
            conv.weight = nn.Parameter(kernel)
        return fuse_conv_bn_eval(cast(nn.Conv2d, conv.eval()), cast(nn.BatchNorm2d, norm))


def create_conv_norm(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> ConvNorm:
    return ConvNorm(nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False), outputs)


def fold_network(model: nn.Module) -> nn.Module:
    """A copy for inference, with GISC and norms folded into plain convolutions."""
    model = copy.deepcopy(model).eval()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, ConvNorm):
                setattr(parent, name, child.fold_norm())
    return model.requires_grad_(False)

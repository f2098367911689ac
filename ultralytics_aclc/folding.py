"""Rewrites that make a fused model faster and leave its outputs unchanged."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import C2PSA, DFL, SPPF, C2f, Concat

from ultralytics_aclc.constants import CHECKPOINT_MODULE
from ultralytics_aclc.layers import CAFGM


class AddBranches(nn.Module):
    """act(a + conv(b)): a 1x1 convolution over a concatenation, whose fraction of `a` has been applied already."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, conv: nn.Conv2d, act: nn.Module) -> None:
        super().__init__()
        self.conv, self.act = conv, act

    def forward(self, branches: list[Tensor]) -> Tensor:
        return self.act(self.conv(branches[1]).add_(branches[0]))


class FoldedCAFGM(nn.Module):
    """A CAF-GM of one bottleneck, with its split and its shortcut taken into the 1x1 weights."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, block: Any) -> None:
        super().__init__()
        bottleneck, hidden = block.m[0], block.hidden
        self.cv1, self.cv2, self.attention = block.cv1, block.cv2, block.attention
        self.first, self.second = bottleneck.cv1, bottleneck.cv2
        entry, merge = self.first.cv1.conv, self.cv2.conv.weight
        self.first.cv1.conv = _with_weight(entry, torch.cat((torch.zeros_like(entry.weight), entry.weight), 1))
        if bottleneck.add:
            merge[:, hidden : 2 * hidden] += merge[:, 2 * hidden :]

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        primary = self.second.cv1(self.first(x))
        return self.attention(self.cv2(torch.cat((x, primary, self.second.cv2(primary)), 1)))


class BinMean(nn.Module):
    """Ultralytics' DFL without its transpose, which makes the softmax many times slower in ONNX Runtime."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, dfl: DFL) -> None:
        super().__init__()
        self.bins = dfl.c1
        self.values = nn.Parameter(dfl.conv.weight.view(1, -1), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.values @ x.view(x.shape[0], 4, self.bins, -1).softmax(2)).squeeze(2)


@torch.no_grad()
def fold(model: Any) -> None:
    """Rewrite a model whose batch norms are already fused. A second call changes nothing."""
    layers = model.model
    if any(isinstance(m, nn.Conv2d) and type(m) is not nn.Conv2d for m in model.modules()):
        return  # quantisation-aware convolutions have ranges that were learnt for the graph as it is
    for index, block in enumerate(list(layers)):
        if type(block) is not CAFGM:
            continue
        if width := _get_upsampled_width(layers, index, model.save):
            _convolve_before_upsampling(layers, index, width)
        if len(block.m) == 1:
            replace_layer(layers, index, FoldedCAFGM(block))
    if type(getattr(layers[-1], "dfl", None)) is DFL:
        layers[-1].dfl = BinMean(layers[-1].dfl)


def _get_upsampled_width(layers: Any, index: int, saved: list[int]) -> int:
    """Channels that reach this block by way of an Upsample and a Concat that nothing else reads, or 0."""
    if index < 3:
        return 0
    source, upsample, concat, block = (layers[i] for i in range(index - 3, index + 1))
    chained = (
        isinstance(source, CAFGM | FoldedCAFGM | C2f | C2PSA | SPPF)  # each ends in a convolution named cv2
        and type(upsample) is nn.Upsample
        and upsample.mode == "nearest"
        and type(concat) is Concat
        and (layers[index - 2].f, layers[index - 1].f[:-1], concat.d, block.f) == (-1, [-1], 1, -1)
        and {index - 2, index - 1}.isdisjoint(saved)
    )
    return layers[index - 3].cv2.conv.out_channels if chained else 0


def _convolve_before_upsampling(layers: Any, index: int, width: int) -> None:
    """A 1x1 convolution commutes with nearest upsampling, and has a quarter of the pixels to do before it."""
    upsample, entry = layers[index - 2], layers[index].cv1
    coarse, fine = (_with_weight(entry.conv, part) for part in entry.conv.weight.tensor_split([width], 1))
    fine.bias = None
    replace_layer(layers, index - 2, nn.Sequential(coarse, upsample))
    replace_layer(layers, index - 1, AddBranches(fine, entry.act))
    layers[index].cv1 = nn.Identity()


def _with_weight(conv: nn.Conv2d, weight: Tensor) -> nn.Conv2d:
    conv = deepcopy(conv)
    conv.weight, conv.in_channels = nn.Parameter(weight.clone(), requires_grad=False), weight.shape[1]
    return conv


def replace_layer(layers: Any, index: int, layer: nn.Module) -> None:
    vars(layer).update({name: getattr(layers[index], name) for name in ("i", "f", "type", "np")})
    layers[index] = layer.train(layers[index].training)

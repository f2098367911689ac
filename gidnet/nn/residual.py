"""The residual block with channel and spatial attention (GIDNet, equations 4 and 5)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gidnet.nn.conv_norm import create_conv_norm


class Attention(nn.Module):
    """A channel gate from global mean and maximum, then a 7x7 spatial gate."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = max(channels // reduction, 1)
        self.channel = nn.Sequential(
            nn.Conv2d(channels, hidden, 1, bias=False), nn.ReLU(), nn.Conv2d(hidden, channels, 1, bias=False)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mean, peak = _compute_mean_and_max(x, (2, 3))
        x = x * (self.channel(mean) + self.channel(peak)).sigmoid()
        return x * self.spatial(torch.cat(_compute_mean_and_max(x, (1,)), dim=1)).sigmoid()


def _compute_mean_and_max(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    if not x.requires_grad or x.dtype == torch.float16:  # sums overflow fp16
        return x.mean(dims, keepdim=True), x.amax(dims, keepdim=True)
    # The same values. The gradients of mean and amax are not channels-last, which slows every step.
    peak = x.max(1, keepdim=True).values if dims == (1,) else F.adaptive_max_pool2d(x, 1)
    total = x.sum(dims, keepdim=True)
    return total / (x.numel() // total.numel()), peak


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, attention: bool = True) -> None:
        super().__init__()
        self.first = create_conv_norm(inputs, outputs, 3)
        self.second = create_conv_norm(outputs, outputs, 3)
        self.attention = Attention(outputs) if attention else nn.Identity()
        self.shortcut = create_conv_norm(inputs, outputs) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.attention(self.second(self.first(x).relu_())) + self.shortcut(x)).relu_()

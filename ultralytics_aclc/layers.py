"""The layers of ACLC-Detection. Equation numbers are the paper's."""

from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv, DWConv, GhostConv

from ultralytics_aclc.constants import CHECKPOINT_MODULE


class CEM(nn.Module):
    """Convolutional excitation module (eq. 1-4): two channel gates, then a 7x7 spatial gate."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = max(channels // reduction, 4)
        self.shared, self.excite = (
            nn.Sequential(nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False))
            for _ in range(2)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # amax, because the backward pass of adaptive max pooling is not deterministic on CUDA
        mean, peak = x.mean((2, 3)), x.amax((2, 3))
        gate = (self.shared(mean) + self.shared(peak)).sigmoid() * self.excite(mean).sigmoid()
        x = x * gate[:, :, None, None]
        summary = torch.cat((x.mean(1, keepdim=True), x.amax(1, keepdim=True)), 1)
        return x * self.spatial(summary).sigmoid()


class LCM(nn.Module):
    """Lightweight convolutional module (eq. 7-8): depthwise and pointwise convolutions, then CEM."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, c1: int, c2: int, k: int = 3, s: int = 1, separable: bool = True, cem: bool = True) -> None:
        super().__init__()
        self.conv = nn.Sequential(DWConv(c1, c1, k, s), Conv(c1, c2, 1)) if separable else Conv(c1, c2, k, s)
        self.cem = CEM(c2) if cem else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.cem(self.conv(x))


class SimAM(nn.Module):
    """Parameter-free attention (eq. 13-14): x * sigmoid((x - mean)^2 / (4 (variance + lam)) + 1/2) in each channel.

    The variance is taken over M - 1 of the M positions, as in eq. 11.
    """

    __module__ = CHECKPOINT_MODULE

    def __init__(self, lam: float = 1e-4) -> None:
        super().__init__()
        self.lam = lam

    def forward(self, x: Tensor) -> Tensor:
        count: Any = x.shape[2] * x.shape[3]
        is_traced = not isinstance(count, int) or torch.compiler.is_compiling()  # a tracer's sizes are tensors
        if is_traced:  # OpenVINO cannot convert floating-point arithmetic on symbolic sizes
            count = x.new_ones((), dtype=torch.float32) * count
        fraction = (count - 1 + 1e-6) / count  # (M - 1) / M, kept above zero on a 1x1 map
        if not (x.requires_grad or is_traced):
            # Fewer passes, but with a slow backward pass, and scalars that would fix an exported graph's size
            z = torch.group_norm(x, x.shape[1], eps=self.lam * fraction).type_as(x)
            return x * torch.addcmul(x.new_full((), 0.5), z, z, value=fraction / 4).sigmoid_()
        wide = x.float() if x.dtype == torch.float16 else x  # squares overflow fp16
        distance = wide - wide.mean((2, 3), keepdim=True)
        distance = distance * distance
        scale = 0.25 / (distance.mean((2, 3), keepdim=True) / fraction + self.lam)
        return x * (distance * scale + 0.5).sigmoid().type_as(x)


class GhostBottleneck(nn.Module):
    """The paper's GMB: a bottleneck of two Ghost convolutions (eq. 9-10)."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, channels: int, shortcut: bool = True) -> None:
        super().__init__()
        self.cv1, self.cv2 = GhostConv(channels, channels), GhostConv(channels, channels)
        self.add = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


class CAFGM(nn.Module):
    """CAF-GM: C2f with `n` Ghost bottlenecks of width `c2 * e`, then SimAM."""

    __module__ = CHECKPOINT_MODULE

    def __init__(self, c1: int, c2: int, n: int = 1, shortcut: bool = True, e: float = 0.5) -> None:
        super().__init__()
        self.hidden = hidden = max(int(c2 * e) // 2 * 2, 2)  # a Ghost convolution makes two equal halves
        self.cv1 = Conv(c1, 2 * hidden, 1)
        self.cv2 = Conv((2 + n) * hidden, c2, 1)
        self.m = nn.ModuleList(GhostBottleneck(hidden, shortcut) for _ in range(n))
        self.attention = SimAM()

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.cv1(x).split(self.hidden, 1))
        parts.extend(bottleneck(parts[-1]) for bottleneck in self.m)
        return self.attention(self.cv2(torch.cat(parts, 1)))

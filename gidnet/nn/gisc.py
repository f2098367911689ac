"""Gradient-intensity synergistic convolution (GIDNet, section 2.2)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class GISC(nn.Module):
    """Depthwise 3x3 GISC, summed over one path per dilation.

    Equations 9-14 are linear in the weights, so all paths fold into one undilated kernel. That also
    avoids torch's CPU backward pass for dilated depthwise convolutions, which is wrong in bf16.
    """

    def __init__(self, channels: int, dilations: tuple[int, ...] = (1,), theta: float = 0.7) -> None:
        super().__init__()
        self.dilations, self.theta = dilations, theta
        self.weight = nn.Parameter(torch.randn(len(dilations), channels, 9) / 3)
        self.placement: Tensor
        self.register_buffer("placement", _build_placement(dilations, theta), persistent=False)

    def compute_kernel(self) -> Tensor:
        """The folded (C, 1, k, k) kernel."""
        # Products and a sum, not a matmul, which autocast would round before the centre tap cancels.
        size = 2 * max(self.dilations) + 1
        return (self.weight[..., None] * self.placement[:, None]).sum((0, 2)).view(-1, 1, size, size)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.compute_kernel(), padding=max(self.dilations), groups=x.shape[1])


def _build_placement(dilations: tuple[int, ...], theta: float) -> Tensor:
    """What each path's nine weights add to the folded kernel: 1 at their own tap, -theta at the centre."""
    centre = max(dilations)
    placement = torch.zeros(len(dilations), 9, 2 * centre + 1, 2 * centre + 1)
    for path, dilation in enumerate(dilations):
        for tap in range(9):
            placement[path, tap, centre + (tap // 3 - 1) * dilation, centre + (tap % 3 - 1) * dilation] = 1
    placement[..., centre, centre] -= theta
    return placement.flatten(2)

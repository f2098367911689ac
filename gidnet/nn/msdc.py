"""Multi-scale difference contrast module (GIDNet, section 2.3)."""

import torch
from torch import Tensor, nn

from gidnet.nn.conv_norm import ConvNorm, create_conv_norm
from gidnet.nn.gisc import GISC


class MSDC(nn.Module):
    """Equations 15-19: four channel groups, each seeing the one before at a wider dilation."""

    def __init__(self, inputs: int, outputs: int, theta: float = 0.7) -> None:
        super().__init__()
        if outputs % 4:
            raise ValueError(f"MSDC splits its channels in four, and {outputs} is no multiple of 4")
        group = outputs // 4
        self.project = create_conv_norm(inputs, outputs)
        self.near = ConvNorm(GISC(group, (1,), theta), group)
        self.far = ConvNorm(GISC(group, (2,), theta), group)
        self.both = ConvNorm(GISC(group, (1, 2), theta), group)
        self.merge = create_conv_norm(outputs, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        x1, x2, x3, x4 = x.chunk(4, dim=1)
        y2 = self.near(x2).relu_()
        y3 = self.far(x3 + y2).relu_()
        y4 = self.both(x4 + y3).relu_()
        return (self.merge(torch.cat((x1, y2, y3, y4), dim=1)) + x).relu_()

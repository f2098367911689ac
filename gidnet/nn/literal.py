"""GISC as the paper writes it: the reference that tests and benchmarks hold the folded form against."""

import copy

from torch import Tensor, nn
from torch.nn import functional as F

from gidnet.nn.gisc import GISC


class LiteralGISC(nn.Module):
    """Equations 9-14, with two convolutions for each path."""

    def __init__(self, folded: GISC) -> None:
        super().__init__()
        self.weight, self.dilations, self.theta = folded.weight, folded.dilations, folded.theta

    def forward(self, x: Tensor) -> Tensor:
        paths = []
        for weight, dilation in zip(self.weight.unflatten(2, (1, 3, 3)), self.dilations, strict=True):
            difference = weight - F.pad(weight.sum((2, 3), keepdim=True), (1, 1, 1, 1))
            intensity, gradient = (F.conv2d(x, w, None, 1, dilation, dilation, len(w)) for w in (weight, difference))
            paths.append((1 - self.theta) * intensity + self.theta * gradient)
        return sum(paths[1:], paths[0])


def unfold_gisc(model: nn.Module) -> nn.Module:
    """A copy with every GISC in its literal form."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, GISC):
                setattr(parent, name, LiteralGISC(child))
    return model

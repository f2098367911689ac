"""The stretch and the thresholding on the network's device, so that only 8-bit frames and a few pixels cross to it."""

import torch
from torch import Tensor, nn

from gidnet.inference.candidates import mark_candidate_pixels


class MarkingNetwork(nn.Module):
    """Wraps a network that gives an outline and a confidence map.

    Shape:
        Input: (N, 1, H, W) 8-bit frames divided by 255, and (N, 2) levels: each frame's centre and gain.
        Output: Three (N, H, W) maps: whether a pixel is in a candidate, its outline and its confidence.
    """

    def __init__(self, network: nn.Module, limit: float) -> None:
        super().__init__()
        self.network, self.limit = network, limit

    def forward(self, frames: Tensor, levels: Tensor) -> list[Tensor]:
        centres, gains = levels.T[..., None, None, None]
        stretched = (((frames * 255).round() - centres) * gains).clamp(-self.limit, self.limit)
        outline, confidence = (each[:, 0] for each in self.network(stretched.to(next(self.parameters()).dtype)))
        is_varied = (stretched != 0).flatten(1).any(1)
        return [mark_candidate_pixels(outline, confidence) & is_varied[:, None, None], outline, confidence]


def list_marked_pixels(maps: list[Tensor]) -> list[Tensor]:
    """From a `MarkingNetwork`'s output, one table whose sorted rows are frame index, y, x, outline and confidence."""
    indices = maps[0].nonzero(as_tuple=True)
    return [torch.stack([column.float() for column in (*indices, maps[1][indices], maps[2][indices])], 1)]

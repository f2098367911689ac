"""The U-shaped network (GIDNet, section 2.1)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gidnet.architecture import Architecture
from gidnet.nn.conv_norm import create_conv_norm
from gidnet.nn.msdc import MSDC
from gidnet.nn.residual import Residual

_BACKGROUND_LOGIT = -5.0  # nearly every pixel is background, so training starts from that answer


class GIDNet(nn.Module):
    """Maps (N, C, H, W) frames of any size to (N, 1, H, W) logits. The default is the paper's network.

    With `architecture.confidence` the output has a second channel: the logit that a pixel lies in a true target.
    """

    def __init__(self, architecture: Architecture | None = None) -> None:
        super().__init__()
        self.architecture = spec = architecture or Architecture()
        top = spec.widths[0]

        def create_blocks(inputs: int, outputs: int, count: int) -> list[nn.Module]:
            return [Residual(outputs if index else inputs, outputs, spec.attention) for index in range(count)]

        if spec.patch == 1:
            self.stem: nn.Module = nn.Conv2d(spec.in_channels, top, 1)
        else:
            self.stem = nn.Sequential(
                create_conv_norm(spec.in_channels, top, spec.patch + 4, spec.patch), nn.ReLU(inplace=True)
            )
        self.encoder = nn.ModuleList(
            nn.Sequential(MSDC(inputs, outputs, spec.theta), *create_blocks(outputs, outputs, count))
            for (inputs, outputs), count in zip(pairwise((top, *spec.widths)), spec.encoder_blocks, strict=True)
        )
        adds = spec.merge == "add"
        self.lateral = nn.ModuleList(
            create_conv_norm(deeper, width) if adds else nn.Identity() for width, deeper in pairwise(spec.widths)
        )
        self.decoder = nn.ModuleList(
            nn.Sequential(*create_blocks(width if adds else width + deeper, width, count))
            for (width, deeper), count in zip(pairwise(spec.widths), spec.decoder_blocks, strict=True)
        )
        self.sfp = create_conv_norm(top, top) if spec.sfp else None
        self.head = nn.Conv2d(top, spec.out_channels * spec.patch**2, 1)
        nn.init.constant_(self.head.get_parameter("bias"), _BACKGROUND_LOGIT)
        nn.init.constant_(self.head.get_parameter("bias")[spec.patch**2 :], 2 * _BACKGROUND_LOGIT)

    def forward(self, frames: Tensor) -> Tensor:
        maps = self.compute_maps(frames)
        return torch.cat(maps, dim=1) if len(maps) > 1 else maps[0]

    def compute_maps(self, frames: Tensor) -> list[Tensor]:
        """The output's channels, each (N, 1, H, W)."""
        height, width = frames.shape[2:]
        stride = self.architecture.stride
        if torch.compiler.is_exporting() or height % stride or width % stride:
            padding = (0, (stride - width % stride) % stride, 0, (stride - height % stride) % stride)
            frames = F.pad(frames, padding, mode="replicate")
        x, skips = self.stem(frames), []
        for level, stage in enumerate(self.encoder):
            x = stage(F.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for lateral, stage, skip in reversed(list(zip(self.lateral, self.decoder, skips[:-1], strict=True))):
            x = F.interpolate(lateral(x), scale_factor=2.0, mode=self.architecture.upsample)
            x = stage(x + skip if self.architecture.merge == "add" else torch.cat((x, skip), dim=1))
        if self.sfp is not None:  # shallow feature projection, equations 6 and 7
            x = x + self.sfp(skips[0]).relu_()
        channels = self.head(x).chunk(self.architecture.out_channels, dim=1)
        return [F.pixel_shuffle(channel, self.architecture.patch)[:, :, :height, :width] for channel in channels]

"""The sizes of the networks. Checkpoints store these, so a named model may change without breaking them."""

from dataclasses import dataclass, replace
from typing import Any, Self

from smalltargets.errors import OptionError


@dataclass(frozen=True)
class Architecture:
    """The defaults are the paper's network. Sequences run from the shallowest level to the deepest."""

    widths: tuple[int, ...] = (16, 32, 64, 128, 256)
    encoder_blocks: tuple[int, ...] = (0, 1, 1, 1, 1)
    decoder_blocks: tuple[int, ...] = (1, 2, 2, 2)
    attention: bool = True
    patch: int = 1  # pixels a side that one position of the shallowest level stands for
    upsample: str = "bilinear"
    theta: float = 0.7
    sfp: bool = True
    in_channels: int = 1  # the commands and Detector give a network 1
    merge: str = "concat"  # or "add": project the deeper level to the skip's width before upsampling, and sum
    confidence: bool = False  # a second output channel, which scores whole targets

    def __post_init__(self) -> None:
        level_count = len(self.widths)
        if (len(self.encoder_blocks), len(self.decoder_blocks)) != (level_count, level_count - 1):
            raise OptionError(
                f"widths={self.widths} needs {level_count} encoder_blocks and {level_count - 1} decoder_blocks"
            )
        if min(*self.widths, *self.decoder_blocks, self.patch, self.in_channels) < 1:
            raise OptionError("widths, decoder_blocks, patch and in_channels must be at least 1")
        if self.upsample not in ("bilinear", "nearest") or self.merge not in ("concat", "add"):
            raise OptionError(
                f"upsample={self.upsample}, merge={self.merge}: expected bilinear or nearest, and concat or add"
            )

    def with_values(self, values: dict[str, Any]) -> Self:
        """A copy with values from JSON or YAML."""
        tuples: dict[str, Any] = {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
        return replace(self, **values | tuples)

    @property
    def out_channels(self) -> int:
        return 1 + self.confidence

    @property
    def stride(self) -> int:
        return self.patch * 2 ** (len(self.widths) - 1)


_SMALL = Architecture(attention=False, upsample="nearest")
_SHIPPED = replace(_SMALL, merge="add", confidence=True)

MODELS = {
    "gidnet": Architecture(),
    "gidnet-lite": replace(
        _SMALL, widths=(32, 32, 64, 64), encoder_blocks=(0, 0, 0, 1), decoder_blocks=(1, 1, 1), patch=2
    ),
    "gidnet-n": replace(
        _SHIPPED, widths=(32, 32, 64, 128, 128), encoder_blocks=(0, 0, 1, 0, 1), decoder_blocks=(1, 1, 1, 1), patch=2
    ),
    "gidnet-t": replace(
        _SHIPPED, widths=(32, 48, 64, 96), encoder_blocks=(0, 0, 1, 1), decoder_blocks=(1, 1, 1), patch=4
    ),
}

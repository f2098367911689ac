"""What defines a training run, and what only concerns the machine that it is on."""

from dataclasses import dataclass
from pathlib import Path

import torch

from gidnet.checkpoint import load_checkpoint
from gidnet.training.recipe import Recipe
from smalltargets.errors import InputError

LAST = "last.safetensors"
MODEL = "model.safetensors"
OUTPUTS = (LAST, MODEL, "metrics.csv", "curves.png", "samples.png")


@dataclass(frozen=True)
class Run:
    """Stored in the checkpoint, so that resuming needs no other option."""

    data: list[str]
    recipe: Recipe
    seed: int = 0
    minutes: float | None = None
    weights: str | None = None
    augment: str | None = None
    data_weights: list[float] | None = None
    data_digests: list[str] | None = None  # by which data that has moved is recognised

    def get_data_weights(self) -> list[float] | None:
        """A weight for each data set: the run's own, else the recipe's by directory name, else None."""
        if self.data_weights:
            return self.data_weights
        by_name = {str(name).casefold(): weight for name, weight in self.recipe.data_weights.items()}
        weights = [by_name.get(Path(directory).name.casefold()) for directory in self.data]
        return [weight or 1 for weight in weights] if any(weights) else None

    @classmethod
    def load_from(cls, out: Path) -> Run:
        if not (out / LAST).is_file():
            raise InputError(f"nothing to resume: {out} has no {LAST}")
        run = load_checkpoint(out / LAST)[0].training["run"]
        return cls(**run | {"recipe": Recipe(**run["recipe"])})


@dataclass(frozen=True)
class Machine:
    """May change when a run is resumed."""

    device: torch.device
    dtype: torch.dtype
    workers: int = 0
    memory_gb: float = 4
    compiled: bool = False

"""Where a run stands in its schedule."""

import math
from dataclasses import dataclass, field
from typing import Any

from gidnet.training.run import Run


@dataclass
class Progress:
    """A checkpoint holds all of it."""

    history: list[dict[str, Any]] = field(default_factory=list)
    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    loss_steps: int = 0
    setup_seconds: float = 0.0  # reading the data and the first step, which compiles


@dataclass(frozen=True)
class Schedule:
    run: Run
    progress: Progress
    epoch_steps: int

    def get_fraction(self, step: int) -> float:
        """The fraction of the run that is over at `step`. A time budget's schedule starts when the setup ends."""
        if not self.run.minutes:
            return step / (self.run.recipe.epochs * self.epoch_steps)
        budget_seconds, progress = 60 * self.run.minutes, self.progress
        if progress.seconds >= budget_seconds:
            return 1.0
        return (progress.seconds - progress.setup_seconds) / (budget_seconds - progress.setup_seconds)

    def get_learning_rate(self, fraction: float) -> float:
        recipe = self.run.recipe
        warmup = min((fraction + 1e-4) / recipe.warmup, 1) if recipe.warmup else 1
        return recipe.lr * warmup * (1 + math.cos(math.pi * fraction)) / 2

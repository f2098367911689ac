"""Telling white-hot footage from black-hot by which polarity shows confident targets."""

from collections.abc import Callable, Sequence

import numpy as np

from gidnet.inference.candidates import sigmoid
from gidnet.inference.result import Result

_MIN_ADVANTAGE = 0.5  # of evidence, which is from 0 to 1


def choose_polarity(
    detect_batch: Callable[[Sequence[np.ndarray], str], list[Result]], frames: Sequence[np.ndarray], prior: str
) -> str:
    """`prior`, unless the opposite polarity has clearly more evidence. It stops once the other could not win."""
    opposite = "black-hot" if prior == "white-hot" else "white-hot"
    probabilities, required = [0.0] * len(frames), _MIN_ADVANTAGE
    for start in range(3):
        probabilities[start::3] = map(_get_top_probability, detect_batch(frames[start::3], prior))
        if (required := _measure_evidence(probabilities) + _MIN_ADVANTAGE) >= 1:
            return prior
    evidence = _measure_evidence(list(map(_get_top_probability, detect_batch(frames, opposite))))
    return opposite if evidence > required else prior


def _get_top_probability(result: Result) -> float:
    return float(sigmoid(result.candidates.logits).max(initial=0))


def _measure_evidence(top_probabilities: list[float]) -> float:
    """The mean over the best third of the frames, since a target may be absent from most."""
    return float(np.mean(sorted(top_probabilities, reverse=True)[: -(-len(top_probabilities) // 3)] or [0]))

"""Scoring a method on a list of samples."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from gidnet.blobs import find_blobs
from gidnet.frames import resize_frame
from gidnet.scoring.metrics import MATCH_DISTANCE, Counts, count_image
from gidnet.visualization import draw_close_up
from smalltargets.concurrency import get_worker_count, map_concurrently
from smalltargets.errors import InputError
from smalltargets.io.masks import resize_mask
from smalltargets.sirst import Sample, has_same_aspect, read_sample
from smalltargets.tracking.assignment import match_points

Method = Callable[[str, np.ndarray], np.ndarray]  # a sample's name and frame, to probabilities
Case = tuple[int, str, np.ndarray]  # a mistake's area, its sample's name and a close-up

_WORST_SHOWN = 8
_PAPER_SIZE = 256


@dataclass(frozen=True)
class Protocol:
    size: int | None = None
    threshold: float = 0.5
    distance: float = MATCH_DISTANCE
    scale_distance: bool = False

    def get_thresholds(self) -> np.ndarray:
        """The ascending thresholds of the curves, which include this protocol's own."""
        return np.union1d(np.arange(1, 100) / 100, [0.999, self.threshold])

    def get_match_distance(self, frame: np.ndarray) -> float:
        """Scaled, the distance holds at 256x256 and grows with the root of the frame's area."""
        return self.distance * (frame.size**0.5 / _PAPER_SIZE if self.scale_distance else 1)


@dataclass
class Evaluation:
    """`worst` holds the largest misses and the largest false alarms."""

    protocol: Protocol
    thresholds: np.ndarray
    counts: Counts
    worst: dict[str, list[Case]] = field(default_factory=lambda: {"missed": [], "false": []})

    def compute_metrics(self) -> dict[str, float | None]:
        return self.counts.compute_metrics(int(np.searchsorted(self.thresholds, self.protocol.threshold)))

    def add(self, counts: Counts, worst: dict[str, Case]) -> None:
        self.counts += counts
        for kind, case in worst.items():
            self.worst[kind] = heapq.nlargest(_WORST_SHOWN, [*self.worst[kind], case])


def evaluate_masks(samples: Sequence[Sample], method: Method, protocol: Protocol) -> Evaluation:
    """`method` is called from several threads."""
    thresholds = protocol.get_thresholds()
    evaluation = Evaluation(protocol, thresholds, Counts.zero(len(thresholds)))

    def score_sample(sample: Sample) -> tuple[Counts, dict[str, Case]]:
        frame, truth, probabilities = _predict_sample(sample, method, protocol.size)
        distance = protocol.get_match_distance(frame)
        worst = _find_worst_cases(sample.name, frame, truth, probabilities > protocol.threshold, distance)
        return count_image(probabilities, truth, thresholds, distance), dict(worst)

    scores = map_concurrently(score_sample, samples, get_worker_count())
    for counts, worst in tqdm(scores, "scoring", len(samples), unit=" images", leave=False, delay=2):
        evaluation.add(counts, worst)
    return evaluation


def _predict_sample(sample: Sample, method: Method, size: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frame, its mask and the method's probabilities, all at the size that is scored."""
    frame, truth = read_sample(sample)
    native = frame.shape
    if size:
        frame, truth = resize_frame(frame, size), resize_mask(truth, (size, size))
    probabilities = method(sample.name, frame)
    if probabilities.shape != truth.shape:
        if not (has_same_aspect(probabilities.shape, native) or has_same_aspect(probabilities.shape, truth.shape)):
            raise InputError(
                f"{sample.name}: the prediction has shape {probabilities.shape} and the image {native}; "
                "if the method resized its input, give that --size"
            )
        probabilities = resize_mask(probabilities.astype(np.float32), truth.shape)
    return frame, truth, probabilities


def _find_worst_cases(
    name: str, frame: np.ndarray, truth: np.ndarray, predicted: np.ndarray, distance: float
) -> Iterator[tuple[str, Case]]:
    blobs, targets = find_blobs(predicted), find_blobs(truth)
    pairs = match_points(blobs.compute_centres_xy(), targets.compute_centres_xy(), distance)
    for kind, group, matched in (("false", blobs, pairs[0]), ("missed", targets, pairs[1])):
        areas = group.sum_per_blob()
        areas[matched] = 0
        if areas.any():
            x, y = group.compute_centres_xy()[areas.argmax()]
            cell = draw_close_up(frame, truth, predicted, (x, y), f"{kind} {areas.max()} px: {name}")
            yield kind, (int(areas.max()), name, cell)

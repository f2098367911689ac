"""Detection in 8-bit frames on a GPU, where the host's passes over whole frames would take most of the time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gidnet.blobs import group_pixels
from gidnet.checkpoint import Header
from gidnet.inference.candidates import Candidates, score_regions
from gidnet.inference.result import Result, compute_logit, paint_candidates
from gidnet.stretch import Stretch
from smalltargets.runtimes import Runtime


class RawInput(NamedTuple):
    """A frame that needs nothing but its stretch. A negative `spread` inverts it."""

    frame: np.ndarray  # a copy, since the caller may reuse its buffer before a result is read
    centre: float
    spread: float


class SparseResult(Result):
    """Makes its arrays of the frame's size only if they are read."""

    _input: RawInput
    _stretch: Stretch
    _threshold_logit: float

    def __init__(self, candidates: Candidates, raw: RawInput, stretch: Stretch, threshold: float) -> None:
        fields = {"scored_candidates": candidates, "frame": raw.frame, "_input": raw, "_stretch": stretch}
        vars(self).update(fields, _threshold_logit=compute_logit(threshold))

    @cached_property
    def mask(self) -> np.ndarray:
        return self.logits > self._threshold_logit

    @cached_property
    def logits(self) -> np.ndarray:
        return paint_candidates(self.candidates, np.empty(self._input.frame.shape, np.float32))

    @cached_property
    def stretched(self) -> np.ndarray:
        return self._read_stretched(...)

    @cached_property
    def _is_target(self) -> np.ndarray:
        return self.candidates.logits.astype(np.float32) > self._threshold_logit

    def _read_stretched(self, index: Any) -> np.ndarray:
        return self._stretch.apply(self._input.frame[index], self._input.centre, self._input.spread)


def detect_sparsely(runtime: Runtime, inputs: Sequence[RawInput], header: Header, threshold: float) -> list[Result]:
    """`runtime` is from `load_sparse_runtime`."""
    levels = np.array([(each.centre, 1 / each.spread) for each in inputs], np.float32)
    [rows] = runtime(np.stack([each.frame for each in inputs])[:, None], levels)
    results: list[Result] = []
    for raw, part in zip(inputs, np.split(rows, np.searchsorted(rows[:, 0], range(1, len(inputs)))), strict=True):
        regions = group_pixels(part[:, 2].astype(int), part[:, 1].astype(int), raw.frame.shape)
        candidates = score_regions(regions, part[:, 3], part[:, 4], header.calibration)
        results.append(SparseResult(candidates, raw, header.stretch, threshold))
    return results

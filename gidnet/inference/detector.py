"""Array in, targets out."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from gidnet.checkpoint import POLARITIES, resolve_weights
from gidnet.frames import as_grey, find_valid_pixels, preprocess_frame
from gidnet.inference.models import load_runtime, load_sparse_runtime
from gidnet.inference.polarity import choose_polarity
from gidnet.inference.result import Result, decode_output
from gidnet.inference.sparse_detection import RawInput, detect_sparsely
from gidnet.inference.tiling import TILE_ALIGNMENT, run_in_tiles
from smalltargets.concurrency import get_worker_count
from smalltargets.errors import InputError
from smalltargets.runtimes.cache import hash_model_files

TILE = 1024
_MIN_TILE, _READ_AHEAD = 256, 16
_MIN_CALIBRATED_LOGIT = -3.0  # below a probability of 0.05, masks swell and no more targets appear


class _NetworkInput(NamedTuple):
    stretched: np.ndarray
    valid: np.ndarray | None
    frame: np.ndarray


class Detector:
    """Finds small targets in frames of any size and bit depth. One instance may serve several threads.

    Args:
        weights: A checkpoint, an exported file, or a shipped model: gidnet-n (the default), gidnet-t or gidnet-lite.
        threshold: The probability above which a target is reported; by default the model's.
        polarity: white-hot or black-hot; by default the model's. auto judges each frame by itself, in up to 3 passes.
        ignore: An HxW array, nonzero over bad pixels and on-screen text.
        tile: A frame with more pixels than a square of this side runs in tiles.
        backend: auto, openvino, onnx or torch.
        device: cpu, cuda, cuda:N or a GPU's index; by default a GPU if there is one.
        precision: auto, fp32, bf16 or fp16.
        streams: How many threads will call it at once.

    Raises:
        InputError: An option is invalid, or the weights are missing or damaged.
    """

    def __init__(
        self,
        weights: str | Path | None = None,
        *,
        threshold: float | None = None,
        polarity: str | None = None,
        ignore: np.ndarray | None = None,
        tile: int = TILE,
        backend: str = "auto",
        device: str | int | None = None,
        precision: str = "auto",
        streams: int = 1,
    ) -> None:
        if threshold is not None and not 0 < threshold < 1:
            raise InputError(f"the threshold is a probability between 0 and 1, not {threshold}")
        if tile < _MIN_TILE:
            raise InputError(f"a tile is at least {_MIN_TILE} pixels, not {tile}")
        self.weights = resolve_weights(weights)
        self.runtime, self.header = load_runtime(self.weights, backend, device, precision, streams)
        is_sparse = self.runtime.label.startswith("torch cuda") and self.header.architecture.confidence
        self._sparse_runtime = load_sparse_runtime(self.runtime, self.header) if is_sparse else None
        self.threshold = threshold or self.header.threshold
        self.polarity = _check_polarity(polarity or self.header.polarity)
        self.ignore = None if ignore is None else as_grey(np.asarray(ignore, bool).view(np.uint8)) > 0
        self.tile = tile - tile % TILE_ALIGNMENT

    def __call__(self, frame: np.ndarray, polarity: str | None = None) -> Result:
        """Detect in one frame.

        Args:
            frame: HxW, or HxWx3 or 4 in OpenCV's BGR order, of any integer or float type. A masked array's mask
                marks no-data.
            polarity: Overrides the detector's.

        Returns:
            The frame's mask and targets.

        Raises:
            InputError: `frame` is no image, or has another size than the ignore mask.
        """
        return self._detect_inputs([self._preprocess_frame(frame, polarity)])[0]

    def detect_batch(self, frames: Iterable[np.ndarray], polarity: str | None = None) -> list[Result]:
        """Detect in several frames, as a call on each would. On a GPU, neighbouring frames of one size run together.

        Returns:
            A result for each frame, in order.
        """
        # Lazily, so that the first batches run while later frames are preprocessed.
        inputs = self._pool.map(partial(self._preprocess_frame, polarity=polarity), frames, buffersize=_READ_AHEAD)
        runs = groupby(inputs, lambda each: (type(each), each.frame.shape))
        batches = (batch for _, run in runs for batch in batched(run, self.runtime.batch_size, strict=False))
        return [result for results in self._pool.map(self._detect_inputs, batches) for result in results]

    def choose_polarity(self, frames: Sequence[np.ndarray], prior: str | None = None) -> str:
        """Return white-hot or black-hot for frames of one camera: `prior`, or the model's, without clear evidence."""
        # A lone frame may come from one of the pool's own threads, which must not wait for the pool.
        detect = self.detect_batch if len(frames) > 1 else lambda few, polarity: [self(f, polarity) for f in few]
        return choose_polarity(detect, frames, prior or self.header.polarity)

    def calibrate(
        self, empty_frames: Iterable[np.ndarray], false_alarms_per_frame: float, polarity: str | None = None
    ) -> float:
        """Set and return the threshold that keeps frames without targets to at most this rate.

        Raises:
            InputError: There is no frame, or the rate is negative or not finite.
        """
        if not 0 <= false_alarms_per_frame < math.inf:
            raise InputError(f"false alarms per frame must be 0 or more, not {false_alarms_per_frame}")
        peaks = [_find_peak_logits(self(frame, polarity)) for frame in empty_frames]
        if not peaks:
            raise InputError("calibration needs at least one frame")
        ranked, allowed = np.sort(np.concatenate(peaks))[::-1], int(false_alarms_per_frame * len(peaks))
        logit = float(ranked[allowed]) + 0.01 if allowed < len(ranked) else _MIN_CALIBRATED_LOGIT
        self.threshold = 1 / (1 + math.exp(-logit))
        return self.threshold

    def describe(self) -> dict[str, object]:
        """The weights and options that decide the results, whatever hardware runs them."""
        ignore = None if self.ignore is None else hashlib.sha256(self.ignore.tobytes()).hexdigest()[:16]
        options = {"threshold": self.threshold, "polarity": self.polarity, "tile": self.tile, "ignore": ignore}
        return {"weights": hash_model_files(self.weights), **options}

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Kept between calls, since a runtime sets itself up for each new thread."""
        return ThreadPoolExecutor(get_worker_count())

    def _preprocess_frame(self, frame: np.ndarray, polarity: str | None) -> _NetworkInput | RawInput:
        frame = as_grey(frame)
        if (polarity := _check_polarity(polarity or self.polarity)) == "auto":
            polarity = self.choose_polarity([frame])
        valid = find_valid_pixels(frame, self.ignore)
        if self._sparse_runtime and valid is None and frame.dtype == np.uint8 and frame.size <= self.tile**2:
            centre, spread = self.header.stretch.measure_levels(frame := np.array(frame))
            return RawInput(frame, centre, -spread if polarity == "black-hot" else spread)
        stretched = preprocess_frame(frame, self.header.stretch, valid)
        if polarity == "black-hot":
            np.negative(stretched, out=stretched)
        return _NetworkInput(stretched, valid, frame)

    def _detect_inputs(self, inputs: Sequence[Any]) -> list[Result]:
        """`inputs` are of one type and size."""
        if self._sparse_runtime and isinstance(inputs[0], RawInput):
            return detect_sparsely(self._sparse_runtime, inputs, self.header, self.threshold)
        return [self._decode_maps(*pair) for pair in zip(self._compute_maps(inputs), inputs, strict=True)]

    def _compute_maps(self, inputs: Sequence[_NetworkInput]) -> list[list[np.ndarray]]:
        """The network's HxW maps for each of some inputs of one size."""
        images = [each.stretched for each in inputs]
        if images[0].size > self.tile**2:
            return [
                run_in_tiles(self.runtime, image, self.tile, self.header.architecture.out_channels) for image in images
            ]
        batch = np.stack(images) if len(images) > 1 else np.ascontiguousarray(images[0])[None]
        outputs = self.runtime(batch[:, None])
        return [[output[index, 0] for output in outputs] for index in range(len(images))]

    def _decode_maps(self, maps: list[np.ndarray], network_input: _NetworkInput) -> Result:
        stretched, valid, frame = network_input
        is_constant = not stretched.any()
        for logits in maps:
            if is_constant:
                logits.fill(-np.inf)
            elif valid is not None:
                logits[~valid] = -np.inf
        return decode_output(maps, stretched, self.threshold, self.header.calibration, frame)


def _check_polarity(polarity: str) -> str:
    if polarity not in POLARITIES:
        raise InputError(f"polarity must be one of {', '.join(POLARITIES)}, not {polarity!r}")
    return polarity


def _find_peak_logits(result: Result) -> np.ndarray:
    """Logits whose count above a threshold is at least the count of targets at that threshold."""
    if result.scored_candidates:
        logits = result.scored_candidates.logits
    else:  # every blob holds a local maximum, and unlike blobs these only grow fewer as the threshold rises
        logits = np.maximum(result.logits, _MIN_CALIBRATED_LOGIT)
        logits = logits[logits == cv2.dilate(logits, np.ones((3, 3), np.uint8))]
    return logits[logits > _MIN_CALIBRATED_LOGIT]

"""Scoring the network in training on its held-out frames, and calibrating its confidence on them."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize

from gidnet.blobs import find_blobs
from gidnet.checkpoint import Calibration, Header
from gidnet.data.clips import Boxes
from gidnet.inference.result import decode_output
from gidnet.nn.conv_norm import fold_network
from gidnet.nn.network import GIDNet
from gidnet.scoring.box_metrics import BoxCounts, Outcome
from gidnet.scoring.metrics import Counts, count_image
from gidnet.training.data import TrainingData
from gidnet.training.label_maps import TARGET
from gidnet.training.report import SAMPLE_COUNT, SamplePrediction
from smalltargets.distributed import gather_objects, get_world_size

_MIN_CALIBRATION_COUNT = 20  # of true candidates, and of false ones
_CALIBRATION_PRIOR = 2.0  # precision of a Gaussian prior around the previous calibration


@dataclass(frozen=True)
class Validation:
    """`metrics` are at the header's calibration, and `calibration` is refitted to these frames."""

    metrics: dict[str, float | None]
    calibration: Calibration
    samples: list[SamplePrediction]


@torch.no_grad()
def validate_model(model: GIDNet, header: Header, data: TrainingData) -> Validation:
    """Without held-out frames there are no metrics, and the samples are training frames."""
    if get_world_size() > 1:
        for buffer in model.buffers():  # rank 0's norm statistics are the ones saved
            torch.distributed.broadcast(buffer, 0)
    network, device = fold_network(model), next(model.parameters()).device
    frames = data.val if data.has_val_split else data.train
    mask_counts, box_counts, calibration_counts, samples = Counts.zero(), BoxCounts(), BoxCounts(), []
    # Target-free sets are chosen for being hard, and any number of them would lower every score.
    sources_with_targets = {record.source_index for record in data.train.records if len(record.targets_xy)}
    sample_indices = range(len(frames))[:: max(len(frames) // SAMPLE_COUNT, 1)][:SAMPLE_COUNT]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # tuning for every frame size costs more
        for index in range(len(frames)) if data.has_val_split else sample_indices:
            image, labels = frames.read_frame(index)
            output = network(torch.from_numpy(image).to(device)[None, None])[0].cpu().numpy()
            result, truth = decode_output(list(output), image, header.threshold, header.calibration), labels == TARGET
            if index in sample_indices:
                samples.append(SamplePrediction(image, truth, result.mask))
            if not data.has_val_split:
                continue
            if boxes := data.val_boxes[index]:
                box_counts.add_frame(result.candidates, boxes)
            else:
                mask_counts += count_image(result.probabilities, truth, np.array([header.threshold]))
            if result.scored_candidates and frames.records[index].source_index in sources_with_targets:
                calibration_counts.add_frame(result.candidates, boxes or _convert_to_boxes(truth))

    mask_counts = sum(gather_objects(mask_counts), Counts.zero())
    box_counts = _gather_counts(box_counts)
    metrics = mask_counts.compute_metrics() if mask_counts.pixels[0] else {}
    if box_counts.frame_count:
        metrics |= box_counts.compute_metrics(header.threshold)
    calibration = fit_calibration(_gather_counts(calibration_counts), header.calibration)
    return Validation(metrics, calibration, samples)


def _convert_to_boxes(mask: np.ndarray) -> Boxes:
    boxes_xyxy = find_blobs(mask).compute_boxes_xyxy()
    return Boxes(boxes_xyxy, np.full(len(boxes_xyxy), -1))


def _gather_counts(counts: BoxCounts) -> BoxCounts:
    total = BoxCounts()
    for part in gather_objects(counts):
        total += part
    return total


def fit_calibration(counts: BoxCounts, previous: Calibration) -> Calibration:
    """Logistic regression of being a hit on the score. `counts` has logits under `previous`, which few of them keep."""
    outcomes = np.array(counts.outcomes)
    counted = outcomes != Outcome.UNCOUNTED
    logits, signs = np.array(counts.logits)[counted], np.where(outcomes[counted] == Outcome.HIT, 1, -1)
    if min((signs > 0).sum(), (signs < 0).sum()) < _MIN_CALIBRATION_COUNT:
        return previous

    def compute_cost(parameters: np.ndarray) -> float:
        scale, offset = parameters
        prior = _CALIBRATION_PRIOR / 2 * ((scale - 1) ** 2 + offset**2)
        return np.logaddexp(0, -signs * (scale * logits + offset)).sum() + prior

    scale, offset = minimize(compute_cost, (1, 0), bounds=((0.05, None), (None, None))).x.tolist()
    return Calibration(scale * previous.scale, scale * previous.offset + offset)

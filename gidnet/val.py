"""Score GIDNet, another method's saved masks, or Top-Hat against masks (IoU, Pd, Fa) or boxes (hits, false alarms)."""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gidnet.checkpoint import is_shipped
from gidnet.command import OUT_REMEDY, RUNS, add_output_options, create_number_type, create_parser, reserve_directory
from gidnet.data.clips import Clip
from gidnet.data.datasets import Dataset, find_dataset
from gidnet.inference.detector import Detector
from gidnet.inference.options import add_detector_options, create_detector
from gidnet.inference.result import Result
from gidnet.inference.source_polarity import choose_source_polarities
from gidnet.scoring.baselines import SavedMasks, apply_top_hat, convert_to_result
from gidnet.scoring.evaluate import Method, Protocol, evaluate_masks
from gidnet.scoring.evaluate_boxes import ClipMethod, evaluate_boxes
from gidnet.scoring.metrics import MATCH_DISTANCE, format_metrics
from gidnet.scoring.report import write_box_report, write_report
from smalltargets.concurrency import get_worker_count
from smalltargets.errors import DatasetError, OptionError, exit_on_error
from smalltargets.jobs.output_directory import OutputDirectory
from smalltargets.split_lists import SPLITS

log = logging.getLogger("gidnet")

_OUTPUTS = ("score.json", "curves.csv", "curves.png", "worst.png")


@dataclass(frozen=True)
class _Subject:
    """What is scored, in the form for masks and the form for boxes."""

    predict_probabilities: Method
    detect: ClipMethod
    threshold: float
    description: dict[str, Any]  # for the report
    identity: Mapping[str, object]  # for the output directory
    scores_candidates: bool = False  # whether it also reports the candidates below its threshold
    is_network: bool = False


@dataclass(frozen=True)
class _Score:
    metrics: dict[str, float | None]
    counts: dict[str, int]
    write_report: Callable[[Path], None]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    args = parser.parse_args(argv)
    if sum(map(bool, (args.weights, args.predictions, args.top_hat))) > 1:
        parser.error("give only one of --weights, --predictions and --top-hat")
    if args.threshold is not None and not 0 < args.threshold < 1:
        parser.error("--threshold is a probability between 0 and 1")
    with exit_on_error(), ExitStack() as resources:
        dataset = find_dataset(args.data)
        split, clips = _choose_split(dataset, args.data, args.split)
        if not dataset.has_masks and (args.size or args.scale_distance):
            raise OptionError(f"--size and --scale-distance apply to masks, and {args.data} has none")
        if args.top_hat or args.predictions:
            subject = _create_baseline(args.predictions, clips, args.threshold or 0.5, args.polarity)
        else:
            detector = create_detector(args, stream_count=get_worker_count())
            if not args.split:
                _require_unseen(detector, clips, split)
            subject = _create_network_subject(detector, str(args.weights or "shipped gidnet-n"), clips)
        protocol = Protocol(args.size, subject.threshold, args.distance, args.scale_distance)
        job = {"command": "val", "data": args.data.resolve(), "split": split, **subject.identity, **asdict(protocol)}
        directory = args.out or resources.enter_context(reserve_directory("val"))
        with OutputDirectory(directory, job, _OUTPUTS, overwrite=args.overwrite, remedy=OUT_REMEDY) as output:
            score = (_score_masks if dataset.has_masks else _score_boxes)(clips, subject, protocol)
            record = score.metrics | {"data": str(args.data), "split": split} | score.counts
            record |= asdict(protocol) | subject.description
            size = f"{args.size}x{args.size}" if args.size else "native size"
            summary = (
                f"{split} of {args.data}, {score.counts['images']} images at {size}, threshold {subject.threshold:g}"
            )
            print(json.dumps(record) if args.json else f"{summary}\n{format_metrics(score.metrics)}", flush=True)
            with output.open_transaction() as transaction:
                transaction.write("score.json", json.dumps(record, indent=1) + "\n")
                score.write_report(transaction.stage_tree())
        log.info("report: %s", directory)


def _build_parser() -> argparse.ArgumentParser:
    parser = create_parser("val", __doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR")
    add("--split", choices=(*SPLITS, "all"), help="default: test, or else val")
    add_detector_options(parser, precision="fp32")
    add("--predictions", type=Path, metavar="DIR", help="score these saved masks or probability maps")
    add("--top-hat", action="store_true", help="score the Top-Hat baseline")
    add(
        "--size",
        type=create_number_type(int, 8),
        help="resize to this square first; the paper uses 256 (default: native)",
    )
    add(
        "--distance",
        type=create_number_type(float, 0, strictly=True),
        default=MATCH_DISTANCE,
        help="match under this (3 px)",
    )
    add("--scale-distance", action="store_true", help="take --distance at 256x256, and scale it with each image")
    add("--json", action="store_true", help="print one JSON object")
    add_output_options(parser, f"for the score, curves and worst cases (default: under {RUNS})")
    return parser


def _choose_split(dataset: Dataset, directory: Path, requested: str | None) -> tuple[str, list[Clip]]:
    if requested == "all" or not (dataset.has_splits or requested):
        return "all", [clip for clips in dataset.splits.values() for clip in clips]
    split = requested or ("test" if "test" in dataset.splits else "val")
    if split not in dataset.splits:
        raise DatasetError(
            f"{directory} has no {requested or 'test or val'} list: --split can be {', '.join(dataset.splits)} or all"
        )
    return split, dataset.splits[split]


def _require_unseen(detector: Detector, clips: list[Clip], split: str) -> None:
    """Refuse to score what the weights were trained on, or, without lists, may have been."""
    remedy = "list held-out files in test.txt, or pass --split all to score these anyway"
    if (digests := detector.header.clip_digests) is None:
        if split == "all" and not is_shipped(detector.weights):
            raise DatasetError(f"the data has no split lists, and {detector.weights} may be trained on it: {remedy}")
        return
    known = set(digests)
    if seen := [clip for clip in clips if clip.compute_digest() in known]:
        if split == "all":
            raise DatasetError(f"{detector.weights} was trained on {len(seen)} of the {len(clips)} files: {remedy}")
        log.warning("warning: %d of the %s split's files, such as %s, were trained on", len(seen), split, seen[0].name)


def _create_baseline(predictions: Path | None, clips: list[Clip], threshold: float, polarity: str | None) -> _Subject:
    """Saved predictions or, without them, Top-Hat."""
    if predictions and (temporal := [clip for clip in clips if clip.is_temporal]):
        raise OptionError(f"--predictions scores still images, and {temporal[0].source.label} is a sequence")
    masks = predictions and SavedMasks(predictions, [clip.name for clip in clips])

    def predict_probabilities(name: str, frame: np.ndarray) -> np.ndarray:
        return masks[name] if masks else apply_top_hat(frame, polarity == "black-hot")

    def detect(clip: Clip, frame: np.ndarray) -> Result:
        return convert_to_result(predict_probabilities(clip.name, frame), frame, threshold)

    description = {"method": str(predictions or "top-hat")}
    return _Subject(predict_probabilities, detect, threshold, description, description | {"polarity": polarity})


def _create_network_subject(detector: Detector, name: str, clips: list[Clip]) -> _Subject:
    by_source = choose_source_polarities(detector, [clip.source for clip in clips])
    polarities = {source.name: polarity for source, polarity in by_source.items()}
    clip_counts = Counter(by_source.values())
    log.info("polarity: %s", ", ".join(f"{name} in {count} of {len(clips)}" for name, count in clip_counts.items()))
    description = {
        "method": name,
        "backend": detector.runtime.label,
        "polarity": next(iter(clip_counts)) if len(clip_counts) == 1 else "mixed",
    }
    return _Subject(
        lambda name, frame: detector(frame, polarities[name]).probabilities,
        lambda clip, frame: detector(frame, by_source[clip.source]),
        detector.threshold,
        description,
        detector.describe(),
        detector.header.architecture.confidence,
        is_network=True,
    )


def _score_masks(clips: list[Clip], subject: _Subject, protocol: Protocol) -> _Score:
    evaluation = evaluate_masks([clip.to_sample() for clip in clips], subject.predict_probabilities, protocol)
    counts = {"images": len(clips), "targets": int(evaluation.counts.targets[0])}
    return _Score(evaluation.compute_metrics(), counts, partial(write_report, evaluation=evaluation))


def _score_boxes(clips: list[Clip], subject: _Subject, protocol: Protocol) -> _Score:
    evaluation = evaluate_boxes(clips, subject.detect, protocol.distance, subject.is_network)
    thresholds = protocol.get_thresholds()
    if not subject.scores_candidates:
        thresholds = thresholds[thresholds >= protocol.threshold]
    counts = {"images": evaluation.counts.frame_count, "targets": evaluation.counts.object_count}
    report = partial(write_box_report, counts=evaluation.counts, thresholds=thresholds)
    return _Score(evaluation.compute_metrics(protocol.threshold), counts, report)


if __name__ == "__main__":
    main()

"""Find small targets in images, directories, globs, multi-page TIFFs, videos, streams or a camera."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from statistics import mode
from typing import TextIO

from gidnet.command import OUT_REMEDY, RUNS, add_output_options, create_number_type, create_parser
from gidnet.inference.job import OUTPUTS, PredictJob, PredictOptions
from gidnet.inference.options import add_detector_options, create_detector
from gidnet.inference.source_polarity import choose_source_polarities
from smalltargets.concurrency import get_worker_count
from smalltargets.distributed import get_rank
from smalltargets.errors import exit_on_error
from smalltargets.io.masks import read_mask_levels
from smalltargets.io.sources import Source, find_sources, is_live, redact_url
from smalltargets.jobs.journal import hash_values
from smalltargets.jobs.output_directory import OutputDirectory


def main(argv: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    args = parser.parse_args(argv)
    if (args.calibrate is None) != (args.false_alarms is None) or (args.calibrate and args.threshold):
        parser.error("--calibrate and --false-alarms go together, and take the place of --threshold")
    if args.events and args.track is False:
        parser.error("--events reports tracks, so it cannot go with --no-track")
    with exit_on_error():
        _predict_sources(args)


def _build_parser() -> argparse.ArgumentParser:
    parser = create_parser("predict", __doc__)
    add = parser.add_argument
    add(
        "source",
        nargs="+",
        metavar="SOURCE",
        help="a file, a directory, a glob, an RTSP or HTTP URL, or a camera's number",
    )
    add_output_options(parser, f"default: a directory under {RUNS} that is named for the sources and options")
    add_detector_options(parser, precision="auto")
    add("--ignore", type=Path, metavar="MASK", help="an image that is white over bad pixels and on-screen text")
    add(
        "--calibrate",
        nargs="+",
        action="extend",
        metavar="SOURCE",
        help="frames without targets, to set the threshold on",
    )
    add("--false-alarms", type=create_number_type(float, 0), metavar="RATE", help="how many a frame to allow on those")
    add(
        "--track", action=argparse.BooleanOptionalAction, help="on for video; also takes a directory or TIFF as a video"
    )
    add(
        "--temporal",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="when tracking, also find movers too faint for one frame",
    )
    add("--events", action="store_true", help="print a JSON line as a track starts, is updated and ends")
    add(
        "--reconnect",
        type=create_number_type(float, 0),
        default=math.inf,
        metavar="SECONDS",
        help="how long to wait for a lost stream (default: always)",
    )
    add(
        "--confirm",
        type=create_number_type(int, 1),
        default=3,
        help="frames in a row that confirm a track (default: 3)",
    )
    add(
        "--max-speed",
        type=create_number_type(float, 1),
        default=20,
        help="fastest target, in pixels a frame (default: 20)",
    )
    add("--still-contrast", type=float, default=4, help="contrast that a track needs until it moves (default: 4)")
    add(
        "--save",
        nargs="*",
        action="extend",
        choices=("masks", "overlays"),
        help="default: both, and for video overlays alone",
    )
    add("--max-frames", type=create_number_type(int, 1), help="end each video or live source after this many")
    return parser


def _predict_sources(args: argparse.Namespace) -> None:
    sources = find_sources(args.source, as_sequences=bool(args.track))
    messages = sys.stderr if args.events else sys.stdout
    worker_count = 1 if len(sources) == 1 and sources[0].kind == "image" else get_worker_count()
    ignore = None if args.ignore is None else (levels := read_mask_levels(args.ignore)) > levels.max() / 2
    detector = create_detector(args, ignore, worker_count)
    options = PredictOptions(**{option.name: getattr(args, option.name) for option in fields(PredictOptions)})
    job = {"command": "predict", "sources": _resolve_patterns(args.source), **detector.describe(), **asdict(options)}
    job["calibration"] = args.calibrate and [_resolve_patterns(args.calibrate), args.false_alarms]
    directory = args.out or RUNS / f"predict-{hash_values(job)[:6]}"  # the same command finds its earlier results
    with OutputDirectory(directory, job, OUTPUTS, overwrite=args.overwrite, remedy=OUT_REMEDY) as output:
        polarities = choose_source_polarities(detector, sources)
        if detector.polarity == "auto":
            _print_polarities(polarities, messages)
        if args.calibrate:
            frames = (frame.pixels for source in find_sources(args.calibrate) for frame in source.read_frames())
            # Target-free frames show no polarity, so they are taken to have the sources'.
            polarity = mode(polarities.values()) if polarities else args.polarity or detector.header.polarity
            print(f"calibrated threshold: {detector.calibrate(frames, args.false_alarms, polarity)}", file=messages)
        report, target_count = PredictJob(detector, options, polarities, worker_count, args.events, args.reconnect).run(
            output, sources
        )
    if get_rank() == 0:
        finished = f"{len(sources) - len(report.failures)} of {len(sources)} sources"
        print(f"{target_count} targets in {finished} ({detector.runtime.label}): {directory}", file=messages)
        report.raise_on_failure("sources")


def _resolve_patterns(patterns: Sequence[str]) -> list[str]:
    return [redact_url(pattern) if is_live(pattern) else str(Path(pattern).resolve()) for pattern in patterns]


def _print_polarities(polarities: dict[Source, str], file: TextIO) -> None:
    """One line for each polarity chosen, naming the first few of its videos and directories."""
    for polarity in sorted(set(polarities.values())):
        chosen = (source for source in polarities if polarities[source] == polarity)
        labels = list(dict.fromkeys(str(s.files[0].parent) if s.kind == "image" else s.label for s in chosen))
        print(
            f"polarity {polarity}: {', '.join(labels[:3])}{f' and {len(labels) - 3} more' if labels[3:] else ''}",
            file=file,
        )


if __name__ == "__main__":
    main()

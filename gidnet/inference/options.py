"""The command-line options that choose a Detector."""

import argparse

import numpy as np

from gidnet.checkpoint import POLARITIES
from gidnet.inference.detector import TILE, Detector
from gidnet.inference.models import PRECISIONS
from smalltargets.runtimes.selection import BACKENDS


def add_detector_options(parser: argparse.ArgumentParser, precision: str) -> None:
    add = parser.add_argument
    add("--weights", metavar="W", help="gidnet-n (the default), gidnet-t, gidnet-lite, a checkpoint or an export")
    add("--threshold", type=float, help="probability above which a target is reported (default: the model's, 0.5)")
    add("--polarity", choices=POLARITIES, help="default: auto, for models with calibrated scores")
    add("--tile", type=int, default=TILE, help=f"larger frames run in tiles of this side (default: {TILE})")
    add("--backend", choices=BACKENDS, default="auto", help="default: the fastest one installed")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU where there is one)")
    add("--precision", choices=PRECISIONS, default=precision, help=f"default: {precision}")


def create_detector(args: argparse.Namespace, ignore: np.ndarray | None = None, stream_count: int = 1) -> Detector:
    options = {name: getattr(args, name) for name in ("threshold", "tile", "backend", "device", "precision")}
    detector = Detector(args.weights, polarity=args.polarity, ignore=ignore, streams=stream_count, **options)
    if args.polarity is None and detector.header.architecture.confidence:  # other models' scores saturate
        detector.polarity = "auto"
    return detector

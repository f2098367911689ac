"""The `gidnet` executable. It imports only the subcommand that runs, so `gidnet predict` can start without torch."""

import argparse
import importlib
import sys
from collections.abc import Sequence

SUBCOMMANDS = {
    "train": "train or fine-tune a model",
    "val": "score a model or saved predictions on a data set",
    "predict": "find targets in images, video or a camera",
    "export": "convert a checkpoint to ONNX or OpenVINO",
    "ablate": "run the paper's ablations",
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description="GIDNet: infrared small target segmentation.")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, summary in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=summary)
    subcommand = parser.parse_args(arguments[:1]).subcommand
    importlib.import_module(f"gidnet.{subcommand}").main(arguments[1:])

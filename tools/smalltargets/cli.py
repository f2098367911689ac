"""The `smalltargets` command. Each job imports its own modules, so that the others start quickly."""

import argparse
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from smalltargets.errors import OptionError, exit_on_error
from smalltargets.formats.registry import FORMATS


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    with exit_on_error():
        args.run(args)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("smalltargets", description="Prepare small-target data sets and score detections.")
    commands = parser.add_subparsers(required=True)
    _add_prepare(commands.add_parser("prepare", help="make labelled images ready to train on"))
    _add_score(commands.add_parser("score", help="score any detector's result files"))
    return parser


def _add_prepare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_prepare)
    kinds = parser.add_subparsers(dest="kind", required=True)
    visdrone = kinds.add_parser("visdrone", help="VisDrone-DET, as YOLO labels and COCO JSON")
    dota = kinds.add_parser("dota", help="DOTA 1.0, 1.5 or 2.0, as tiles")
    sirst = kinds.add_parser("sirst", help="SIRST, IRSTD-1k, NUDT-SIRST or your own infrared images and masks")
    own = [kinds.add_parser(name, help=each.description) for name, each in FORMATS.items() if each.read_label_set]
    for kind in (visdrone, dota, sirst, *own):
        add = kind.add_argument
        add("source", type=Path, metavar="SRC", help="the data set's directory or zip file; it is never changed")
        add("destination", type=Path, metavar="DST", help="a new directory, or that of an interrupted run")
        add("--lists", type=Path, metavar="DIR", help="split by this directory's train.txt, val.txt and test.txt")
        add("--ratio", type=_parse_numbers, help="pool the labelled images and split them anew, such as 6:2:2")
        add("--seed", type=int, default=0, help="of every random choice (default: 0)")
        add("--sequence", metavar="REGEX", help="names in which this matches the same text stay in one split")
        add("--workers", type=int, help="images worked on at once (default: one for each core)")
        add(
            "--overwrite",
            action="store_true",
            help="replace other contents of DST, and delete images that SRC has lost",
        )
        add("--json", action="store_true", help="print the summary as one JSON object")
    visdrone.add_argument(
        "--mask-ignored",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="paint over training images' ignored regions",
    )
    _add_tiling(visdrone, "images stay whole", "0.2")
    _add_tiling(dota, "1024", "200")
    _add_dota_classes(dota)
    for kind in own:
        _add_tiling(kind, "from the objects' sizes; 0 keeps images whole", "from the objects' sizes")
        kind.add_argument(
            "--classes", type=_parse_words, default=(), metavar="A,B", help="keep only these, in this order"
        )
    for kind in (dota, *own):
        default = "oriented" if kind is dota else "as the source's"
        kind.add_argument("--labels", choices=("oriented", "horizontal"), help=f"(default: {default})")
    parser.set_defaults(labels=None, class_field="class")
    kinds.choices["vector"].add_argument("--class-field", default="class", help="the attribute (default: class)")


def _add_tiling(parser: argparse.ArgumentParser, tile: str, overlap: str) -> None:
    add = partial(parser.add_argument, default=argparse.SUPPRESS)
    add("--tile", type=int, help=f"side in pixels (default: {tile})")
    add("--overlap", type=float, help=f"in pixels, or a fraction of the tile if below 1 (default: {overlap})")
    add("--scales", type=_parse_numbers, help="such as 0.5,1,1.5 (default: 1)")
    add("--min-visible", type=float, help="fraction of an object that a tile must show (default: 0.7)")
    add("--empty", type=float, help="fraction to keep of training tiles without labels (default: 1)")
    add("--quality", type=int, help="of the JPEG tiles (default: 95)")
    add("--png", action="store_true", help="write lossless tiles")


def _add_score(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_score, task=None, version=None, classes=(), missing="error", max_detections=None)
    protocols = parser.add_subparsers(dest="protocol", required=True)
    visdrone = protocols.add_parser("visdrone", help="the official VisDrone-DET protocol")
    dota = protocols.add_parser("dota", help="the official protocol of DOTA's task 1 or 2")
    coco = protocols.add_parser("coco", help="COCO box metrics, also from COCO JSON files")
    for protocol in (visdrone, dota, coco):
        add = protocol.add_argument
        add("dataset", type=Path, metavar="DATASET", help="a split's directory, or a data.yaml")
        add("results", type=Path, metavar="RESULTS", help="a directory or zip of result files")
        add("--split", default="val", help="where DATASET has several (default: val)")
        add("--json", action="store_true", help="print one JSON object")
    for protocol in (visdrone, coco):
        about = "an image without a VisDrone result file is an error (default), has no detections, or is skipped"
        protocol.add_argument("--missing", choices=("error", "empty", "skip"), default="error", help=about)
    for protocol in (dota, coco):
        protocol.add_argument("--task", type=int, choices=(1, 2), help="where RESULTS has DOTA files of both")
        _add_dota_classes(protocol)
    mot = protocols.add_parser("mot", help="HOTA, IDF1 and MOTA of MOTChallenge files")
    mot.set_defaults(run=_run_score_tracks)
    add = mot.add_argument
    add("labels", type=Path, metavar="LABELS", help="a MOT file, or a directory with one for each sequence")
    add("results", type=Path, metavar="RESULTS", help="the same for the tracks, or a prediction's directory")
    add("--distance", type=float, metavar="PX", help="match centres within this, in place of boxes by overlap")
    add("--missing", choices=("error", "empty", "skip"), default="error", help="as for visdrone, but by sequence")
    add("--json", action="store_true", help="print one JSON object")
    coco.add_argument("--max-detections", type=int, help="for an image and class (default: no cap; COCO's is 100)")


def _add_dota_classes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--version", choices=("1.0", "1.5", "2.0"), help="DOTA's version (default: told from the labels)")
    add("--classes", type=_parse_words, default=(), metavar="A,B", help="the classes of other data in DOTA's format")


def _parse_words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.replace(":", ",").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers separated by commas or colons") from None


def _run_prepare(args: argparse.Namespace) -> None:
    from smalltargets.prepare.dota import prepare_dota
    from smalltargets.prepare.labels import prepare_labels
    from smalltargets.prepare.sirst import prepare_sirst
    from smalltargets.prepare.splits import Splitting
    from smalltargets.prepare.tiles import Tiling, TilingOptions
    from smalltargets.prepare.visdrone import prepare_visdrone

    splitting = Splitting(args.lists and args.lists.resolve(), args.ratio, args.seed, args.sequence)
    common, run = (args.source, args.destination, splitting), (args.workers, args.overwrite)
    given: Any = {key: value for key, value in vars(args).items() if key in TilingOptions.__annotations__}
    given |= {"quality": None} if "png" in args else {}
    given |= {"oriented": args.labels == "oriented"} if args.labels else {}
    match args.kind:
        case "visdrone":
            if given and "tile" not in given:
                raise OptionError("the options of tiles need --tile")
            tiling = replace(Tiling(32, 0.2, oriented=False), **given) if given.get("tile") else None
            summary = prepare_visdrone(*common, args.mask_ignored, *run, tiling)
        case "dota":
            summary = prepare_dota(*common, Tiling(**given), args.version, args.classes, *run)
        case "sirst":
            summary = prepare_sirst(*common, *run)
        case kind:
            summary = prepare_labels(kind, *common, args.classes, args.class_field, *run, **given)
    written = f"Wrote {args.destination / 'data.yaml'}; contact-sheet.jpg beside it shows the labels"
    print(json.dumps(summary.as_dict()) if args.json else f"{summary}\n{written}")


def _run_score(args: argparse.Namespace) -> None:
    from smalltargets.scoring import format_score, score_files

    options = {key: getattr(args, key) for key in ("split", "task", "version", "classes", "missing", "max_detections")}
    score = score_files(args.protocol, args.dataset, args.results, **options)
    print(json.dumps(score) if args.json else format_score(score))


def _run_score_tracks(args: argparse.Namespace) -> None:
    from smalltargets.scoring import format_score
    from smalltargets.scoring.tracks import score_track_files

    score = score_track_files(args.labels, args.results, args.distance, args.missing)
    print(json.dumps(score) if args.json else format_score(score))

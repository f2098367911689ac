"""The `aclc` command. It takes key=value arguments, as `yolo` does."""

import ast
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from smalltargets.distributed import get_rank
from smalltargets.errors import InputError, OptionError, exit_on_error
from ultralytics_aclc.shipped import describe_shipped_weights

USAGE = """\
Detect in images of any size, and track in video, with an Ultralytics detect or obb model, .pt or exported.

usage: aclc predict model=WEIGHTS source=FILE|DIRECTORY|GLOB|LIST.txt|URL [key=value ...]
       aclc val     model=WEIGHTS data=DATA.yaml|DIRECTORY [split=val] [--json] [key=value ...]
       aclc adapt   model=YOLO.pt source=IMAGES [out=adapted.pt minutes=9 imgsz=N device=cpu seed=0] [--json]

adapt turns a trained YOLOv8, YOLO11 or YOLO26 into its ACLC form, without labels. predict and val take:

  tile=N           window size in scene pixels (default: that of the training tiles; 0: no tiles)
  overlap=0.2      fraction of a tile that the next one repeats
  fit=True         fit windows of up to 2.25 tiles to the scene, at a tile's scale (default: unless tile= is given)
  coarse=True      also look at a reduced view, for objects larger than a tile
  imgsz=N          what a tile is resized to (default: the training size)
  conf=0.25        lowest score kept (val: 0.001)
  iou=0.5          overlap that suppresses a box within a tile
  classes=0,3      keep only these classes
  bands=3,2,1      the bands to use as red, green and blue
  stretch=LOW,HIGH the values that become black and white (default: measured, if not 8-bit)
  backend=auto     openvino, onnx or torch (default: the fastest installed)
  device=cpu       or a GPU's number (default: a GPU if there is one)
  half=False       force fp32 (default: bf16 on a CPU that has it); True: fp16 on a GPU
  threads=N        CPU threads (default: all cores)
  batch=N          tiles in one call of torch (default: 16 on a GPU)
  formats=csv,...  of preview, geojson, gpkg, csv, coco, dota, visdrone (default: all that suit)
  zones=FILE       predict: count the objects in each polygon of a GeoJSON, GeoPackage or Shapefile
  vid_stride=1     predict: process only every such frame of a video file
  refresh=0.16     predict: seconds for which a video's unchanged tiles are skipped (0: none are)
  max_frames=N     predict: stop a video or stream after this many
  reconnect=S      predict: seconds to wait for a stream that has stopped (default: no limit)
  project=DIR      results go in DIR/NAME (default: runs/scenes)
  name=NAME        (default: made from the inputs, so the same command resumes)
  overwrite=True   replace another job's results in that directory
  progress=False   no progress bar

Over several GPUs: torchrun --nproc-per-node 4 --no-python aclc predict ...
"""
INPUTS = {"predict": "source", "val": "data", "adapt": "source"}
TEXT_KEYS = {"model", "source", "data", "split", "project", "name", "formats", "out", "zones"}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] == "help" or {"-h", "--help"} & set(words):
        print(USAGE)
        sys.exit(0 if words else 2)
    os.environ.setdefault("YOLO_OFFLINE", "true")  # no telemetry, and no downloads of fonts or packages
    with exit_on_error():
        job = words[0]
        if job not in INPUTS:
            raise InputError(f"{job} is not a command: use predict, val or adapt (to train or export, use yolo)")
        as_json = job != "predict" and "--json" in words
        options = parse_options([word for word in words[1:] if not (as_json and word == "--json")])
        for key in ("model", INPUTS[job]):
            if not options.get(key):
                remedy = f": your own weights, or the shipped {describe_shipped_weights()}" * (
                    key == "model" and job != "adapt"
                )
                raise InputError(f"aclc {job} needs {key}=...{remedy}; see aclc --help")
        if job == "predict":
            _run_predict(options)
        else:
            (_run_val if job == "val" else _run_adapt)(options, as_json)


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    options = {}
    for word in words:
        match = re.fullmatch(r"(?:--)?(\w+)=(.*)", word, re.DOTALL)
        if not match:
            from smalltargets.io.sources import redact_url

            raise InputError(f"{redact_url(word)}: arguments are written key=value, with no spaces around the =")
        if match[1] in options:
            raise OptionError(f"{match[1]}= is given twice: keep one")
        options[match[1]] = match[2] if match[1] in TEXT_KEYS else _parse_value(match[2])
    return options


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())  # true, false and none in any letter case
    except ValueError, SyntaxError, TypeError, RecursionError:
        return text


def _run_predict(options: dict[str, Any]) -> None:
    from ultralytics_aclc.scenes import predict_scenes

    run = predict_scenes(**options)
    if get_rank() == 0:
        counts = [f"Scenes: {len(run.detections):,}"] * bool(run.detections or not run.tracks)
        counts += [f"Videos: {len(run.tracks):,}"] * bool(run.tracks)
        skipped = f" ({len(run.skipped)} skipped, finished earlier)" if run.skipped else ""
        print(f"{'. '.join(counts)}{skipped}. Objects: {run.counts.total():,}. Results are in {run.folder}")
        run.raise_on_failure()


def _run_val(options: dict[str, Any], as_json: bool) -> None:
    from smalltargets.scoring import format_score
    from ultralytics_aclc.scenes import val_scenes

    with redirect_stdout(sys.stderr):  # Ultralytics logs to standard output
        scores = val_scenes(**options)
    if get_rank() == 0:
        tables = [format_score(scores[key]) for key in ("official", "coco") if key in scores]
        print(json.dumps(scores) if as_json else "\n\n".join([*tables, f"Results are in {scores['folder']}"]))


def _run_adapt(options: dict[str, Any], as_json: bool) -> None:
    with redirect_stdout(sys.stderr):
        from ultralytics_aclc.adapt.command import adapt_model, format_report

        report = adapt_model(**options)
    print(json.dumps(report) if as_json else f"{format_report(report)}\nWrote {options.get('out', 'adapted.pt')}")


if __name__ == "__main__":
    main()

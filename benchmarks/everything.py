"""Runs all benchmarks, or the named ones, and keeps their tables in one Markdown file."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from generated import write_coco_model
from timing import create_parser

from smalltargets.hardware import has_gpu_driver

HERE = Path(__file__).resolve().parent
NAMES = [path.stem for path in sorted(HERE.glob("*.py")) if path.stem not in ("everything", "generated", "timing")]
SPEED_PARTS = ("scenes", "aclc_inference", "aclc_training", "gidnet_speed", "int8", "gidnet_commands")


def main(directory):
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--weights", type=Path, help="a detection model for scenes (default: DATA's COCO YOLO11n)")
    parser.add_argument("--hit-uav", type=Path, help="HIT-UAV's prepared data.yaml, for ACLC's INT8 row")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks.md"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}")
    os.environ["YOLO_OFFLINE"] = "true"
    skipped = {"plots", *SPEED_PARTS, *([] if has_gpu_driver() else ["cuda_paths"])}
    names, failed, options = args.names or [name for name in NAMES if name not in skipped], [], defaultdict(list)
    for name in names:
        if name.startswith("scenes") or name == "speed":
            options[name] += ["--weights", args.weights or write_coco_model(args.data, Path(directory, "coco.pt"))]
        if args.hit_uav and name in ("speed", "int8"):
            options[name] += ["--hit-uav", args.hit_uav]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("a", encoding="utf-8") as report:
        for name in names:
            command = [sys.executable, HERE / f"{name}.py", "--data", args.data, *options[name]]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            tables = "\n".join(line for line in done.stdout.splitlines() if line[:1] in "|" or " cores of " in line)
            for file in (sys.stdout, report):
                print(f"\n## {name}\n{tables}", file=file, flush=True)
            failed += [name] * bool(done.returncode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)

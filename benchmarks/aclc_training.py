"""An epoch of `yolo train` on a quarter of VisDrone-548 with Ultralytics' default settings: batch 16, 640 px, CPU."""

import subprocess
import sys
from pathlib import Path

from timing import Comparison, run_comparisons, run_measured

from smalltargets.hardware import get_core_count

EPOCH = """
import sys, time, torch
from pathlib import Path
from ultralytics import YOLO

model, clock = YOLO(sys.argv[1]), []

def start_clock(trainer):
    torch.set_num_threads(int(sys.argv[2]))  # Ultralytics would leave a core idle for YOLO11n
    clock.append(time.perf_counter())

def stop_clock(trainer):
    Path("seconds").write_text(str(time.perf_counter() - clock[0]))
    sys.exit()

model.add_callback("on_train_epoch_start", start_clock)
model.add_callback("on_train_epoch_end", stop_clock)
model.train(data="visdrone/data.yaml", fraction=0.25, device="cpu", plots=False, project=Path.cwd())
"""


def measure_epoch(name):
    _, peak = run_measured([sys.executable, "-c", EPOCH, f"{name}.yaml", get_core_count()])
    return float(Path("seconds").read_text()), peak


def compare(args):
    prepare = [sys.executable, "-m", "smalltargets", "prepare", "visdrone", args.data / "VisDrone2019-DET-val"]
    subprocess.run([*prepare, "visdrone", "--lists", args.data / "VisDrone-548"], check=True, stdout=sys.stderr)
    peer_seconds, peer_peak = measure_epoch("yolo11n")
    for name in ("aclc", "aclc-p2"):
        seconds, peak = measure_epoch(name)
        yield Comparison(f"`{name}` epoch", "YOLO11n", peer_seconds, seconds, f"{peer_peak:,.0f} and {peak:,.0f} MB")


if __name__ == "__main__":
    run_comparisons(__doc__, compare)

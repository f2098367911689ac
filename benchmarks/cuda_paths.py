"""Checks and times every CUDA path, on generated inputs. `--device cpu` runs the same steps without a GPU."""

import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true")

import numpy as np
import torch
from generated import demo_mosaic, infrared_frame
from timing import create_parser, median_seconds, print_table
from ultralytics.nn.tasks import DetectionModel

from gidnet import Detector
from ultralytics_aclc import SceneDetector
from ultralytics_aclc.compare.measure import measure_latencies

_BATCH_FRAME_COUNT = 256


def check_detector(device, _):
    rng = np.random.default_rng(0)
    frames = [infrared_frame(rng, 512, 640)[0] for _ in range(8)] * (1 if device == "cpu" else _BATCH_FRAME_COUNT // 8)
    detector, reference = Detector(device=device), Detector(device="cpu", precision="fp32", backend="torch")
    for result, frame in zip(detector.detect_batch(frames), frames[:4], strict=False):
        positions = ([(target.x, target.y) for target in each.targets] for each in (result, reference(frame)))
        np.testing.assert_allclose(*positions, atol=0.25)
    deep_frames = [frame.astype(np.uint16) * 4 + 7000 for frame in frames]
    for depth, inputs in (("8-bit", frames), ("14-bit", deep_frames)):
        seconds = median_seconds(lambda inputs=inputs: detector(inputs[0]).targets, 30, 5)
        yield f"`Detector`, one {depth} frame of 640x512, to its targets", f"{1000 * seconds:.2f} ms"
        seconds = median_seconds(lambda inputs=inputs: [each.targets for each in detector.detect_batch(inputs)], 3, 2)
        yield f"`detect_batch`, {depth}", f"{len(inputs) / seconds:,.0f} frames a second"


def check_forward(device, _):
    for batch_size in (1, 32) if device != "cpu" else (1,):
        models = {name: DetectionModel(f"{name}.yaml", nc=10, verbose=False) for name in ("yolo11n", "aclc", "aclc-p2")}
        latencies = measure_latencies(models, 640, torch.device(device), batch_size)
        yield f"Forward at batch {batch_size}", ", ".join(f"{name} {ms:.1f} ms" for name, ms in latencies.items())


def check_scenes(device, _):
    scene = np.tile(demo_mosaic(7, 4, seed=0)[0], (6, 4, 1))[:4096, :5120]
    detector = SceneDetector("aclc-thermal.pt", device=device, imgsz=640, tile=640, fit=True)
    reference = SceneDetector("aclc-thermal.pt", device="cpu", imgsz=640, tile=640, backend="torch", half=False)
    scores = (each.with_conf(0.001)(scene[:640, :640]).boxes.conf[:10] for each in (detector, reference))
    np.testing.assert_allclose(*scores, atol=0.02)
    yield "`SceneDetector`, 5120x4096", f"{median_seconds(partial(detector, scene), 3, 2):.2f} s"


def check_command(arguments, device, directory):
    words = [word.format(device=device, directory=directory) for word in arguments.split()]
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], cwd=directory, check=True, stdout=sys.stderr)
    yield f"`python {arguments.partition(' {')[0]}`", f"ran in {time.perf_counter() - start:.0f} s"


def check_tests(*_):
    path = Path(__file__).resolve().parents[1] / "tests/gidnet/test_cuda.py"
    report = subprocess.run([sys.executable, "-m", "pytest", "-q", path], stdout=subprocess.PIPE, text=True)
    if report.returncode:
        raise AssertionError(report.stdout)
    yield "`test_cuda.py`", report.stdout.splitlines()[-1]


def check_aclc_training(device, directory):
    from ultralytics import YOLO

    options = {"cfg": "aclc-aerial.yaml", "data": "aerial-demo.yaml", "imgsz": 192, "epochs": 15, "plots": False}
    metrics = YOLO("aclc.yaml").train(**options, device=device, project=directory, amp=device != "cpu")
    np.testing.assert_array_less(0.8, metrics.box.map50)
    yield "`yolo train` on the demo", f"mAP50 {100 * metrics.box.map50:.0f}"


_TRAIN = "-m gidnet.train --epochs 1"
_TORCHRUN = f"-m torch.distributed.run --standalone --nproc-per-node {max(torch.cuda.device_count(), 1)}"
CHECKS = {
    "detector": check_detector,
    "forward": check_forward,
    "scenes": check_scenes,
    "tests": check_tests,
    "aclc-training": check_aclc_training,
    "compile": partial(check_command, _TRAIN + " --compile --device {device}"),
    "torchrun": partial(check_command, f"{_TORCHRUN} {_TRAIN} --device {{device}}"),
}

if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"error: device={args.device}, but torch finds no GPU")
    rows, failed = [], []
    for name in args.only:
        try:
            with tempfile.TemporaryDirectory() as directory:
                rows += CHECKS[name](args.device, directory)
        except Exception:  # the other paths are still worth checking
            traceback.print_exc()
            failed.append(name)
    device_name = "the CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print_table([f"On {device_name}", "Result"], [*rows, *((name, "failed") for name in failed)])
    sys.exit(bool(failed))

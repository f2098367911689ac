"""The model card's metrics: the shipped models on the test lists, on unseen cameras, and on synthetic targets."""

import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from timing import create_parser, print_table

from gidnet import Detector
from gidnet.checkpoint import SHIPPED_MODELS
from gidnet.data.datasets import find_dataset
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from gidnet.inference.source_polarity import choose_source_polarities
from gidnet.scoring.box_metrics import BOX_METRICS, BoxCounts
from gidnet.scoring.metrics import Counts, count_image

MASK_SETS = ("SIRST", "IRSTD-1k-256", "NUDT-SIRST")
MASK_KEYS = ("IoU", "nIoU", "Pd", "Fa", "F1")
BOX_SETS = ("Halmstad", "thermal-video", "RoadScene")
VIDEO_STRIDE = 10  # neighbouring frames add time and little evidence
THRESHOLDS = np.arange(1, 100) / 100
TARGET_SIZES = (1, 2, 3, 5, 8, 12, 20, 30, 45, 60)
DEPTHS = {
    "8-bit": lambda frame: frame,
    "14-bit, 7000 + 4x": lambda frame: frame.astype(np.uint16) * 4 + 7000,
    "float from 0 to 1": lambda frame: frame / 255,
}


def format_values(metrics, keys):
    return ["" if metrics[key] is None else f"{metrics[key]:.2f}" for key in keys]


def run_val(directory, *options):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "gidnet.val", "--data", directory, "--json", "--out", out, *options]
        return format_values(json.loads(subprocess.run(command, check=True, capture_output=True).stdout), MASK_KEYS)


def count_boxes(detector, directory):
    splits, counts = find_dataset(directory).splits, BoxCounts()
    for clip in splits.get("test") or splits["train"]:
        for frame in clip.read_frames(VIDEO_STRIDE):
            counts.add_frame(detector(frame.image).candidates, frame.truth)
    return counts


def plot_trade_off(curves, path):
    figure = Figure((11, 3.3), layout="constrained")
    trade, hits, alarms = figure.subplots(1, 3)
    for model in ("gidnet-n", "gidnet-t"):  # gidnet-lite's scores saturate
        clips, street = curves[model, "Halmstad"], curves[model, "RoadScene"]
        (line,) = trade.plot(clips["false_alarms_per_frame"], clips["hit_rate"], label=model)
        default = {key: np.interp(0.5, THRESHOLDS, values) for key, values in clips.items()}
        trade.plot(default["false_alarms_per_frame"], default["hit_rate"], "o", color=line.get_color())
        hits.plot(clips["threshold"], clips["hit_rate"])
        for name, rows, style in (("Halmstad", clips, "-"), ("RoadScene", street, "--")):
            label = f"{model}, {name}"
            alarms.plot(rows["threshold"], rows["false_alarms_per_frame"], style, color=line.get_color(), label=label)
    trade.set(xlabel="false alarms per frame (dot: threshold 0.5)", ylabel="Halmstad hit rate (%)", ylim=(70, 100))
    hits.set(xlabel="threshold", ylabel="Halmstad hit rate (%)", ylim=(70, 100))
    alarms.set(xlabel="threshold", ylabel="false alarms per frame", ylim=(0, 2))
    trade.legend()
    alarms.legend()
    figure.savefig(path, dpi=90)


def score_depths(detector, frames):
    conversions = DEPTHS | {"8-bit at a quarter of the contrast": lambda x: (x / 4 + 96).round().astype(np.uint8)}
    for name, convert in conversions.items():
        each = (count_image(detector(convert(f.image)).probabilities, f.truth, np.array([0.5])) for f in frames)
        yield [name, *(f"{value:.2f}" for value in sum(each, Counts.zero()).compute_metrics().values())]


def count_single_detections(detector):
    """Discs, squares and Gaussian spots of 80 levels, on flat and cloudy backgrounds, at each depth."""
    rng, outcomes = np.random.default_rng(1), []
    for size, shape, is_cloudy in product(TARGET_SIZES, ("disc", "square", "spot"), (False, True)):
        centre_x, centre_y = rng.integers(80, 170, 2) + (size + 1) % 2 / 2
        y, x = np.mgrid[:256, :256] - np.reshape((centre_y, centre_x), (2, 1, 1))
        radius = np.maximum(abs(x), abs(y)) if shape == "square" else np.hypot(x, y)
        profile = 0.5 ** ((2 * radius / size) ** 2) if shape == "spot" else radius <= size / 2
        frame = add_sensor_noise((generate_clouds(rng, 256, 256) if is_cloudy else 70) + 80 * profile, rng)
        for convert in DEPTHS.values():
            offsets = [np.hypot(t.x - centre_x, t.y - centre_y) for t in detector(convert(frame)).targets]
            outcomes.append(len(offsets) == 1 and offsets[0] < 2 + size / 4)
    return f"{sum(outcomes)} of {len(outcomes)}"


def count_swarm_detections(detector):
    rng = np.random.default_rng(1)
    frame = generate_clouds(rng, 512, 640)
    spots = np.array(list(product(range(16, 640, 32), range(25, 512, 50)))) + rng.uniform(-8, 8, (200, 2))
    for x, y in spots:
        add_target(frame, x, y)
    centres = np.array([(t.x, t.y) for t in detector(add_sensor_noise(frame, rng)).targets]).reshape(-1, 1, 2)
    return f"{(np.linalg.norm(centres - spots, axis=2) < 2).any(0).sum()} of {len(spots)}"


def count_correct_polarities(model, clips):
    """As recorded, and with every frame inverted."""
    detector = Detector(model, polarity="auto")
    white_count = list(choose_source_polarities(detector, [clip.source for clip in clips]).values()).count("white-hot")
    inverted = ([255 - frame for frame in clip.source.sample_frames()] for clip in clips)
    black_count = sum(detector.choose_polarity(frames) == "black-hot" for frames in inverted)
    return [f"{count} of {len(clips)}" for count in (white_count, black_count)]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--irstd-512", type=Path, help="IRSTD-1k at its native size")
    parser.add_argument("--plot", type=Path, help="write the trade between hits and false alarms to this image")
    args = parser.parse_args()
    protocols = [(args.data / name, "256", ["--size", "256"]) for name in MASK_SETS]
    protocols += [(directory, "native", []) for directory in (args.data / "SIRST", args.irstd_512) if directory]
    methods = {model: ["--weights", model] for model in SHIPPED_MODELS} | {"Top-Hat": ["--top-hat"]}
    rows = [
        [directory.name, size, method, *run_val(directory, *options, *methods[method])]
        for (directory, size, options), method in product(protocols, methods)
    ]
    print_table(["Test list", "Size", "Method", *MASK_KEYS], rows)

    rows, curves = [], {}
    for name, model in product(BOX_SETS, SHIPPED_MODELS):
        counts = count_boxes(Detector(model, precision="fp32"), args.data / name)
        curves[model, name] = counts.compute_curves(THRESHOLDS) | {"threshold": THRESHOLDS}
        rows.append([name, model, counts.frame_count, *format_values(counts.compute_metrics(0.5), BOX_METRICS)])
    print_table(["Data", "Model", "Frames", *BOX_METRICS], rows)
    if args.plot:
        plot_trade_off(curves, args.plot)
    reference = curves[SHIPPED_MODELS[0], "Halmstad"]
    limit = np.interp(0.5, reference["threshold"], reference["false_alarms_per_frame"])
    rows = [
        [m, f"{c['hit_rate'][c['false_alarms_per_frame'] <= limit].max(initial=0):.2f}"]
        for (m, n), c in curves.items()
        if n == "Halmstad"
    ]
    print_table(["Halmstad", f"Hit rate at {limit:.3f} false alarms a frame"], rows)

    clips = find_dataset(args.data / "Halmstad").splits["test"]
    rows = [
        [
            model,
            count_single_detections(detector),
            count_swarm_detections(detector),
            *count_correct_polarities(model, clips),
        ]
        for model in SHIPPED_MODELS
        for detector in [Detector(model, precision="fp32")]
    ]
    print_table(["Model", "1 to 60 px, found once", "Swarm", "White-hot clips", "Inverted clips"], rows)
    frames = [frame for clip in find_dataset(args.data / "SIRST").splits["test"] for frame in clip.read_frames()]
    print_table(["SIRST's test list, native", *MASK_KEYS], list(score_depths(Detector(precision="fp32"), frames)))


if __name__ == "__main__":
    main()

"""Faint synthetic movers: on Halmstad's test clips, and against the signal-to-noise ratio beside two baselines."""

import zlib
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure
from timing import create_parser, print_table

from gidnet import Detector, VideoDetector
from gidnet.data.datasets import find_dataset
from gidnet.demo import add_target, generate_clouds
from smalltargets.concurrency import get_worker_count, map_concurrently

SIGMA, NOISE, PEAK = 1.1, 2, 8
WARM_UP, MATCH_DISTANCE, FALSE_ALARMS = 30, 3, 0.15
RATIOS = (1, 1.5, 2, 3, 4, 6, 10, 20, 40)
CLIP_COUNT, SIZE = 8, (128, 160)


def add_mover(frames, peak, rng):
    """Each frame with noise and a spot that moves straight at 0.5 to 2 px a frame, and the spot's position."""
    limits = np.array(frames[0].shape[::-1]) - 10
    while True:
        heading = rng.uniform(0, 2 * np.pi)
        step = rng.uniform(0.5, 2) * np.array((np.cos(heading), np.sin(heading)))
        path = rng.uniform(10, limits) + np.arange(len(frames))[:, None] * step
        if ((path[-1] > 10) & (path[-1] < limits)).all():
            break
    for frame, (x, y) in zip(frames, path, strict=True):
        noisy, left, top = frame + NOISE * rng.standard_normal(frame.shape, np.float32), int(x) - 6, int(y) - 6
        add_target(noisy[top : top + 13, left : left + 13], x - left, y - top, SIGMA, peak)
        yield noisy.round().clip(0, 255).astype(np.uint8), np.array((x, y))


def is_hit(targets, position):
    return any(np.hypot(*position - (target.x, target.y)) < MATCH_DISTANCE for target in targets)


def measure_real_clips(detector, directory):
    def measure_clip(clip):
        video_detector, frames = VideoDetector(detector), [frame.image for frame in islice(clip.read_frames(), 120)]
        clip_frames = add_mover(frames, PEAK, np.random.default_rng(zlib.crc32(clip.name.encode())))
        return np.mean([is_hit(video_detector(frame).values(), position) for frame, position in clip_frames][WARM_UP:])

    rates = np.array(list(map_concurrently(measure_clip, find_dataset(directory).splits["test"], get_worker_count())))
    header = ["Clips", "Frames in which the spot is tracked", "Clips above 70%", "Clips under 10%"]
    print_table(header, [[len(rates), f"{rates.mean():.1%}", (rates > 0.7).sum(), (rates < 0.1).sum()]])


def compute_responses(frames):
    """Of each baseline, after the matched filter. The camera stands still, which favours differencing."""
    smoothed = np.array([cv2.GaussianBlur(frame.astype(np.float32), (5, 5), SIGMA) for frame in frames])
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))
    return {
        "Frame differencing": (smoothed - np.roll(smoothed, 1, 0))[WARM_UP:],
        "Top-Hat": np.array([cv2.morphologyEx(frame, cv2.MORPH_TOPHAT, disc) for frame in smoothed[WARM_UP:]]),
    }


def find_peaks(response):
    y, x = np.nonzero(response == cv2.dilate(response, np.ones((5, 5), np.uint8)))
    return np.column_stack([x, y]), response[y, x]


def generate_clip(ratio, seed):
    rng = np.random.default_rng(seed)
    return zip(*add_mover([generate_clouds(rng, *SIZE)] * 2 * WARM_UP, ratio * NOISE, rng), strict=True)


def measure_ratios(detector):
    """The baselines' thresholds give `FALSE_ALARMS` a frame on clips without a spot."""
    empty = [compute_responses(next(generate_clip(0, seed))) for seed in range(100, 100 + CLIP_COUNT)]
    allowed = int(FALSE_ALARMS * CLIP_COUNT * WARM_UP)
    thresholds = {
        name: np.sort(np.concatenate([find_peaks(each)[1] for clip in empty for each in clip[name]]))[-allowed]
        for name in empty[0]
    }

    def measure_clip(ratio, seed):
        (frames, path), video_detector = generate_clip(ratio, seed), VideoDetector(detector)
        tracks = [video_detector(frame).values() for frame in frames][WARM_UP:]
        hits = {
            "GIDNet, several frames": list(map(is_hit, tracks, path[WARM_UP:], strict=True)),
            "GIDNet, one frame": list(
                map(is_hit, (detector(each).targets for each in frames[WARM_UP:]), path[WARM_UP:], strict=True)
            ),
        }
        for name, responses in compute_responses(frames).items():
            hits[name] = [
                (values[np.hypot(*(points - position).T) < MATCH_DISTANCE] > thresholds[name]).any()
                for (points, values), position in zip(map(find_peaks, responses), path[WARM_UP:], strict=True)
            ]
        return {name: 100 * np.mean(values) for name, values in hits.items()}

    cases = [(ratio, seed) for ratio in RATIOS for seed in range(CLIP_COUNT)]
    clips = list(map_concurrently(lambda case: measure_clip(*case), cases, get_worker_count()))
    return {name: np.reshape([clip[name] for clip in clips], (-1, CLIP_COUNT)).mean(1) for name in clips[0]}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--weights", default="gidnet-n")
    parser.add_argument("--plot", type=Path, help="write the curves to this image")
    args = parser.parse_args()
    detector = Detector(args.weights, streams=get_worker_count())
    rates = measure_ratios(detector)
    print_table(["Peak over noise", *map(str, RATIOS)], [[name, *values.round()] for name, values in rates.items()])
    if args.plot:
        axes = (figure := Figure((6, 3.4), layout="constrained")).subplots()
        for name, values in rates.items():
            axes.semilogx(RATIOS, values, ".-", label=name)
        axes.set_xticks(RATIOS, list(map(str, RATIOS)))
        axes.set(xlabel="peak over the noise's deviation", ylabel="detection rate (%)", title="Synthetic moving spots")
        axes.legend()
        figure.savefig(args.plot, dpi=90)
    measure_real_clips(detector, args.data / "Halmstad")


if __name__ == "__main__":
    main()

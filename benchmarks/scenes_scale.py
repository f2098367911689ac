"""Merging 200,000 detections and, given --weights, the memory that a 40,000x40,000 GeoTIFF takes."""

import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from timing import create_parser, median_seconds, print_table, run_measured

from smalltargets.objects import Objects, to_corners
from smalltargets.overlap import find_touching_pairs
from smalltargets.windows import compute_window_grid
from ultralytics_aclc.scenes.merge import merge_windows

SIDE = 40_000


def scatter_detections(count, oriented):
    """What each 640 px tile sees of objects strewn about 100 to a tile: `count` detections in all."""
    rng = np.random.default_rng(0)
    side = int(np.sqrt(count / 100) * 512)
    total = count * 6 // 10
    shapes = np.column_stack([rng.uniform(0, side, (total, 2)), rng.uniform(8, 50, (total, 2)), rng.random(total) * 3])
    truth = Objects(to_corners(shapes), rng.integers(0, 3, total))
    windows = compute_window_grid(side, side, 640, 128)
    owners, rows = find_touching_pairs(windows.astype(float), truth.xyxy)
    detections = truth[rows[:count]]
    coords = (
        detections.coords
        if oriented
        else detections.xyxy.clip(*(windows[owners[:count]][:, k] for k in ([0, 1] * 2, [2, 3] * 2)))
    )
    detections = Objects(
        coords + rng.normal(0, 0.3, (len(detections), 1)), detections.classes, rng.uniform(0.3, 1, len(detections))
    )
    assert len(detections) == count
    ends = np.searchsorted(owners[:count], np.arange(len(windows) + 1))
    return [detections[start:end] for start, end in pairwise(ends)], windows, (side, side)


def write_scene(path, image, tiled, swath):
    """Four 16-bit bands. A diagonal swath repeats the image; the rest is no-data."""
    import rasterio

    planes = np.dstack([image[..., ::-1], image[..., 1]]).transpose(2, 0, 1).astype(np.uint16) * 2 + 7000
    data = np.tile(planes[:, :512], -(-swath // planes.shape[2]))[..., :swath]
    profile = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.3, 0, 500000, 0, -0.3, 5e6), "nodata": 0}
    profile |= {"dtype": "uint16", "tiled": tiled, "compress": "zstd", "zstd_level": 1, "bigtiff": "yes"}
    with rasterio.open(path, "w", "GTiff", SIDE, SIDE, 4, **profile) as file:
        for top in range(0, SIDE, 512):
            left, rows = top * (SIDE - swath) // SIDE, min(512, SIDE - top)
            file.write(data[:, :rows], window=((top, top + rows), (left, left + swath)))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--weights", type=Path, help="a trained detection model")
    parser.add_argument("--swath", type=int, default=10_000, help="how many pixels of each row hold data")
    parser.add_argument("--layout", nargs="+", default=["tiles", "strips"], choices=["tiles", "strips"])
    args = parser.parse_args()
    if args.weights:
        image = cv2.imread(str(min((args.data / "VisDrone2019-DET-val/images").iterdir())))
        rows = []
        for layout in args.layout:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory) / "scene.tif"
                write_scene(path, image, layout == "tiles", args.swath)
                options = [
                    f"model={args.weights}",
                    f"source={path}",
                    f"project={directory}",
                    "name=out",
                    "progress=False",
                ]
                options += ["tile=640", "imgsz=640", "fit=True"]
                seconds, peak = run_measured([sys.executable, "-m", "ultralytics_aclc.cli", "predict", *options])
                objects = json.loads(Path(directory, "out/run.json").read_text())["scenes"]["scene"]["objects"]
                rows.append([layout, f"{objects:,}", f"{seconds:.0f}", f"{peak:.0f}"])
        print_table(["GeoTIFF in", "Objects", "Seconds", "Peak MB"], rows)
    rows = []
    for count in (20_000, 200_000):
        jobs = [scatter_detections(count, oriented) for oriented in (False, True)]
        rows.append(
            [f"{count:,}", *(f"{median_seconds(lambda job=job: merge_windows(*job), 3, 0):.2f}" for job in jobs)]
        )
    print_table(["Detections merged", "Upright, seconds", "Oriented, seconds"], rows)


if __name__ == "__main__":
    main()

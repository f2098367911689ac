"""Preparing COCO labels and tracking in 4K video against SAHI, and the memory of preparing a 40,000x40,000 raster."""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from scenes import OVERLAP, TILE, copy_at_tile_size
from scenes_scale import SIDE, write_scene
from timing import create_parser, print_table, run_measured

from smalltargets.datasets import open_split
from smalltargets.formats.coco import write_annotations
from smalltargets.io.video_sink import VideoSink

PREPARE = [sys.executable, "-m", "smalltargets", "prepare"]
QUIET = {"stderr": subprocess.DEVNULL}
SLICE_COCO = f"""
import sys
from sahi.slicing import slice_coco
slice_coco(sys.argv[1], sys.argv[2], "tiles", sys.argv[3], False, {TILE}, {TILE}, {OVERLAP}, {OVERLAP}, out_ext=".jpg")
"""


def compare_preparation(data, directory):
    rows = []
    for label, source, count in (
        ("VisDrone", "VisDrone2019-DET-val", 20),
        ("VisDrone", "VisDrone2019-DET-val", 548),
        ("DOTA", "DOTA/train", 7),
    ):
        split, root = open_split(data / source), directory / f"{label}{count}"
        split.scenes = split.scenes[:: len(split.scenes) // count][:count]
        write_annotations(root / "in/labels.json", split)
        for scene in split.scenes:
            scene.image.copy_into(root / "in")
        peer = run_measured(
            [sys.executable, "-c", SLICE_COCO, root / "in/labels.json", root / "in", root / "a"], **QUIET
        )
        ours = run_measured([*PREPARE, "coco", root / "in", root / "b", "--tile", TILE, "--overlap", OVERLAP], **QUIET)
        tile_counts = (len(list(root.glob(pattern))) for pattern in ("a/*.jpg", "b/images/*/*.jpg"))
        seconds = f"{peer[0]:.1f} / {ours[0]:.1f} = {peer[0] / ours[0]:.1f}x"
        rows.append([f"{count} of {label}", "{} / {}".format(*tile_counts), seconds, f"{peer[1]:.0f} / {ours[1]:.0f}"])
    print_table(["Images", "Tiles, SAHI / ours", "Seconds", "Peak MB"], rows)


def time_video(tool, weights, path):
    """Seconds for each frame, with the imports done and the model's conversion cached."""
    frame_count = int(cv2.VideoCapture(path).get(cv2.CAP_PROP_FRAME_COUNT))
    if tool != "sahi":
        from ultralytics_aclc import predict_scenes

        predict_scenes(weights, path, project=Path(path).parent, max_frames=1)
        start = time.perf_counter()
        predict_scenes(weights, path, project=Path(path).parent, **{"refresh": 0} if tool == "every tile" else {})
    else:
        from sahi import AutoDetectionModel
        from sahi.predict import get_sliced_prediction

        model = AutoDetectionModel.from_pretrained("ultralytics", weights, confidence_threshold=0.25, device="cpu")
        model.perform_inference(np.zeros((TILE, TILE, 3), np.uint8))
        start, video = time.perf_counter(), cv2.VideoCapture(path)
        for _ in range(frame_count := min(frame_count, 8)):  # each takes as long as the last
            get_sliced_prediction(cv2.cvtColor(video.read()[1], cv2.COLOR_BGR2RGB), model, TILE, TILE, verbose=0)
    return (time.perf_counter() - start) / frame_count


def compare_video(data, weights, directory):
    copy_at_tile_size(weights, weights := directory / "model.pt")
    paths = islice(sorted((data / "VisDrone2019-DET-val/images").iterdir()), 0, None, 40)
    cells = [cv2.resize(cv2.imread(str(path)), (1360, 765)) for path in paths]
    ground, rows = np.vstack([np.hstack(cells[row:12:3]) for row in range(3)]), []
    for width, height, frame_count in ((1920, 1080, 48), (3840, 2160, 48)):
        with VideoSink(path := directory / f"{width}.mp4", 30) as video:
            for index in range(frame_count):
                video.write(ground[:height, 4 * index : 4 * index + width].copy(), index / 30)
        jobs = (
            [sys.executable, __file__, "--job", json.dumps([tool, str(weights), str(path)])]
            for tool in ("sahi", "default", "every tile")
        )
        peer, *ours = (float(subprocess.check_output(job, **QUIET).split()[-1]) for job in jobs)
        rows.append([f"{width}x{height}", f"{peer:.2f}", *(f"{each:.2f} = {peer / each:.1f}x" for each in ours)])
    print_table(["Video", "SAHI, seconds a frame", "Ours", "With refresh=0"], rows)


def measure_raster(data, directory):
    import pyogrio.raw
    import shapely

    (source := directory / "survey").mkdir()
    image = cv2.imread(str(min((data / "VisDrone2019-DET-val/images").iterdir())))
    write_scene(source / "scene.tif", image, True, swath := SIDE // 4)
    along, across = np.random.default_rng(0).random((2, 50_000))
    x, y = 500_000 + 0.3 * (along * (SIDE - swath) + across * swath), 5e6 - 0.3 * along * SIDE
    geometries, classes = shapely.to_wkb(shapely.box(x, y, x + 4, y + 4)), np.full(len(x), "car", object)
    pyogrio.raw.write(
        source / "labels.gpkg", geometries, [classes], ["class"], crs="EPSG:32631", geometry_type="Polygon"
    )
    seconds, peak = run_measured([*PREPARE, "vector", source, directory / "tiles"], **QUIET)
    counts = json.loads((directory / "tiles/summary.json").read_text())["counts"].values()
    row = [sum(each[key] for each in counts) for key in ("objects", "tiles")]
    print_table(["Objects", "Tiles", "Seconds", "Peak MB"], [[*row, f"{seconds:.0f}", f"{peak:.0f}"]])


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--weights", type=Path, help="a detection model, for the video")
    parser.add_argument("--parts", nargs="+", default=(parts := ["prepare", "video", "raster"]), choices=parts)
    parser.add_argument("--job", help="internal: time one tool")
    args = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"
    if args.job:
        return print(time_video(*json.loads(args.job)))
    with tempfile.TemporaryDirectory() as name:
        if "prepare" in args.parts:
            compare_preparation(args.data, Path(name))
        if "video" in args.parts and args.weights:
            compare_video(args.data, args.weights, Path(name))
        if "raster" in args.parts:
            measure_raster(args.data, Path(name))


if __name__ == "__main__":
    main()

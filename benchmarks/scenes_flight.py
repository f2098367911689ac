"""Counts and identities on simulated survey flights over real labelled scenes.

The camera flies back and forth over a VisDrone image, yawing and changing height, and its video goes through
`predict_scenes`. Counts are compared with the same model's on the whole image, and tracks with the labels.
"""

import tempfile
from pathlib import Path

import cv2
import numpy as np
from timing import create_parser, print_table

from smalltargets.datasets import open_split
from smalltargets.formats import mot
from smalltargets.io.images import read_image
from smalltargets.io.video_sink import VideoSink
from smalltargets.scoring.tracks import score_track_files
from ultralytics_aclc import SceneDetector, predict_scenes

FRAME_SIZE, PIXELS_PER_FRAME, SIDE_OVERLAP, MARGIN = np.array([640, 384]), 16, 0.35, 24


def generate_views(scene_size):
    """The 2x3 map from the scene to each frame."""
    low, high = FRAME_SIZE / 2 - MARGIN, scene_size - FRAME_SIZE / 2 + MARGIN
    leg_count = int(np.ceil((high[1] - low[1]) / (FRAME_SIZE[1] * (1 - SIDE_OVERLAP)))) + 1
    legs = enumerate(np.linspace(low[1], high[1], leg_count))
    waypoints = np.array([(x, y) for index, y in legs for x in (low[0], high[0])[:: -1 if index % 2 else 1]])
    distances = np.r_[0, np.linalg.norm(np.diff(waypoints, axis=0), axis=1).cumsum()]
    for index, distance in enumerate(np.arange(0, distances[-1], PIXELS_PER_FRAME)):
        centre = [np.interp(distance, distances, axis) for axis in waypoints.T]
        view = cv2.getRotationMatrix2D(centre, 3 * np.sin(index / 9), 1 + 0.03 * np.sin(index / 14))
        view[:, 2] += FRAME_SIZE / 2 - centre
        yield view


def write_flight(scene, video_path, truth_path):
    image, objects, rows = read_image(scene.image), scene.objects[~scene.objects.ignored], []
    with VideoSink(video_path, 10) as video:
        for index, view in enumerate(generate_views(np.array(scene.size))):
            video.write(
                cv2.warpAffine(image, view, FRAME_SIZE.tolist(), None, cv2.INTER_CUBIC, 0, (114,) * 3), index / 10
            )
            moved = objects.with_coords(objects.corners @ view[:, :2].T + view[:, 2])
            visible = moved.with_coords(moved.xyxy.clip(0, np.tile(FRAME_SIZE, 2)))
            shown = np.flatnonzero(visible.areas > 0.5 * moved.areas)
            rows += [mot.format_row(index + 1, row + 1, visible.xyxy[row], 1) for row in shown]
    truth_path.write_text("".join(rows))


def choose_scenes(data, split, count):
    listed = set((data / f"VisDrone-548/{split}.txt").read_text().split())
    scenes = [scene for scene in open_split(data / "VisDrone2019-DET-val").scenes if scene.name in listed]
    return scenes[:: len(scenes) // count][:count]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="a 640 px model that finds cars and people")
    parser.add_argument("--split", default="val", help="of VisDrone-548")
    parser.add_argument("--scenes", type=int, default=8)
    args = parser.parse_args()
    detector, rows = SceneDetector(args.weights, coarse=False, fit=False), []
    with tempfile.TemporaryDirectory() as name:
        for scene in choose_scenes(args.data, args.split, args.scenes):
            write_flight(scene, video := Path(name, "flight.mp4"), truth := Path(name, "flight.txt"))
            run = predict_scenes(args.weights, video, project=name, name=scene.name, formats="", progress=False)
            score = score_track_files(truth, run.folder / "tracks/flight.txt", None, "error")
            whole = len(detector.detect(detector.open(scene.image)))
            rows.append([scene.name[:13], whole, run.counts.total(), score["identity_switches"]])
    rows.append(["All", *np.sum([row[1:] for row in rows], 0)])
    header = ["Scene", "Objects in the whole scene", "Counted in the video", "Identity switches", "Count error"]
    print_table(header, [[*row, f"{row[2] / max(row[1], 1) - 1:+.1%}"] for row in rows])


if __name__ == "__main__":
    main()

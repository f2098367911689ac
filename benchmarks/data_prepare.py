"""DOTA preparation against Ultralytics' converter and splitter: 1024 px tiles, 200 px overlap, JPEG quality 95."""

import contextlib
import io
import shutil
import sys
import tempfile
import time
from pathlib import Path

from timing import create_parser, print_table, run_measured

SPLITS = ("train", "val")


def repeat_scenes(dota, directory, copies, as_png):
    """Lay the scenes out `copies` times, as published for us and as Ultralytics wants them."""
    import cv2

    for split in SPLITS:
        directories = {
            "images": (directory / "ours" / split / "images", directory / "peer" / "images" / split),
            "labels": (directory / "ours" / split / "labelTxt", directory / "peer" / "labels" / f"{split}_original"),
        }
        for image in sorted((dota / split / "images").iterdir()):
            label = dota / split / "labelTxt" / f"{image.stem}.txt"
            if as_png and image.suffix != ".png":
                cv2.imwrite(converted := directory / f"{image.stem}.png", cv2.imread(image))
                image = converted
            for file, kind in ((image, "images"), (label, "labels")):
                for directory in directories[kind]:
                    directory.mkdir(parents=True, exist_ok=True)
                    for copy in range(copies):
                        (directory / f"{file.stem}-{copy}{file.suffix}").symlink_to(file.resolve())


def time_ours(directory):
    command = [sys.executable, "-m", "smalltargets", "prepare", "dota", directory / "ours", directory / "out"]
    seconds, megabytes = run_measured(command)
    return seconds, megabytes, count_and_remove(directory / "out")


def time_peer(directory):
    """In this process, so that the seconds Ultralytics takes to import are not counted."""
    from ultralytics.data.converter import convert_dota_to_yolo_obb
    from ultralytics.data.split_dota import split_trainval

    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        convert_dota_to_yolo_obb(str(directory / "peer"))
        split_trainval(str(directory / "peer"), str(directory / "out"))
    return time.perf_counter() - start, count_and_remove(directory / "out")


def count_and_remove(out):
    labels = sum(len(path.read_text().splitlines()) for path in out.glob("labels/*/*.txt"))
    counts = f"{len(list(out.glob('images/*/*')))}, {labels}"
    shutil.rmtree(out)
    return counts


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--copies", type=int, default=20, help="times that each scene is repeated")
    args = parser.parse_args()
    cases = {
        "as stored": (args.copies, False),
        "all PNG": (args.copies, True),
        "as stored, a tenth": (max(args.copies // 10, 1), False),
    }
    with tempfile.TemporaryDirectory() as scratch:
        directories = {name: Path(scratch) / str(index) for index, name in enumerate(cases)}
        for name, directory in directories.items():
            directory.mkdir()
            repeat_scenes(args.data / "DOTA", directory, *cases[name])
        rows = []
        for name, directory in directories.items():
            (seconds, megabytes, counts), (peer_seconds, peer_counts) = time_ours(directory), time_peer(directory)
            scenes = f"{len(list(directory.glob('ours/*/images/*')))} {name}"
            times = f"{peer_seconds:.1f}", f"{seconds:.1f}", f"{peer_seconds / seconds:.2f}x"
            rows.append((scenes, *times, f"{megabytes:.0f}", peer_counts, counts))
    header = "Scenes", "Ultralytics (s)", "Ours (s)", "Ratio", "Our peak (MB)", "Its tiles, labels", "Our tiles, labels"
    print_table(header, rows)


if __name__ == "__main__":
    main()

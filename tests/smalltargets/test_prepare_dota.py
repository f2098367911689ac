import csv
import shutil

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image

from smalltargets.datasets import open_split
from smalltargets.formats import dota, yolo
from smalltargets.io.images import read_image_size
from smalltargets.objects import Objects
from smalltargets.prepare.clipping import clip_to_windows
from smalltargets.windows import compute_window_grid

SMALL_TILES = "--tile", 128, "--overlap", 32


def tiles_of(out):
    with (out / "tiles.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("oriented", [True, False])
@pytest.mark.parametrize("min_visible", [0, 0.7])
def test_clipping_against_shapely(oriented, min_visible):
    rng = np.random.default_rng(0)
    rectangles = [(rng.uniform(0, 300, 2), rng.uniform(3, 90, 2), rng.uniform(0, 180)) for _ in range(150)]
    objects = Objects([cv2.boxPoints(rectangle) for rectangle in rectangles], np.zeros(150))
    shapes = shapely.intersection(shapely.polygons(objects.corners), shapely.box(0, 0, 300, 300))
    windows = compute_window_grid(300, 300, 128, 32)
    shown = clip_to_windows(objects, windows, (300, 300), min_visible, oriented)
    for window, (rows, parts) in zip(windows, shown, strict=True):
        visible = shapely.intersection(shapes, shapely.box(*window))
        fraction = shapely.area(visible) / shapely.area(shapes)
        assert rows.tolist() == np.flatnonzero((fraction > 0) & (fraction >= min_visible)).tolist()
        assert parts.coords.min() >= 0 and parts.coords.max() <= 128
        if oriented:
            labels = shapely.polygons(parts.corners + window[:2])
            assert shapely.area(shapely.difference(labels, visible[rows])).max() < 1e-6
            assert (shapely.area(labels) / shapely.area(visible[rows])).min() > 0.6
        else:
            assert parts.coords + np.tile(window[:2], 2) == pytest.approx(shapely.bounds(visible[rows]))


@pytest.mark.parametrize("labels", ["oriented", "horizontal"])
def test_tiles_trace_back_to_their_scene(dota_source, tmp_path, run, labels):
    out = tmp_path / "out"
    run("prepare", "dota", dota_source, out, *SMALL_TILES, "--scales", "0.5,1,2", "--png", "--labels", labels)
    scene = open_split(out / "data.yaml").scenes[0]
    pixels, seen = cv2.imread(scene.image), set()
    for tile in (tile for tile in tiles_of(out) if tile["scene"] == scene.name):
        image, scale = out / "images/val" / tile["tile"], float(tile["scale"])
        left, top, right, bottom = (int(tile[edge]) for edge in ("left", "top", "right", "bottom"))
        assert read_image_size(image) == ((right - left) * scale, (bottom - top) * scale)
        assert scale != 1 or (cv2.imread(image) == pixels[top:bottom, left:right]).all()
        detections = yolo.read_labels(yolo.get_label_path(image), read_image_size(image), 15)
        raw = dota.read_labels(out / "labelTxt/val" / f"{image.stem}.txt")
        assert raw.difficult.tolist() == (detections.classes == 0).tolist()
        for box, number in zip(detections.xyxy / scale + (left, top) * 2, detections.classes, strict=True):
            assert detections.oriented == (labels == "oriented")
            if np.allclose(box, scene.objects.xyxy[scene.objects.classes == number], atol=0.01):
                seen.add((scale, number))
    assert len(seen) == 6  # both objects, whole, at each scale


def test_ultralytics_rejects_no_real_tile(shared, tmp_path, run):
    from ultralytics.data.utils import verify_image_label

    summary = run("prepare", "dota", shared / "data/DOTA", out := tmp_path / "out")
    assert list(summary["left_out"].values()) == [2]
    assert (out / "left-out.csv").read_text().count("P0018,object too large") == 2
    for image in out.glob("images/*/*"):
        *_, corrupt, message = verify_image_label(
            (str(image), str(yolo.get_label_path(image)), "", False, 15, 0, 0, False)
        )
        assert (corrupt, message) == (0, "")


def test_overhanging_and_oversized_objects(write_file, create_image, tmp_path, run):
    write_file("val/images/a.png", create_image(400, 128))
    rows = ["31 10 131 10 131 30 31 30 ship", "0 40 400 40 400 99 0 99 harbor", "500 0 510 0 510 9 500 9 ship"]
    write_file("val/labelTxt/a.txt", "\n".join(rows))
    summary = run("prepare", "dota", tmp_path / "val", out := tmp_path / "out", *SMALL_TILES)
    assert summary["left_out"] == {"outside the image": 1, "object too large for any tile (see --scales)": 1}
    assert dota.read_labels(out / "labelTxt/val/a__128__0___0.txt").coords.tolist() == [
        [31, 10, 128, 10, 128, 30, 31, 30]
    ]


@pytest.mark.parametrize("suffix", [".jpg", ".PNG", ".tif"])
def test_any_image_format_gives_the_same_labels(dota_source, tmp_path, write_file, run, read_contents, suffix):
    run("prepare", "dota", dota_source, tmp_path / "a", *SMALL_TILES)
    for image in list(dota_source.rglob("*.png")):
        pixels = cv2.imread(image)
        image.unlink()
        write_file(image.with_suffix(suffix), pixels)
    run("prepare", "dota", dota_source, tmp_path / "b", *SMALL_TILES)
    assert read_contents(tmp_path / "a/labels") == read_contents(tmp_path / "b/labels") != {}


def test_rotated_and_deep_scenes(write_file, create_image, tmp_path, run):
    write_file("test/images/deep.png", np.linspace(7000, 7400, 64 * 64).astype(np.uint16).reshape(64, 64))
    plain = write_file("test/images/plain.jpg", create_image())
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(tmp_path / "test/images/turned.jpg", exif=exif)
    run("prepare", "dota", tmp_path / "test", out := tmp_path / "out", "--png")
    deep, same, turned = map(cv2.imread, sorted((out / "images/test").iterdir()))
    assert (deep.min(), deep.max(), turned.shape) == (0, 255, (60, 40, 3))
    assert (same == cv2.imread(plain)).all()
    assert not (out / "labels").exists()


def test_fraction_of_empty_tiles_applies_to_training_only(dota_source, tmp_path, run):
    def empty(fraction):
        options = "--tile", 48, "--overlap", 0.5, "--empty", fraction
        summary = run("prepare", "dota", dota_source, tmp_path / str(fraction), *options)
        return [counts["tiles without labels"] for counts in summary["counts"].values()], summary["left_out"]

    (train, val), _ = empty(1)
    assert empty(0) == ([0, val], {"empty tile": train})
    assert empty(0.25)[0][0] == pytest.approx(train / 4, rel=0.4)


def test_the_full_download(write_file, create_image, tmp_path, run, get_failure):
    def zipped(name, files):
        for file, content in files.items():
            write_file(f"stage/{file}", content)
        shutil.make_archive(str(tmp_path / "DOTA" / name), "zip", tmp_path / "stage")
        shutil.rmtree(tmp_path / "stage")

    ship, crane = "1 1 9 1 9 9 1 9 ship 0\n", "11 1 19 1 19 9 11 9 container-crane 0\n"
    zipped("train/images/part1", {"images/P1.png": create_image()})
    zipped("train/images/part2", {"images/P2.png": create_image()})
    zipped("train/labelTxt-v1.0/labelTxt", {"P1.txt": ship, "P2.txt": ship})
    zipped("train/labelTxt-v1.0/Train_Task2_gt", {"trainset_reclabelTxt/P1.txt": ship * 2})
    zipped("train/labelTxt-v1.5/DOTA-v1.5_train", {"P1.txt": ship + crane, "P2.txt": ship})
    zipped("train/labelTxt-v1.5/DOTA-v1.5_train_hbb", {"P1.txt": crane})
    zipped("test/images/part1", {"images/P9.png": create_image()})
    assert "--version" in get_failure("prepare", "dota", tmp_path / "DOTA", tmp_path / "1.0")
    for version, objects, classes in (("1.0", 2, 15), ("1.5", 3, 16)):
        summary = run("prepare", "dota", tmp_path / "DOTA", tmp_path / version, "--version", version)
        assert (summary["counts"]["train"]["objects"], summary["left_out"]) == (objects, {})
        assert len(open_split(tmp_path / version, "train").names) == classes
        assert open_split(tmp_path / version, "test").scenes[0].objects is None


def test_own_classes_and_labels_outside_the_split_directories(write_file, create_image, tmp_path, run):
    for split in ("train", "val"):
        write_file(f"set/images/{split}/{split}1.png", create_image())
        write_file(f"set/labelTxt/{split}1.txt", "1 1 9 1 9 9 1 9 whale 0")
    summary = run("prepare", "dota", tmp_path / "set", tmp_path / "out", "--classes", "no: yes,whale")
    assert summary["objects_by_class"]["val"] == {"no: yes": 0, "whale": 1}
    assert open_split(tmp_path / "out").names == ("no: yes", "whale")


@pytest.mark.parametrize(
    "option",
    [("--tile", 0), ("--overlap", 1024), ("--scales", 0), ("--empty", 2), ("--min-visible", "nan"), ("--workers", 0)],
)
def test_bad_options(dota_source, tmp_path, get_failure, option):
    assert option[0] in get_failure("prepare", "dota", dota_source, tmp_path / "out", *option)

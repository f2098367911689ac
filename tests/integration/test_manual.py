"""The manual's commands and Python examples, as written but for their budgets, with the network shut."""

import csv
import importlib
import json
import re
import shlex
import socket
import zipfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import torch
from rasterio.warp import transform_geom

from smalltargets.io.images import read_image

ROOT = Path(__file__).resolve().parents[2]
MAINS = {
    "smalltargets": "smalltargets.cli",
    "aclc": "ultralytics_aclc.cli",
    "ultralytics_aclc.compare": "ultralytics_aclc.compare.__main__",
}
ONE_SMALL_EPOCH = ["epochs=1", "imgsz=64", "batch=4", "workers=0", "plots=False"]
NOT_RUN = re.compile(r"\./run|pip |gidnet[. ]predict 0|DATA\.yaml|aerial-demo")  # installs, a camera, or tested apart


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    calls = []

    def refuse(*args, **_):
        calls.append(args)
        raise OSError("this test allows no network call")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not calls


def run_command(line, training=ONE_SMALL_EPOCH):
    words = [word.replace("$PWD", str(Path.cwd())) for word in shlex.split(line, comments=True)]
    program, *words = words[2:] if words[0] == "python" else words
    if program == "gidnet":
        program = f"gidnet.{words.pop(0)}"
    if program == "yolo":
        from ultralytics.cfg import entrypoint

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ultralytics.cfg.ARGV", ["yolo", *words, *training * (words[0] == "train")])
            entrypoint()
        return
    if program == "gidnet.train":
        budget = words.index("--minutes") if "--minutes" in words else len(words)
        words[budget : budget + 2] = "--epochs", "1", "--set", "size=64", "crops=[64]", "synthetic_frames=8"
    words += ONE_SMALL_EPOCH if program.endswith("compare") else []
    importlib.import_module(MAINS.get(program, program)).main(words)


def follow(page, training=ONE_SMALL_EPOCH, additions=()):
    frame = read_image(Path("frames/scene_000.png"))
    blocks = re.findall(r"^```(bash|python)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, {"frame": frame, "video": [frame] * 4})
            continue
        for line in code.splitlines():
            if line and not NOT_RUN.search(line):
                run_command(" ".join([line, *(words for key, words in additions if key in line)]), training)


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "runs/scenes/*/geojson/scene.geojson"),
        ("docs/data.md", "data/sirst/data.yaml"),
        ("docs/scoring.md", "task1.zip"),
        ("docs/scenes.md", "runs/scenes/val-*/scores.json"),
        ("docs/gidnet-predict.md", "model.onnx"),
        ("docs/gidnet-video.md", "watch/tracks/flight.txt"),
        ("docs/gidnet-train.md", "runs/gidnet/val*/curves.png"),
    ],
)
def test_a_pages_examples_run(directory, page, result):
    follow(page)
    assert list(directory.glob(result))


def test_the_papers_guide_gives_scores_and_a_submission(directory):
    follow("docs/papers.md", additions=[("aclc val", "backend=torch"), ("aclc predict", "backend=torch")])
    assert list(directory.glob("runs/gidnet/val*/score.json"))
    assert "yolo11n+cafgm" in Path("runs/compare/table.md").read_text()
    assert len(zipfile.ZipFile("runs/scenes/dota-test/dota.zip").namelist()) == 15


def test_the_yolo_guide_gives_two_models_and_a_map(directory):
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel("yolo11n.yaml", nc=3, verbose=False).eval()
    torch.save({"model": network, "train_args": {"imgsz": 64, "task": "detect"}}, "best.pt")
    follow("docs/yolo-project.md", additions=[("adapt model", "minutes=0.02")])
    for path in ("adapted.pt", "runs/mine/weights/best.pt"):
        model = YOLO(path).model
        assert model.yaml["inner_ciou"] == 1.15 and [type(layer).__name__ for layer in model.model].count("CAFGM") == 4
    assert json.loads(Path("runs/scenes/map/geojson/scene.geojson").read_text())["type"] == "FeatureCollection"


def test_the_camera_guide_tracks_the_target(directory):
    follow("docs/thermal-camera.md")
    assert Path("gidnet-t-int8.xml").is_file()
    with Path("runs/flight/targets.csv").open(encoding="utf-8") as file:
        on_path = [row for row in csv.DictReader(file) if abs(float(row["x"]) - 19 - int(row["frame"])) < 2]
    assert len(on_path) > 50


def write_polygons(path, pixel_boxes, transform, field, values):
    polygons = [
        shapely.box(*transform @ (left, bottom), *transform @ (right, top)) for left, top, right, bottom in pixel_boxes
    ]
    lonlat = [shapely.geometry.shape(transform_geom("EPSG:32633", "EPSG:4326", each)) for each in polygons]
    pyogrio.raw.write(
        path, shapely.to_wkb(lonlat), [np.array(values, object)], [field], crs="EPSG:4326", geometry_type="Polygon"
    )


def test_the_survey_guide_gives_a_model_a_map_and_a_video(directory):
    from ultralytics import YOLO

    from ultralytics_aclc import SceneDetector

    follow_survey_guide(epoch_count=1)
    assert Path("runs/scenes/map/zones.csv").is_file() and Path("runs/scenes/flight/previews/flight.mp4").is_file()
    export = YOLO(weights := "runs/survey/weights/best.pt").export(format="torchscript")
    assert SceneDetector(export).tile == 128 and SceneDetector(weights, imgsz=128, backend="torch").tile == 256


def follow_survey_guide(epoch_count):
    """Returns the labelled boxes."""
    rng, transform = np.random.default_rng(0), rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)
    corners = rng.permutation(np.mgrid[8:1000:64, 8:1000:64].reshape(2, -1).T)[:200] + rng.integers(0, 20, (200, 2))
    boxes, pixels = np.hstack([corners, corners + np.array([30, 20])]), rng.integers(60, 90, (3, 1024, 1024), np.uint8)
    for left, top, right, bottom in boxes:
        pixels[:, top:bottom, left:right] = 230
    Path("survey").mkdir()
    with rasterio.open("survey/site.tif", "w", "GTiff", 1024, 1024, 3, "EPSG:32633", transform, "uint8") as file:
        file.write(pixels)
    write_polygons("survey/labels.gpkg", boxes, transform, "class", ["hut"] * len(boxes))
    write_polygons("zones.gpkg", [(0, 0, 320, 1024), (320, 0, 1024, 1024)], transform, "name", ["west", "east"])

    training = [
        f"epochs={epoch_count}",
        "imgsz=64",
        "batch=8",
        "nbs=8",
        "workers=0",
        "plots=False",
        "val=False",
        "mosaic=0",
    ]
    follow(
        "docs/surveys.md",
        training,
        [("prepare", "--tile 128"), ("flight.mp4", "max_frames=3"), ("aclc predict", "backend=torch")],
    )
    return boxes


@pytest.mark.slow
def test_a_labelled_orthomosaic_gives_sizes_and_zone_counts(directory):
    boxes = follow_survey_guide(epoch_count=12)
    with Path("runs/scenes/map/zones.csv").open(encoding="utf-8") as file:
        counts = {row["zone"]: int(row["count"]) for row in csv.DictReader(file)}
    west_count = (boxes[:, 0] < 320).sum()
    assert counts == pytest.approx({"west": west_count, "east": len(boxes) - west_count}, rel=0.1)
    metadata, _, _, columns = pyogrio.raw.read("runs/scenes/map/detections.gpkg", columns=["length_m", "width_m"])
    assert metadata["crs"] == "EPSG:32633" and np.median(columns, 1) == pytest.approx([3, 2], rel=0.15)

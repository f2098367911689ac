"""A user's directory, with a tiny sample of every file that the manual names."""

import json
import shutil

import cv2
import numpy as np
import pytest
import rasterio

from gidnet.checkpoint import SHIPPED_WEIGHTS
from gidnet.demo import add_sensor_noise, add_target, generate_clouds, write_demo_set
from smalltargets.files import write_text
from smalltargets.formats import coco, dota, visdrone, yolo
from smalltargets.io.images import write_image
from smalltargets.objects import Objects, Scene, Split
from ultralytics_aclc.demo import SIDE, draw_scene


def write_aerial(root):
    rng, results = np.random.default_rng(0), {"visdrone": {}, "dota": {}}
    for number, split in enumerate(["train"] * 2 + ["val"] * 2 + ["train"] * 2 + ["test"]):
        image, objects = draw_scene(rng)
        flight, scene = f"{number:07}_00001_d_0000001", f"P{number:04}"
        rows = "".join(f"{x:.0f},{y:.0f},{w:.0f},{h:.0f},1,4,0,0\n" for x, y, w, h in objects.xywh)
        oriented = objects.with_coords(objects.corners)
        write_image(root / f"VisDrone/VisDrone2019-DET-{split}/images/{flight}.jpg", image)
        write_text(root / f"VisDrone/VisDrone2019-DET-{split}/annotations/{flight}.txt", rows)
        write_image(root / f"DOTA/{split}/images/{scene}.png", image)
        if split != "test":
            write_text(root / f"DOTA/{split}/labelTxt/{scene}.txt", dota.format_labels(oriented, dota.NAMES["1.0"]))
        if split == "val":
            results["visdrone"][flight] = Objects(objects.coords, objects.classes, np.ones(len(objects)))
            results["dota"][scene] = Objects(oriented.coords, objects.classes, np.ones(len(objects)))
        write_image(root / f"scenes/{number}.png", image)
        write_image(root / f"images/{number}.png", image)
        write_text(root / f"labels/{number}.txt", yolo.format_labels(objects, (SIDE, SIDE)))
    visdrone.write_results(root / "visdrone-results", results["visdrone"])
    dota.write_results(root / "dota-results", results["dota"], dota.NAMES["1.0"], task=1)
    labelled = [
        Scene(path.stem, path, yolo.read_labels(yolo.get_label_path(path), (SIDE, SIDE), 3))
        for path in root.glob("images/*")
    ]
    coco.write_annotations(root / "export/labels.json", Split("yolo", ("vehicle", "ship", "tank"), labelled))
    shutil.copytree(root / "images", root / "export/images")
    write_text(root / "data.yaml", "train: images\nval: images\nnames: [vehicle, ship, tank]\n")
    box = {"image_id": "0", "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.5}
    write_text(root / "predictions.json", json.dumps([box]))
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    for name in ("scene.tif", "harbour.tif"):
        with rasterio.open(root / name, "w", "GTiff", SIDE, SIDE, 3, dtype="uint8", **georeference) as file:
            file.write(image.transpose(2, 0, 1))


def write_infrared(root):
    write_demo_set(root / "SIRST", train=10, test=3, size=64)
    shutil.copytree(root / "SIRST/images", root / "frames")
    shutil.copytree(root / "SIRST/masks", root / "saved")
    shutil.copy(SHIPPED_WEIGHTS, root / "model.safetensors")
    rng = np.random.default_rng(0)
    sky = generate_clouds(rng, 96, 128)
    for name, frame_count, peak in (("flight.mp4", 60, 110), ("empty.mp4", 6, 0)):
        video = cv2.VideoWriter(str(root / name), cv2.VideoWriter.fourcc(*"mp4v"), 25, (128, 96), False)
        for number in range(frame_count):
            add_target(frame := sky.copy(), 20 + number, 40, peak=peak)
            video.write(add_sensor_noise(frame, rng))
        video.release()
    (root / "my-clips/videos").mkdir(parents=True)
    for split in ("train", "test"):
        shutil.copy(root / "flight.mp4", root / f"my-clips/videos/{split}_1.mp4")
        write_text(root / f"my-clips/labels/{split}_1.txt", "".join(f"{n + 1},1,{17 + n},37,9,9\n" for n in range(60)))
        write_text(root / f"my-clips/{split}.txt", f"{split}_1\n")


@pytest.fixture(scope="session")
def sample_files(tmp_path_factory, private_ultralytics, write_tiny_detector):
    root = tmp_path_factory.mktemp("samples")
    write_aerial(root)
    write_infrared(root)
    write_tiny_detector(root / "best.pt")
    return root


@pytest.fixture
def directory(sample_files, tmp_path, monkeypatch):
    """The current directory. Its name has a space and letters that are not Latin."""
    monkeypatch.chdir(path := shutil.copytree(sample_files, tmp_path / "мои 数据"))
    return path

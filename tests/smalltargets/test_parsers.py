"""Seeded properties of every parser: harmless changes keep the result, and any damage raises only InputError."""

import json
import random
from contextlib import suppress

import cv2
import numpy as np
import pytest
import rasterio

from smalltargets.errors import InputError
from smalltargets.formats import coco, dota, mot, visdrone, yolo
from smalltargets.formats.label_set import LabelSet
from smalltargets.formats.layout import list_source_files
from smalltargets.formats.registry import FORMATS
from smalltargets.io.images import read_image
from smalltargets.io.masks import read_mask
from smalltargets.scoring.coco import score_coco_file
from smalltargets.split_lists import assign_from_lists

ANNOTATIONS = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "categories": [{"id": 1, "name": "car"}],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "area": 12, "attributes": {"rotation": 5}}
    ],
}
RESULTS = [
    {"image_id": 1, "file_name": "a", "category_id": 1, "category_name": "car", "bbox": [1, 2, 3, 4], "score": 0.5}
]
TABLES = {
    "VisDrone": ("1,2,30,40,1,4,0,0\n5,6,7,8,1,2,0,0\n", lambda path: visdrone.read_labels(path)[0].coords.tolist()),
    "VisDrone results": ("1,2,30,40,0.5,4,-1,-1\n", lambda path: visdrone.read_detections(path).coords.tolist()),
    "DOTA": ("1 2 9 2 9 8 1 8 ship 0\n2 2 7 2 7 8 2 8 plane 1\n", lambda path: dota.read_labels(path).coords.tolist()),
    "DOTA results": (
        "a 0.5 1 2 9 8\n",
        lambda path: dota.read_results({"ship": path}, 2, ["a"], ["ship"])["a"].coords.tolist(),
    ),
    "YOLO": (
        "0 0.5 0.5 0.2 0.1\n1 0.1 0.1 0.3 0.1 0.2 0.4\n",
        lambda path: yolo.read_labels(path, (99, 50), 2).coords.tolist(),
    ),
    "MOT": ("1,1,5,6,7,8,1\n2,1,6,6,7,8,0\n", lambda path: mot.read_tracks(path).objects.coords.tolist()),
    "list": ("a\nb\n", lambda path: assign_from_lists({"train": path}, ["a", "b", "c"])),
}
POLYGON = {"type": "Polygon", "coordinates": [[[10.001, 49.999], [10.004, 49.999], [10.004, 49.995], [10.001, 49.999]]]}
LABEL_FILES = {
    "voc": (
        "a.xml",
        "<annotation><size><width>16</width><height>16</height></size><object><name>car</name>"
        "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object></annotation>",
    ),
    "yolo": ("a.txt", "0 0.5 0.5 0.2 0.1\n1 0.1 0.1 0.3 0.1 0.2 0.4\n"),
    "coco": (
        "labels.json",
        ANNOTATIONS
        | {
            "images": [{"id": 1, "file_name": "a.tif", "width": 16, "height": 16}],
            "annotations": [
                *ANNOTATIONS["annotations"],
                {"image_id": 1, "category_id": 1, "segmentation": [[1, 1, 9, 1, 5, 7]]},
            ],
        },
    ),
    "vector": (
        "labels.geojson",
        {
            "type": "FeatureCollection",
            "features": [{"type": "Feature", "properties": {"class": "car"}, "geometry": POLYGON}],
        },
    ),
}
TOKENS = [
    "",
    "-1",
    "1e999",
    "nan",
    "null",
    "[]",
    "{}",
    '"',
    ",",
    ";",
    " ",
    "\n",
    "\0",
    "9" * 30,
    "é",
    "#",
    "true",
    ".",
    "/",
    ": ",
]


def mutate_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(TOKENS) + text[start + rng.choice([0, 1, 1, 3]) :]
    return text


def mutate_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        (value := value.copy())[key] = mutate_json(rng, value[key])
        return value
    return rng.choice([None, -1, 0, 1.5, 10**30, 10**400, float("nan"), "x", "", [], {}, [1], True])


@pytest.mark.parametrize("name", TABLES)
def test_any_saved_form_gives_the_clean_result(write_file, name):
    (text, read), rng = TABLES[name], random.Random(0)
    expected = read(write_file("a.txt", text))
    for _ in range(40):
        separator, newline = rng.choice([",", ";", "\t", " ", ", "]), rng.choice(["\n", "\r\n", "\r"])
        rows = [
            separator.join(line.replace(",", " ").split()) + rng.choice(["", " ", newline])
            for line in text.splitlines()
        ]
        saved = rng.choice(["", "\ufeff"]) + rng.choice(["", "# exported" + newline]) + newline.join(rows)
        assert read(write_file("a.txt", rng.choice([str, str.upper])(saved))) == expected


@pytest.mark.parametrize("name", [*TABLES, "YAML"])
def test_damaged_text_is_read_or_refused(write_file, name):
    (text, read), rng = (
        TABLES.get(name, ("val: images\nnc: 1\nnames: {0: car}\n", yolo.read_data_yaml)),
        random.Random(1),
    )
    outcomes = []
    for _ in range(300):
        with suppress(InputError):
            outcomes.append(read(write_file("a.yaml", mutate_text(rng, text))))
    assert 0 < len(outcomes) < 300


def test_damaged_coco_files_are_scored_or_refused(write_file):
    rng, scores = random.Random(2), []
    for index in range(400):
        read_contents = [
            mutate_json(rng, each) if index % 2 == number else each
            for number, each in enumerate((ANNOTATIONS, RESULTS))
        ]
        truth, results = (
            write_file(name, json.dumps(each)) for name, each in zip(("a.json", "b.json"), read_contents, strict=True)
        )
        with suppress(InputError):
            scores.append(score_coco_file(truth, results)["mAP"])
        with suppress(InputError):
            coco.read_image_objects(truth)
    assert 0 < len(scores) < 400 and all(score is None or 0 <= score <= 100 for score in scores)


@pytest.mark.parametrize("kind", LABEL_FILES)
def test_damaged_label_sets_are_read_or_refused(tmp_path, kind):
    transform = rasterio.Affine(0.001, 0, 10, 0, -0.001, 50)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 16, 16, 1, "EPSG:4326", transform, "uint8") as raster:
        raster.write(np.ones((1, 16, 16), np.uint8))
    (name, content), rng, outcomes = LABEL_FILES[kind], random.Random(4), []
    for _ in range(300):
        text = mutate_text(rng, content) if isinstance(content, str) else json.dumps(mutate_json(rng, content))
        (tmp_path / name).write_text(text, encoding="utf-8")
        with suppress(InputError):
            FORMATS[kind].read_label_set(labels := LabelSet(list_source_files(tmp_path)))
            labels.get_class_names(), labels.has_rotated_boxes()
            outcomes.append([value for shape in labels.iterate_shapes() for value in shape.points])
    assert any(outcomes) and len(outcomes) < 300 and all(np.isfinite(points).all() for points in outcomes)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp"])
def test_damaged_images_are_read_or_refused(write_file, suffix):
    rng, data, shapes = random.Random(3), cv2.imencode(suffix, np.eye(16, dtype=np.uint8) * 255)[1].tobytes(), []
    for index in range(100):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] ^= bool(index) << rng.randrange(4)
        with suppress(InputError):
            shapes.append(read_image(path := write_file(f"a{suffix}", bytes(damaged))).shape)
            read_mask(path)
    assert len(shapes) < 100 and all(len(shape) in (2, 3) for shape in shapes)

"""`prepare coco|voc|yolo|vector`. Each object is painted with its own grey level, so tiles show whether labels fit."""

import csv
import json
import math

import cv2
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import yaml
from PIL import Image
from rasterio import warp

from smalltargets.cli import main
from smalltargets.datasets import open_split
from smalltargets.errors import InputError
from smalltargets.files import write_text
from smalltargets.io.images import write_image
from smalltargets.prepare.labels import prepare_labels
from smalltargets.prepare.splits import Splitting

SIZE = (200, 120)
NAMES = ["car", "=big, truck"]
BOXES = [(0, (20, 30, 50, 44)), (1, (120, 60, 160, 100))]
UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.1, 0, 400_000, 0, -0.1, 5_500_000)}


def write_photo(path, seed=0):
    image = np.random.default_rng(seed).integers(1, 60, (*SIZE[::-1], 3), np.uint8)
    for index, (left, top, right, bottom) in BOXES:
        image[top:bottom, left:right] = 200 + 50 * index
    write_image(path, image)


def write_coco(path, file_names, annotate=lambda box: {}, categories=None, size=SIZE):
    images = [{"id": i, "file_name": name, "width": size[0], "height": size[1]} for i, name in enumerate(file_names)]
    annotations = [
        {"image_id": image["id"], "category_id": index + 1, "bbox": [x, y, right - x, bottom - y]}
        | annotate((x, y, right, bottom))
        for image in images
        for index, (x, y, right, bottom) in BOXES
    ]
    categories = categories or [{"id": index + 1, "name": name} for index, name in enumerate(NAMES)]
    write_text(path, json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def write_voc(path, file_name, describe=None):
    def describe_box(left, top, right, bottom):
        return f"<bndbox><xmin>{left}</xmin><xmax>{right}</xmax><ymin>{top}</ymin><ymax>{bottom}</ymax></bndbox>"

    objects = "".join(f"<object><name>{NAMES[i]}</name>{(describe or describe_box)(*box)}</object>" for i, box in BOXES)
    size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height><depth></depth></size>"
    write_text(path, f"\n<annotation><filename>{file_name}</filename>{size}{objects}</annotation>")


def write_yolo(path):
    rows = [(i, *np.divide(((x + r) / 2, (y + b) / 2, r - x, b - y), SIZE * 2)) for i, (x, y, r, b) in BOXES]
    write_text(path, "".join(" ".join(map(str, row)) + "\r\n" for row in rows))


def read_tiles(directory):
    """(split, name, pixels, [(class name, points)]) for each tile."""
    names = yaml.safe_load((directory / "data.yaml").read_text())["names"]
    for path in sorted(directory.glob("images/*/*")):
        pixels, labels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), []
        for row in (directory / f"labels/{path.parent.name}/{path.stem}.txt").read_text().splitlines():
            points = np.array(row.split()[1:], float).reshape(-1, 2) * pixels.shape[::-1]
            points = np.array([points[0] - points[1] / 2, points[0] + points[1] / 2]) if len(points) == 2 else points
            labels.append((names[int(row.split()[0])], points))
        yield path.parent.name, path.stem, pixels, labels


def export_cvat_coco(root):
    for index, name in enumerate("abcde"):
        write_photo(root / f"images/default/{name}.png", index)
    attributes = {"segmentation": [], "attributes": {"rotation": 0.0}}
    write_coco(root / "annotations/instances_Train.json", [f"{name}.png" for name in "abcde"], lambda _: attributes)
    return "coco"


def export_roboflow_coco(root):
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [{"id": index + 1, "name": name, "supercategory": "things"} for index, name in enumerate(NAMES)]
    for split, count in (("train", 3), ("valid", 2)):
        for index in range(count):  # the splits reuse names
            write_photo(root / f"{split}/{index}.png", index + count)
        write_coco(root / split / "_annotations.coco.json", [f"{i}.png" for i in range(count)], categories=categories)
    return "coco"


def export_label_studio_polygons(root):
    def describe_diamond(box):
        left, top, right, bottom = box
        x, y = (left + right) / 2, (top + bottom) / 2
        return {"segmentation": [[left, y, left + 1, y - 1, x, top, right, y, x, bottom]]}

    for index, name in enumerate("abcde"):
        write_photo(root / f"my photo {name}.PNG", index)
    file_names = [f"..\\..\\label-studio\\media\\upload\\4\\0a1b2c3d-my%20photo%20{name}.PNG" for name in "abcde"]
    write_coco(root / "result.json", file_names, describe_diamond)
    return "coco"


def export_voc(root):
    for index, name in enumerate("abcde"):
        write_photo(root / f"JPEGImages/{name}.png", index)
        write_photo(root / f"SegmentationClass/{name}.png")
        write_voc(root / f"Annotations/{name}.xml", "a.png")  # stale, as after renaming
    for split, names in (("train", "abc"), ("val", "de"), ("trainval", "abcde")):
        write_text(root / f"ImageSets/Main/{split}.txt", "\n".join(names))
    return "voc"


def export_cvat_xml(root):
    boxes = "".join(f'<box label="{NAMES[i]}" xtl="{x}" ytl="{y}" xbr="{r}" ybr="{b}"/>' for i, (x, y, r, b) in BOXES)
    for index, name in enumerate("abcde"):
        write_photo(root / f"images/{name}.png", index)
    images = "".join(f'<image name="{name}.png" width="200" height="120">{boxes}</image>' for name in "abcde")
    write_text(root / "annotations.xml", f"<annotations>{images}</annotations>")
    return "voc"


def export_darknet(root):
    for index, name in enumerate("abcde"):
        write_photo(root / f"obj_train_data/{name}.png", index)
        write_yolo(root / f"obj_train_data/{name}.txt")
    write_text(root / "obj.names", "\r\n".join(NAMES) + "\r\n\r\n")
    write_text(root / "train.txt", "".join(f"data/obj_train_data/{name}.png\n" for name in "abcde"))
    return "yolo"


def export_ultralytics(root):
    for index, name in enumerate(("x/0", "x/1", "x/2", "y/0", "y/1")):
        write_photo(root / f"images/{name}.png", index)
        write_yolo(root / f"labels/{name}.txt")
    write_text(root / "data.yaml", yaml.safe_dump({"train": "../images/x", "val": "images/y", "names": NAMES}))
    return "yolo"


@pytest.mark.parametrize(
    ("export", "val_count"),
    [
        (export_cvat_coco, 1),
        (export_roboflow_coco, 2),
        (export_label_studio_polygons, 1),
        (export_voc, 2),
        (export_cvat_xml, 1),
        (export_darknet, 1),
        (export_ultralytics, 2),
    ],
)
def test_exports_give_the_same_boxes(tmp_path, capsys, export, val_count):
    main(["prepare", export(tmp_path / "in"), str(tmp_path / "in"), str(tmp_path / "out"), "--json"])
    summary, tiles = json.loads(capsys.readouterr().out), list(read_tiles(tmp_path / "out"))
    assert [split for split, *_ in tiles] == ["train"] * (5 - val_count) + ["val"] * val_count
    assert set(summary["objects_by_class"]["train"]) == set(NAMES) and (tmp_path / "out/contact-sheet.jpg").is_file()
    for *_, labels in tiles:
        assert [name for name, _ in labels] == NAMES
        np.testing.assert_allclose([points.ravel() for _, points in labels], [box for _, box in BOXES], atol=0.01)


@pytest.mark.parametrize("style", ["cvat-coco", "hit-uav", "cvat-voc", "rolabelimg", "roboflow-polygon"])
def test_rotated_boxes_match_opencv(tmp_path, style):
    def to_rectangle(left, top, right, bottom):
        return ((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top), 30

    def describe_xml(*box):
        (x, y), (width, height), degrees = rectangle = to_rectangle(*box)
        upright = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*box)
        corners = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(cv2.boxPoints(rectangle), 1))
        rotation = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
        return {
            "cvat-voc": upright + rotation,
            "rolabelimg": f"<robndbox><cx>{x}</cx><cy>{y}</cy><w>{width}</w><h>{height}</h>"
            f"<angle>{math.radians(degrees)}</angle></robndbox>",
            "roboflow-polygon": f"<polygon>{corners}</polygon>",
        }[style]

    def annotate(box):
        centre, size, degrees = to_rectangle(*box)
        return (
            {"bbox": [*centre, *size, math.radians(degrees)]}
            if style == "hit-uav"
            else {"attributes": {"rotation": 30}}
        )

    kind = "coco" if style in ("cvat-coco", "hit-uav") else "voc"
    for index, name in enumerate("ab"):
        write_photo(tmp_path / f"in/{name}.png", index)
        if kind == "voc":
            write_voc(tmp_path / f"in/{name}.xml", name, describe_xml)
    if kind == "coco":
        write_coco(tmp_path / "in/labels.json", ["a.png", "b.png"], annotate)
    prepare_labels(kind, tmp_path / "in", tmp_path / "out")
    for *_, labels in read_tiles(tmp_path / "out"):
        for (_, points), (_, box) in zip(labels, BOXES, strict=True):
            expected = shapely.Polygon(cv2.boxPoints(to_rectangle(*box)))
            assert shapely.Polygon(points).symmetric_difference(expected).area < 0.1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_labels_of_stored_pixels_follow_the_exif_rotation(tmp_path, orientation):
    for index, name in enumerate("ab"):
        write_photo(path := tmp_path / f"in/{name}.png", index)
        (exif := Image.Exif())[274] = orientation
        Image.open(path).copy().save(path, exif=exif)
    write_coco(tmp_path / "in/labels.json", ["a.png", "b.png"])
    prepare_labels("coco", tmp_path / "in", tmp_path / "out", quality=None)
    for _, _, pixels, labels in read_tiles(tmp_path / "out"):
        left, top, right, bottom = labels[0][1].ravel().round().astype(int)
        # Only a quarter turn shows in the stated size. Otherwise the labels are of the image as it is shown.
        assert (
            (pixels[top:bottom, left:right] == 200).all()
            if orientation > 4
            else (left, top, right, bottom) == BOXES[0][1]
        )


def test_every_object_is_written_or_counted(tmp_path):
    for index, name in enumerate("abc"):
        write_photo(tmp_path / f"in/{name}.png", index)
    write_coco(path := tmp_path / "in/labels.json", ["a.png", "b.png", "missing.png"])
    content = json.loads(path.read_text())
    extras = [
        {"bbox": [5, 5, 0, 9]},
        {"bbox": [900, 5, 9, 9]},
        {"bbox": [60, 60, 30, 30], "iscrowd": 1},
        {"bbox": []},
        {},
    ]
    content["annotations"] += [content["annotations"][first] | extra for extra in extras for first in (0, 2)]
    write_text(path, json.dumps(content))
    summary = prepare_labels("coco", tmp_path / "in", tmp_path / "out", classes=["Car"], quality=None).as_dict()
    images = {"labelled image that is missing": 1, "image without labels": 1}
    assert images.items() <= summary["left_out"].items() and len(summary["left_out"]) == 9
    written = sum(counts["objects"] for counts in summary["counts"].values())
    assert written == 2 and written + summary["left_out"].total() - len(images) == len(content["annotations"])
    assert [(split, (pixels[60:90, 60:90] == 114).all()) for split, _, pixels, _ in read_tiles(tmp_path / "out")] == [
        ("train", True),
        ("val", False),
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: write_text(root / "labels.json", '{"images": ['), "not valid JSON"),
        (lambda root: write_coco(root / "labels.json", ["a.png"], size=(100, 100)), "is for a 100x100 image"),
        (lambda root: write_coco(root / "labels.json", ["x.png"]), "such as x.png, are missing"),
        (lambda root: write_coco(root / "labels.json", ["a.png"], lambda _: {"image_id": 7}), "unknown image_id"),
        (lambda root: write_coco(root / "labels.json", ["a.png"], lambda _: {"bbox": [math.nan] * 4}), "not finite"),
        (lambda root: write_coco(root / "other.json", ["a.png"], lambda _: {"bbox": [1, 1, 5, 5]}), "keep one"),
        (lambda root: (root / "labels.json").unlink(), "it has no such labels"),
    ],
)
def test_invalid_labels_are_refused_without_output(tmp_path, damage, message):
    write_photo(tmp_path / "in/a.png")
    write_coco(tmp_path / "in/labels.json", ["a.png"])
    damage(tmp_path / "in")
    with pytest.raises(InputError, match=message):
        prepare_labels("coco", tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sequences_and_augmented_copies_stay_in_one_split(tmp_path):
    names = [f"{clip}_{frame:03}_png.rf.{copy}f3a.png" for clip in "abcde" for frame in range(3) for copy in range(2)]
    for index, name in enumerate(names):
        write_photo(tmp_path / "in" / name, index)
    write_coco(tmp_path / "in/labels.json", names)
    prepare_labels("coco", tmp_path / "in", tmp_path / "out", Splitting(ratio=(3, 2)))
    pairs = {(name[0], split) for split, name, *_ in read_tiles(tmp_path / "out")}
    assert len(pairs) == 5 and [split for _, split in pairs].count("val") == 2


def write_survey(root, name="labels.gpkg", crs="EPSG:4326", windows=((0, 0, 1400, 1000),), count=150):
    """Rasters that are windows of one scene, whose objects have the grey levels from 101 on."""
    rng, scene = np.random.default_rng(0), np.full((1000, 1400), 50, np.uint8)
    cells = rng.permutation(28 * 20)[:count]
    corners = np.column_stack([cells % 28, cells // 28]) * 50 + 15
    corners = np.minimum(corners + rng.integers(8, 16, corners.shape) * (np.arange(count) % 2)[:, None], (1375, 975))
    polygons = []
    for index, (x, y) in enumerate(corners):
        scene[y : y + 20, x : x + 24] = 101 + index + (index >= 13)  # 114 is the colour of masks
        outline = np.array([UTM["transform"] @ point for point in shapely.box(x, y, x + 24, y + 20).exterior.coords])
        polygons.append(
            shapely.MultiPolygon([shapely.Polygon(np.transpose(warp.transform(UTM["crs"], crs, *outline.T)))])
        )
    root.mkdir(exist_ok=True)
    for index, (left, top, right, bottom) in enumerate(windows):
        profile = UTM | {"transform": UTM["transform"] @ rasterio.Affine.translation(left, top), "dtype": "uint8"}
        with rasterio.open(root / f"{index}.tif", "w", "GTiff", right - left, bottom - top, 1, **profile) as file:
            file.write(scene[top:bottom, left:right], 1)
    classes = np.array(["tree"] * count, object)
    (root / name).unlink(missing_ok=True)
    pyogrio.raw.write(
        root / name, shapely.to_wkb(polygons), [classes], ["Class"], crs=crs, geometry_type="MultiPolygon"
    )


def list_levels(directory):
    """The objects' grey levels that each split shows. Every label must lie on its object."""
    levels = {"train": set(), "val": set()}
    for split, _, pixels, labels in read_tiles(directory):
        levels[split] |= set(np.unique(pixels).tolist()) - {50, 114}
        for _, points in labels:
            left, top, right, bottom = points.ravel().round().astype(int)
            assert len(inside := np.unique(pixels[top:bottom, left:right])) == 1 and inside[0] > 100
    return levels


@pytest.mark.parametrize(
    ("name", "crs"),
    [("a.gpkg", "EPSG:4326"), ("a.geojson", "EPSG:3857"), ("a.shp", "EPSG:32633"), ("a.geojson", "EPSG:4326")],
)
def test_one_raster_is_split_into_blocks(tmp_path, name, crs):
    write_survey(tmp_path / "in", name, crs)
    summary = prepare_labels("vector", tmp_path / "in", tmp_path / "out", tile=160, quality=None)
    levels = list_levels(tmp_path / "out")
    assert not levels["train"] & levels["val"] and len(levels["train"] | levels["val"]) == 150
    assert 15 < len(levels["val"]) < 50 and not summary.left_out
    covered = {split: np.zeros((1000, 1400), bool) for split in levels}
    with (tmp_path / "out/tiles.csv").open() as file:
        for row in csv.DictReader(file):
            covered[row["split"]][int(row["top"]) : int(row["bottom"]), int(row["left"]) : int(row["right"])] = True
    assert (covered["train"] ^ covered["val"]).all()
    assert sum(len(scene.objects) for scene in open_split(tmp_path / "out").scenes) == len(levels["val"])


def test_overlapping_rasters_share_no_object_across_splits(tmp_path):
    write_survey(tmp_path / "in", windows=[(0, 0, 900, 1000), (500, 0, 1400, 1000), (300, 200, 1100, 800)])
    prepare_labels("vector", tmp_path / "in", tmp_path / "out", tile=160, quality=None)
    levels = list_levels(tmp_path / "out")
    assert levels["val"] and not levels["train"] & levels["val"]


def test_more_labels_move_no_block(tmp_path):
    write_survey(tmp_path / "in", count=100)
    prepare_labels("vector", tmp_path / "in", tmp_path / "out", tile=160, quality=None)
    before = list_levels(tmp_path / "out")
    write_survey(tmp_path / "in", count=150)
    prepare_labels("vector", tmp_path / "in", tmp_path / "out", tile=160, quality=None)
    after = list_levels(tmp_path / "out")
    assert before["train"] < after["train"] and before["val"] < after["val"]


def test_vector_errors_name_the_remedy(tmp_path):
    write_survey(tmp_path / "in", "a.shp", count=5)
    with pytest.raises(InputError, match="--class-field with one of class"):
        prepare_labels("vector", tmp_path / "in", tmp_path / "out", class_field="species")
    (tmp_path / "in/a.prj").unlink()
    with pytest.raises(InputError, match=r"no coordinate system: add its \.prj"):
        prepare_labels("vector", tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(("object_side", "expected_tile"), [(4, 320), (12, 640), (24, 1280), (60, 2000)])
def test_tile_size_follows_the_objects(tmp_path, object_side, expected_tile):
    for split in ("train", "val"):
        write_image(tmp_path / f"in/{split}/images/a.png", np.full((100, 2000), 9, np.uint8))
        write_text(tmp_path / f"in/{split}/labels/a.txt", f"0 0.5 0.5 {object_side / 2000} {object_side / 100}\n")
    prepare_labels("yolo", tmp_path / "in", tmp_path / "out")
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text())["smalltargets"]["window"] == expected_tile


def test_visdrone_is_tiled_on_request(tmp_path):
    for split in ("train", "val"):
        write_photo(tmp_path / f"in/{split}/images/{split}.png")
        write_text(tmp_path / f"in/{split}/annotations/{split}.txt", "20,30,30,14,1,4,0,0\n120,60,40,40,0,0,0,0\n")
    main(["prepare", "visdrone", str(tmp_path / "in"), str(tmp_path / "out"), "--tile", "120", "--png"])
    tiles = list(read_tiles(tmp_path / "out"))
    assert [(len(labels), pixels.max()) for _, _, pixels, labels in tiles] == [(1, 200), (0, 114), (1, 200), (0, 250)]
    assert open_split(tmp_path / "out").kind == "visdrone"

import json
import random
import zipfile

import numpy as np
import pytest
from PIL import Image

from smalltargets.datasets import open_split
from smalltargets.errors import InputError
from smalltargets.formats import coco, dota, visdrone, yolo
from smalltargets.io.images import read_image, read_image_size
from smalltargets.objects import Objects, Split

VISDRONE = "10,20,30,40,1,4,0,0\n1,2,3,4,0,0,0,0\n5,6,7,8,0,11,0,1\n"
DOTA = "1 2 9 2 9 7 1 7 small-vehicle 0\n0 0 4.5 0 4.5 3 0 3 ship 1\n"
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr cr lf": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n,,,\n"),
    "no last line end": str.strip,
    "comment": lambda text: "# exported\n" + text,
    "upper case": str.upper,
    "tabs": lambda text: text.replace(",", "\t").replace(" ", "\t"),
    "semicolons": lambda text: text.replace(",", ";").replace(" ", ";"),
    "commas and spaces": lambda text: text.replace(" ", ",").replace(",", ", "),
    "trailing commas": lambda text: text.replace(" ", ",").replace("\n", ",\n"),
}


@pytest.mark.parametrize("save", SAVED_AS)
def test_labels_read_the_same_however_saved(write_file, save):
    objects, regions = visdrone.read_labels(write_file("v.txt", SAVED_AS[save](VISDRONE)))
    assert objects.coords.tolist() == [[10, 20, 40, 60], [5, 6, 12, 14]]
    assert (objects.classes.tolist(), objects.ignored.tolist()) == ([3, 10], [False, True])
    assert regions.tolist() == [[1, 2, 4, 6]]
    objects = dota.read_labels(write_file("d.txt", SAVED_AS[save](DOTA)))
    assert objects.coords.tolist() == [[1, 2, 9, 2, 9, 7, 1, 7], [0, 0, 4.5, 0, 4.5, 3, 0, 3]]
    assert (objects.classes.tolist(), objects.difficult.tolist()) == ([10, 1], [False, True])


def test_headers_and_missing_flags(write_file):
    text = "imagesource:GoogleEarth\ngsd:null\n1 2 9 2 9 7 1 7 Small Vehicle\n1 2 9 2 9 7 1 7 ship 2\n"
    objects = dota.read_labels(write_file("d.txt", text))
    assert (objects.classes.tolist(), objects.difficult.tolist()) == ([10, 1], [False, True])
    header = "<bbox_left>,<bbox_top>,<bbox_width>,<bbox_height>,<score>,<object_category>,<truncation>,<occlusion>\n"
    assert len(visdrone.read_labels(write_file("v.txt", header + VISDRONE))[0]) == 2


def test_published_oddities(shared):
    for path in (shared / "data/odd-labels").glob("*/*.txt"):
        rows = [line for line in path.read_text().split("\n") if line[:1].isdigit()]
        parts = visdrone.read_labels(path) if path.parent.name == "visdrone" else [dota.read_labels(path)]
        assert sum(map(len, parts)) == len(rows) > 0


def read_yolo(path):
    return yolo.read_labels(path, (100, 50), 3)


def read_task2(path):
    return dota.read_results({"ship": path}, 2, ["P1"], ["ship"])


READERS = {
    visdrone.read_labels: "1,2,3,4,1,4,0,0",
    visdrone.read_detections: "1.5,2,3,4,0.9,4,-1,-1",
    dota.read_labels: "1 2 9 2 9 7 1 7 ship 0",
    read_yolo: "1 0.5 0.5 0.2 0.2",
    read_task2: "P1 0.5 1 2 3 4",
}


@pytest.mark.parametrize(
    ("read", "row", "problem"),
    [
        (visdrone.read_labels, "1,2,3,4,1", "expected left"),
        (visdrone.read_labels, "1,2,3,4,1,4,0,0,7,7", "expected left"),
        (visdrone.read_labels, "1,2,,4,1,4,0,0", "not a number"),
        (visdrone.read_labels, "#REF!,2,3,4,1,4,0,0", "not a number"),
        (visdrone.read_labels, "447;1.054;27;26;1;1;1;0", "may mean 1054"),
        (visdrone.read_labels, "1,2,-3,4,1,4,0,0", "negative"),
        (visdrone.read_labels, "1,2,3,4,1,12,0,0", "from 0 to 11"),
        (visdrone.read_labels, "1,2,3,4,0.9,4,0,0", "0 or 1"),
        (visdrone.read_labels, "x1,y1,x2,y2,score,class", "not a number"),
        (visdrone.read_detections, "1,2,3,4,nan,4,0,0", "not finite"),
        (visdrone.read_detections, "1,2,3,4,1,1e300,0,0", "beyond"),
        (visdrone.read_detections, "1,2,3,4,4,0.9,0,0", "whole number"),
        (visdrone.read_detections, "1,5;2;3;4;0,9;4", "not a number"),
        (dota.read_labels, "1 2 9 2 9 7 1 7", "expected x1"),
        (dota.read_labels, "1 2 9 2 9 7 1 ship 0", "not a number"),
        (dota.read_labels, "1 2 9 2 9 7 1 7 whale 0", "class"),
        (dota.read_labels, "1 2 9 2 9 7 1 inf ship 0", "not finite"),
        (read_yolo, "1 50 25 10 10", "fractions"),
        (read_yolo, "3 0.5 0.5 0.1 0.1", "from 0 to 2"),
        (read_yolo, "1 0.5 0.5 0.1", "expected class"),
        (read_task2, "P9 0.5 1 2 3 4", "not in the split"),
        (read_task2, "P1 0.5 1 2 3 4 5 6 7 8", "expected image score"),
        (read_task2, "P1 0.5 5 2 3 4", "less than"),
    ],
)
def test_malformed_row_is_named_by_file_and_line(write_file, read, row, problem):
    with pytest.raises(InputError, match=rf"bad\.txt:3: .*{problem}"):
        read(write_file("bad.txt", f"{READERS[read]}\r\r\n\n{row}\n"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("read", READERS)
def test_corrupted_files_are_read_or_refused(write_file, read):
    rng = random.Random(0)
    junk = [*',; \t\n\r"#-.e0\0\x0c\x1c\x85\u2028\u00b2\u0663', "nan", "1e999", "9" * 400, ""]
    outcomes = set()
    for _ in range(300):
        text = list(f"{READERS[read]}\n" * 2)
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(junk)
        try:
            read(write_file("a.txt", "".join(text)))
            outcomes.add("read")
        except InputError as error:
            assert "a.txt:" in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_oversized_and_binary_files_are_refused(write_file):
    with (path := write_file("big.txt", "")).open("wb") as file:
        file.truncate(100 << 20)
    with pytest.raises(InputError, match="64 MB"):
        dota.read_labels(path)
    with pytest.raises(InputError, match="UTF-8"):
        dota.read_labels(write_file("wide.txt", DOTA.encode("utf-16")))


def test_visdrone_submission_is_sorted_and_numbered_by_name(tmp_path):
    detections = {"a": Objects([[1, 2, 4, 6], [0, 0, 5, 5]], [0, 1], [0.25, 0.75]), "b": Objects.empty()}
    with zipfile.ZipFile(visdrone.write_results(tmp_path / "out", detections, ["Car", "pedestrian"])) as archive:
        assert archive.read("a.txt") == b"0.00,0.00,5.00,5.00,0.75,1,-1,-1\n1.00,2.00,3.00,4.00,0.25,4,-1,-1\n"
        assert archive.read("b.txt") == b"1,1,1,1,0,11,-1,-1\n"
    with pytest.raises(InputError, match="whale"):
        visdrone.write_results(tmp_path / "out", detections, ["car", "whale"])


@pytest.mark.parametrize("task", [1, 2])
@pytest.mark.parametrize("scene", ["P1", "my harbour, east", "#7", "港 2"])
def test_dota_submission_round_trip(tmp_path, task, scene):
    ship = Objects([[5, 0, 9, 4, 5, 8, 1, 4]], [1], [0.5])
    dota.write_results(tmp_path / "out", {scene: ship}, ["storage tank", "ship"], task)
    dummy = (tmp_path / f"out/Task{task}_storage-tank.txt").read_text()
    assert dummy.startswith(f"{scene} 0 ") and dummy.count("\n") == 1
    found_task, files = dota.find_results(tmp_path / "out")
    back = dota.read_results(files, found_task, [scene], ["storage-tank", "ship"])[scene]
    assert back[back.classes == 1].coords.tolist() == (ship.coords if task == 1 else ship.xyxy).tolist()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"image_id": "other"}, "not in the split"),
        ({"category_id": 0}, "category_id 0"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"score": None}, "not finite"),
        ({"image_id": []}, "expected image_id"),
    ],
)
def test_bad_coco_result_is_named(write_file, change, problem):
    good = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}
    with pytest.raises(InputError, match=f"result 2: .*{problem}"):
        coco.read_results(write_file("r.json", json.dumps([good, good | change])), {1: "a"}, {1: "car"})


@pytest.mark.parametrize(
    ("read", "name", "text"),
    [
        (coco.read_annotations, "a.json", f"[{'9' * 5000}]"),
        (coco.read_annotations, "a.json", "[" * 100_000),
        (coco.read_annotations, "a.json", '{"images": [], "categories": [], "annotations": [{"image_id": 1}]}'),
        (open_split, "a.yaml", f"names: [{'9' * 5000}]"),
        (open_split, "a.yaml", "val: images\nnames: {x: a, 1: b}"),
    ],
    ids=["long number", "deep nesting", "unknown image", "long number in yaml", "names not numbered"],
)
def test_fuzzer_regressions_are_refused(write_file, read, name, text):
    with pytest.raises(InputError):
        read(write_file(name, text))


def test_users_yolo_data_set(write_file, create_image):
    for name in "ab":
        write_file(f"set/valid/images/{name}.jpg", create_image())
    write_file("set/valid/labels/a.txt", "1 0.5 0.5 0.2 0.4\n0 0 0 0.5 0 0.25 1\n")
    write_file("set/list.txt", "./valid/images/a.jpg\n./valid/images/b.jpg\n")
    for entry in ("valid/images", "../valid/images", "[list.txt]"):
        split = open_split(write_file("set/data.yaml", f"val: {entry}\nnames: [cat, dog]\n"))
        assert (split.kind, split.names, split.oriented) == ("yolo", ("cat", "dog"), False)
        assert split.scenes[0].objects.coords == pytest.approx(np.array([[80, 30, 120, 70], [0, 0, 100, 100]]))
        assert len(split.scenes[1].objects) == 0


def test_classes_are_adopted_by_name():
    split = Split("dota", dota.NAMES["1.0"], [])
    adopted = split.adopt(Objects(np.zeros((3, 4)), [0, 1, 2]), {0: "small vehicle", 1: "cat", 2: "Ship"})
    assert adopted.classes.tolist() == [10, 1]
    with pytest.raises(InputError, match="none of the classes"):
        split.adopt(Objects.empty(), ["cat"])


def test_size_of_deep_and_broken_images(write_file, monkeypatch):
    monkeypatch.delattr(Image, "open")  # Ultralytics' version of it installs a package when it fails
    assert read_image_size(write_file("deep.tif", np.zeros((20, 30, 3), np.float32))) == (30, 20)
    with pytest.raises(InputError, match=r"broken\.jpg"):
        read_image_size(write_file("broken.jpg", b"\xff\xd8\xff\xe0"))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_header_size_follows_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(path := tmp_path / f"a{suffix}", exif=exif)
    assert read_image_size(path) == read_image(path).shape[1::-1] == (20, 30)

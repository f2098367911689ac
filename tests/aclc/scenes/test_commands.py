import csv
import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from ultralytics import YOLO

from smalltargets.errors import InputError, OutputConflictError
from smalltargets.files import write_text
from smalltargets.formats import visdrone, yolo
from smalltargets.io.discovery import find_files, is_image
from smalltargets.io.images import write_image
from smalltargets.names import name_images
from ultralytics_aclc import SceneDetector, predict_scenes, val_scenes
from ultralytics_aclc.cli import main, parse_options

SIZE = 300, 200
SCENES = ["=1+1", "b", "港 口"]


@pytest.fixture
def images(tmp_path, create_image, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "my scenes" / "images"
    for seed, name in enumerate(SCENES):
        write_image(directory / f"{name}.png", create_image(*SIZE, seed))
    return directory


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_predict_writes_every_format_that_suits(weights, images, tmp_path):
    main(["predict", f"model={weights()}", f"source={images}", "project=out", "name=007"])
    directory = tmp_path / "out/007"
    expected = SceneDetector(weights())(images / "b.png").boxes
    rows = read_rows(directory / "detections.csv")
    assert {row["scene"] for row in rows} == {"'=1+1", "b", "港 口"}
    boxes = [[float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")] for row in rows if row["scene"] == "b"]
    np.testing.assert_allclose(boxes, expected.xyxy, atol=0.01)
    assert len(json.loads((directory / "coco.json").read_text())) == len(rows)
    submitted = np.loadtxt(directory / "visdrone/b.txt", delimiter=",")
    np.testing.assert_array_equal(submitted[:, 5], expected.cls + 1)
    assert cv2.imread(str(directory / "previews/b.jpg")).shape == (200, 300, 3)
    assert not (directory / "dota").exists()
    assert not (directory / "geojson").exists()


def test_a_dota_class_without_detections_gets_one_row_of_score_0(weights, images):
    run = predict_scenes(weights("yolo11n-obb.yaml"), images / "b.png", conf=1)
    files = list((run.folder / "dota").glob("Task1_*.txt"))
    assert len(files) == 10
    assert all([line.split()[:2] for line in file.read_text().splitlines()] == [["b", "0"]] for file in files)


def test_a_failed_scene_fails_the_command_after_the_rest_are_done(weights, images, tmp_path):
    (images / "a-empty.jpg").touch()
    (images / "a-cut.png").write_bytes((images / "b.png").read_bytes()[:5000])
    with pytest.raises(SystemExit, match=r"(?s)2 of 5 scenes failed.*a-cut.*a-empty.jpg is not a readable image"):
        main(["predict", f"model={weights()}", f"source={images}", "project=.", "name=out"])
    assert len({row["scene"] for row in read_rows(tmp_path / "out/detections.csv")}) == 3
    assert json.loads((tmp_path / "out/run.json").read_text())["failed"].keys() == {"a-cut", "a-empty"}


def test_a_rerun_does_only_what_is_missing_or_changed(weights, images, create_image):
    first = predict_scenes(weights(), images)
    table = (first.folder / "detections.csv").read_bytes()
    again = predict_scenes(weights(), images)
    assert (first.skipped, again.skipped, again.folder) == ([], SCENES, first.folder)
    (first.folder / "records/b.npz").write_bytes(b"PK")
    (first.folder / "previews/=1+1.jpg").unlink()
    assert predict_scenes(weights(), images).skipped == ["港 口"]
    assert (first.folder / "detections.csv").read_bytes() == table
    write_image(images / "b.png", create_image(*SIZE, 9))
    assert predict_scenes(weights(), images).skipped == ["=1+1", "港 口"]
    assert predict_scenes(weights(), images, conf=0.3).folder != first.folder
    with pytest.raises(OutputConflictError, match=r"conf=0\.25"):
        predict_scenes(weights(), images, conf=0.3, name=first.folder.name)
    assert predict_scenes(weights(), images, conf=0.3, name=first.folder.name, overwrite=True).skipped == []


def test_lists_and_globs_find_scenes(images):
    listing = images.parent / "list.TXT"
    listing.write_bytes(f'\ufeffimages/b.png \r\n\r\n"{images}/港 口.png"\r\n'.encode())
    assert find_files([listing], is_image, "image") == [images / "b.png", images / "港 口.png"]
    assert [path.stem for path in find_files([images.parent / "**/*"], is_image, "image")] == SCENES


def test_scenes_of_one_stem_keep_separate_results(tmp_path):
    paths = [tmp_path / name for name in ("x/a.png", "y/a.png", "y/A.jpg", "y/b.png", "y/b.png")]
    assert list(name_images(paths)) == ["x_a.png", "y_a.png", "y_A.jpg", "b"]


@pytest.mark.slow
def test_ranks_share_the_scenes_and_give_one_result(weights, images, tmp_path):
    alone = predict_scenes(weights(), images, threads=1, device="cpu")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = [f"model={weights()}", f"source={images}", "project=.", "name=out", "threads=1", "device=cpu"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "ultralytics_aclc.cli", "predict", *options]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Scenes: 3.") == 1
    assert read_rows(tmp_path / "out/detections.csv") == read_rows(alone.folder / "detections.csv")


WATCHED = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        print(event, arguments, file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(watch)
from ultralytics_aclc.cli import main
main()
assert "openvino_telemetry" not in sys.modules
"""


def test_a_first_run_makes_no_network_call(write_tiny_detector, images, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key not in ("YOLO_OFFLINE", "CI")}
    model = write_tiny_detector(tmp_path / "tiny.pt")
    command = [sys.executable, "-c", WATCHED, "predict", f"model={model}", f"source={images}"]
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(("config", "official"), [("yolo11n.yaml", False), ("yolo11n-obb.yaml", True)])
def test_val_gives_100_where_a_yolo_sets_labels_are_the_detections(weights, images, capsys, config, official):
    for name, detections in predict_scenes(weights(config), images, conf=0.35).detections.items():
        (images.parent / "labels").mkdir(exist_ok=True)
        (images.parent / f"labels/{name}.txt").write_text(yolo.format_labels(detections, SIZE))
    data = images.parent / "data.yaml"
    data.write_text(json.dumps({"val": "images", "names": list(visdrone.NAMES)}))
    capsys.readouterr()
    main(["val", f"model={weights(config)}", f"data={data}", "conf=0.35", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["coco"]["mAP50"] == pytest.approx(100)
    assert ("official" in scores) == official
    assert not official or scores["official"]["mAP"] == pytest.approx(100)
    assert val_scenes(weights(config), data, conf=0.35, tile=0)["coco"]["mAP50"] < 90


def test_val_follows_visdrones_protocol_and_writes_what_it_scored(weights, images, capsys):
    (images.parent / "annotations").mkdir()
    for name, detections in predict_scenes(weights(), images).detections.items():
        rows = np.column_stack(
            [detections.xywh.round(), detections.scores > 0, detections.classes + 1, np.zeros((len(detections), 2))]
        )
        np.savetxt(images.parent / f"annotations/{name}.txt", rows[::2], "%d", ",")
    scores = val_scenes(weights(), images.parent, conf=0.2)
    command = [sys.executable, "-c", "from smalltargets.cli import main; main()", "score", "visdrone", images.parent]
    rescored = json.loads(subprocess.check_output([*command, f"{scores['folder']}/visdrone", "--json"]))
    assert 20 < scores["official"]["AP50"] < 90
    assert scores["official"]["AP50"] == pytest.approx(rescored["AP50"], abs=0.2)
    main(["val", f"model={weights()}", f"data={images.parent}", "conf=0.2"])
    assert "AP50" in capsys.readouterr().out
    (images / "b.png").write_bytes((images / "b.png").read_bytes()[:5000])
    with pytest.raises(SystemExit, match="1 of 3 scenes failed"):
        main(["val", f"model={weights()}", f"data={images.parent}"])


def test_values_are_read_as_yolo_reads_them():
    options = parse_options(["name=1e3", "coarse=false", "bands=3,2,1", "classes=[0]", "device=cuda:0", "--conf=.5"])
    assert list(options.values()) == ["1e3", False, (3, 2, 1), [0], "cuda:0", 0.5]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train", "not a command"),
        ("predict model=a.pt", "needs source="),
        ("predict model a.pt", "key=value"),
        ("predict model=a.pt source=nothing", "no such file or directory"),
        ("predict model=a.pt source=.", "holds no image"),
        ("val model=a.pt data=nothing.yaml", "nothing.yaml"),
    ],
)
def test_invalid_arguments_exit_without_output_files(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(words.split())
    assert not list(tmp_path.iterdir())


def test_a_directory_describes_one_run_and_is_never_its_input(weights, images):
    first = predict_scenes(weights(), "./**/*")
    (images / "b.png").unlink()
    second = predict_scenes(weights(), "./**/*")
    assert second.folder == first.folder and list(second.detections) == ["=1+1", "港 口"]
    assert not list(second.folder.rglob("b.*"))


def test_numbered_scenes_get_ids_that_pycocotools_takes(weights, images):
    run = predict_scenes(weights(), (images / "b.png").rename(images / "000139.png"))
    assert {row["image_id"] for row in json.loads((run.folder / "coco.json").read_text())} == {139}


def test_val_matches_classes_by_name(weights, images, caplog):
    write_text(images.parent / "labels/b.txt", "1 0.5 0.5 0.1 0.1\n")
    write_text(images.parent / "val.txt", "data/images/b.png\n")  # as CVAT writes it
    write_text(data := images.parent / "data.yaml", "val: val.txt\nnames: [car, trucks]\n")
    with pytest.raises(InputError, match="'truck' is spelled 'trucks'"):
        val_scenes(weights(), data)
    write_text(data, "val: val.txt\nnames: [car, whale]\n")
    assert val_scenes(weights(), data, conf=0.3)["coco"]["AP"] == {"whale": 0} and "no class whale" in caplog.text
    model = YOLO(weights())
    model.model.names = {0: "item"}
    assert list(val_scenes(model, data, conf=1, backend="torch")["coco"]["AP"]) == ["item"]

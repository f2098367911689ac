"""`aclc-thermal.pt` by its bare name, in a directory that has no such file."""

import shutil
from pathlib import Path

import cv2
import pytest
from ultralytics import YOLO
from ultralytics.utils.metrics import box_iou

from smalltargets.runtimes import import_openvino
from ultralytics_aclc import SceneDetector, cli, predict_scenes
from ultralytics_aclc.shipped import resolve_weights

SAMPLE = Path(__file__).resolve().parents[2] / "docs/thermal-sample.jpg"
LABELLED_COUNTS = {"Person": 12, "Car": 6}  # HIT-UAV's own, for this image of its test split


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_stock_prediction_counts_the_labelled_objects():
    model = YOLO("aclc-thermal.pt")
    assert list(model.names.values()) == ["Person", "Car", "Bicycle", "OtherVehicle"]
    names = [row["name"] for row in model(SAMPLE, iou=0.5)[0].summary()]
    assert {name: names.count(name) for name in LABELLED_COUNTS} == pytest.approx(LABELLED_COUNTS, rel=0.2)
    assert resolve_weights("aclc-thermal.pt").stat().st_size < 5e6


def test_scene_prediction_counts_the_labelled_objects():
    assert predict_scenes("aclc-thermal.pt", SAMPLE, backend="torch").counts.total() == pytest.approx(
        sum(LABELLED_COUNTS.values()), rel=0.2
    )


def test_export_and_training_leave_the_package_unchanged(tiny_data):
    shipped = resolve_weights("aclc-thermal.pt")
    before = {path: path.stat().st_mtime_ns for path in shipped.parent.iterdir()}
    assert Path(YOLO("aclc-thermal.pt").export(format="torchscript", imgsz=64)).resolve().parent == Path.cwd()
    model = YOLO("aclc-thermal.pt")
    model.train(data=tiny_data(), epochs=1, imgsz=64, batch=4, workers=0, plots=False, project=Path.cwd())
    assert len(model.names) == 3
    assert {path: path.stat().st_mtime_ns for path in shipped.parent.iterdir()} == before


def test_a_local_file_of_that_name_wins():
    shutil.copy(SAMPLE, "aclc-thermal.pt")
    assert resolve_weights("aclc-thermal.pt") == "aclc-thermal.pt"


def test_prediction_without_a_model_names_the_shipped_weights():
    with pytest.raises(SystemExit, match=r"aclc-thermal\.pt \(thermal"):
        cli.main(["predict", f"source={SAMPLE}"])


def test_an_int8_export_finds_the_checkpoints_boxes():
    import_openvino()
    for directory in ("images", "labels"):
        Path(directory).mkdir()
    for code in (-1, 0, 1):
        cv2.imwrite(f"images/{code}.png", cv2.flip(cv2.imread(str(SAMPLE)), code))
        Path(f"labels/{code}.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    Path("data.yaml").write_text("train: images\nval: images\nnames: [Person, Car, Bicycle, OtherVehicle]\n")
    export = YOLO("aclc-thermal.pt").export(format="openvino", quantize=8, data="data.yaml")
    assert SceneDetector(export).backend == "openvino int8"
    expected, actual = (YOLO(each)(SAMPLE, iou=0.5, rect=False)[0].boxes for each in ("aclc-thermal.pt", export))
    overlaps, indices = box_iou(expected.xyxy, actual.xyxy)[is_confident := expected.conf > 0.4].max(1)
    assert len(overlaps) > 10 and overlaps.min() > 0.7
    assert (expected.conf[is_confident] - actual.conf[indices]).abs().mean() < 0.04

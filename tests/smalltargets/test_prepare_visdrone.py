import json
import shutil

import cv2
import pytest
import yaml

from smalltargets.datasets import open_split
from smalltargets.prepare.splits import Splitting
from smalltargets.splits import group_by_pattern

FRAME = "0000000_00000_d_0000001"


def test_outputs_hold_the_source_labels(visdrone_source, tmp_path, run, read_contents):
    before, out = read_contents(visdrone_source), tmp_path / "мои данные"
    summary = run("prepare", "visdrone", visdrone_source, out)
    assert summary["objects_by_class"]["train"]["car"] == 16
    assert (out / f"labels/train/{FRAME}.txt").read_text() == "3 0.200000 0.200000 0.200000 0.200000\n"
    truth = json.loads((out / "annotations/val.json").read_text())
    assert [(a["id"], a["bbox"], a["category_id"]) for a in truth["annotations"]][3] == (4, [20, 10, 40, 20], 4)
    assert cv2.imread(shutil.copy(out / "contact-sheet.jpg", tmp_path)) is not None
    (out / f"images/train/{FRAME}.jpg").write_bytes(b"rewritten in place by a trainer")
    assert read_contents(visdrone_source) == before

    shutil.rmtree(visdrone_source)
    split = open_split(out.rename(tmp_path / "moved") / "data.yaml")
    assert (split.kind, len(split.scenes), split.scenes[0].size) == ("visdrone", 4, (200, 100))
    assert split.scenes[0].regions.tolist() == [[100, 50, 160, 90]]


def test_everything_left_out_is_counted(write_file, create_image, tmp_path, run):
    rows = ["1,1,9,9,1,4,0,0,", "1,1,9,9,1,4,0,0", "1,1,9,0,1,4,0,0", "1,1,9,9,0,0,0,0", "1,1,9,9,0,11,0,0"]
    rows += ["5,5,9,9,0,2,0,0", "300,1,9,9,1,4,0,0", "190,90,20,20,1,1,0,0"]
    write_file("val/annotations/=1+1.txt", "\n".join(rows))
    write_file("val/annotations/orphan.txt", "")
    for name in ("=1+1", "bare"):
        write_file(f"val/images/{name}.jpg", create_image())
    summary = run("prepare", "visdrone", tmp_path / "val", out := tmp_path / "out")
    assert summary["counts"]["val"]["objects"] == 2
    assert list(summary["left_out"].values()) == [1] * 8
    assert (out / "labels/val/=1+1.txt").read_text().endswith("0 0.975000 0.950000 0.050000 0.100000\n")
    assert "val,'=1+1,duplicate row" in (out / "left-out.csv").read_text()
    assert yaml.safe_load((out / "data.yaml").read_text())["train"] is None  # never the val images


def test_masking_spares_labelled_objects_and_val(visdrone_source, tmp_path, write_file, run):
    write_file(f"source/VisDrone2019-DET-train/annotations/{FRAME}.txt", "0,0,160,96,0,0,0,0\n96,48,32,32,1,4,0,0\n")
    run("prepare", "visdrone", visdrone_source, out := tmp_path / "out", "--mask-ignored")
    image = cv2.imread(out / f"images/train/{FRAME}.jpg")
    assert (image[:30, :80] == 114).all() and image[48:80, 96:128].std() > 30
    assert cv2.imread(out / f"scenes/train/images/{FRAME}.jpg")[:30, :80].std() > 30
    for path in (out / "images/val").iterdir():
        assert path.read_bytes() == (visdrone_source / "VisDrone2019-DET-val/images" / path.name).read_bytes()


def test_ratio_keeps_flights_whole(visdrone_source, tmp_path, run):
    def flights(out, seed):
        run("prepare", "visdrone", visdrone_source, tmp_path / out, "--ratio", "6:2:2", "--seed", seed)
        splits = ("train", "val", "test")
        return [{path.name[:7] for path in (tmp_path / out / "images" / split).iterdir()} for split in splits]

    first = flights("a", 0)
    assert list(map(len, first)) == [6, 2, 2]
    assert first == flights("b", 0) != flights("c", 1)


@pytest.mark.parametrize("seed", range(10))
def test_no_split_is_left_empty(seed):
    names = [f"a_{frame}" for frame in range(50)] + ["b_0", "c_0"]
    assert set(Splitting(ratio=(98, 1, 1), seed=seed).assign(group_by_pattern(names, "^."), {}).values()) == {
        "train",
        "val",
        "test",
    }


def test_lists_decide_the_splits(visdrone_source, tmp_path, write_file, run, get_failure):
    command = "prepare", "visdrone", visdrone_source, tmp_path / "out", "--lists", tmp_path / "lists"
    write_file("lists/train.txt", f"{FRAME}.jpg\r\n\r\n")
    for listed, problem in ((FRAME, "in both"), ("absent", "absent"), ("0000000_00001_d_0000001", "part one sequence")):
        write_file("lists/val.txt", listed)
        assert problem in get_failure(*command)
    write_file("lists/val.txt", "0000001_00000_d_0000001")
    summary = run(*command)
    assert [counts["images"] for counts in summary["counts"].values()] == [1, 1]
    assert summary["left_out"]["image in no list"] == 18


def test_one_image_in_two_splits_is_refused(visdrone_source, tmp_path, get_failure):
    train, val = visdrone_source / "VisDrone2019-DET-train", visdrone_source / "VisDrone2019-DET-val"
    shutil.copytree(train, val, dirs_exist_ok=True)
    assert "two splits" in get_failure("prepare", "visdrone", visdrone_source, tmp_path / "out")


def test_malformed_files_are_all_named_before_anything_is_written(visdrone_source, tmp_path, get_failure):
    labels = sorted(visdrone_source.rglob("*.txt"))[:2]
    for label in labels:
        label.write_text("1,1,9,9,1,4,0,0\n1,1,9\n")
    message = get_failure("prepare", "visdrone", visdrone_source, tmp_path / "out")
    assert all(f"{label}:2:" in message for label in labels)
    assert not (tmp_path / "out/images").exists()

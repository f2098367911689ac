"""Against the official programs' answers, pycocotools, shapely and the protocols written out as plain loops."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from smalltargets.errors import InputError
from smalltargets.formats import coco, dota, visdrone
from smalltargets.objects import Objects, Scene, Split, to_xyxy
from smalltargets.overlap import find_touching_pairs, quad_iou
from smalltargets.scoring import score_coco, score_dota, score_visdrone


def scene(name, objects, regions=()):
    made = Scene(name, Path(), objects, to_xyxy(np.array(regions, float).reshape(-1, 4)))
    made.size = (40, 30)
    return made


def test_visdrone_equals_the_toolkit(shared, run):
    expected = json.loads((shared / "scoring/visdrone/expected.json").read_text())["figures"]
    data, results = shared / "data/VisDrone2019-DET-val", shared / "scoring/visdrone/results"
    score = run("score", "visdrone", data, results, "--missing", "skip")
    assert {key: score[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("task", ["task1", "task2"])
def test_dota_equals_the_devkit(shared, run, task):
    expected = json.loads((shared / "scoring/dota/expected.json").read_text())[task]
    score = run("score", "dota", shared / "data/DOTA/val", shared / "scoring/dota" / task)
    assert score["AP"] == pytest.approx(expected["ap"], abs=1e-9)
    means = expected["mean"], expected["mean_over_all_15_classes"]
    assert (score["mAP"], score["mAP_all_classes"]) == pytest.approx(means, abs=1e-9)


def plain_kept(objects, regions):
    mask = np.zeros((30, 40))
    for x, y, w, h in np.maximum(regions, 1):
        mask[y - 1 : y + h, x - 1 : x + w] = 1
    kept = []
    for box in objects.xywh:
        x, y, w, h = (max(math.floor(value + 0.5), 1) for value in box)
        x, y = min(x, 40), min(y, 30)
        kept.append(mask[y : y + h, x : x + w].sum() / (w * h) < 0.5)
    return objects[np.array(kept)]


def plain_matches(truth, detections, threshold):
    taken = set()
    for box, score in sorted(zip(detections.xyxy.tolist(), detections.scores, strict=True), key=lambda pair: -pair[1]):
        area = (box[2] - box[0]) * (box[3] - box[1])
        best, best_overlap, neutral = None, threshold, False
        for index, true in enumerate(truth.xyxy.tolist()):
            sides = [max(min(box[axis + 2], true[axis + 2]) - max(box[axis], true[axis]), 0) for axis in (0, 1)]
            shared = sides[0] * sides[1]
            overlap = shared / (area + (true[2] - true[0]) * (true[3] - true[1]) - shared)
            if truth.ignored[index]:
                neutral |= shared / area >= threshold
            elif index not in taken and overlap >= best_overlap:
                best, best_overlap = index, overlap
        taken.add(best)
        if best is not None or not neutral:
            yield score, best is not None


def plain_visdrone(images):
    metrics, weights = [], []
    for number in range(2):
        truths = [truth[truth.classes == number] for truth, _ in images]
        total = max(sum(map(len, truths)), 1)
        weights.append(sum(len(truth) > 0 for truth in truths))
        row = {}
        for limit in (1, 10, 100, 500):
            scene_detections = [detections[:limit][detections.classes[:limit] == number] for _, detections in images]
            recalls, aps = [], []
            for threshold in 0.5 + 0.05 * np.arange(10):
                pooled = [
                    m for t, f in zip(truths, scene_detections, strict=True) for m in plain_matches(t, f, threshold)
                ]
                true = np.array([hit for _, hit in sorted(pooled, key=lambda pair: -pair[0])], bool)
                precision = np.cumsum(true) / np.arange(1, len(true) + 1)
                recalls.append(true.sum() / total)
                aps.append(sum(precision[index:].max() for index in np.flatnonzero(true)) / total)
            row[f"AR{limit}"] = np.mean(recalls)
        metrics.append(row | {"AP": np.mean(aps), "AP50": aps[0], "AP75": aps[5]})
    return {key: 100 * np.average([row[key] for row in metrics], weights=weights) for key in metrics[0]}


@pytest.mark.parametrize("seed", range(6))
def test_visdrone_equals_plain_loops_on_ties_flags_and_unsorted_files(seed):
    rng = np.random.default_rng(seed)
    scenes, detections, images = [], {}, []
    for name in "abc":
        boxes = np.hstack([rng.integers(-1, 11, (14, 2)) * 4, rng.integers(3, 6, (14, 2)) * 2])
        truth = Objects(to_xyxy(boxes), rng.integers(3, size=14), ignored=rng.random(14) < 0.2)
        picks = rng.integers(14, size=40)
        jittered = to_xyxy(boxes[picks] + rng.integers(-2, 3, (40, 4)) / 2)
        classes = np.where(rng.random(40) < 0.8, truth.classes[picks], rng.integers(-1, 4, 40))
        detections[name] = Objects(jittered, classes, rng.integers(5, size=40) / 5)
        regions = np.hstack([rng.integers(-2, 45, (3, 2)), rng.integers(0, 20, (3, 2))])
        scenes.append(scene(name, truth, regions))
        images.append((plain_kept(truth, regions), plain_kept(detections[name], regions)))
    expected, score = plain_visdrone(images), score_visdrone(Split("visdrone", ("x", "y"), scenes), detections)
    assert expected["AP"] > 0
    assert {key: score[key] for key in expected} == pytest.approx(expected, abs=1e-9)


def row_of_boxes(count):
    return Objects([[20 * index, 0, 20 * index + 10, 10] for index in range(count)], np.zeros(count))


def test_only_visdrone_caps_detections():
    truth = row_of_boxes(900)
    split = Split("yolo", ("x",), [scene("a", truth)])
    assert score_visdrone(split, {"a": truth})["AR500"] == pytest.approx(100 * 500 / 900)
    assert score_coco(split, {"a": truth})["mAP"] == pytest.approx(100)
    assert score_dota(split, {"a": truth})["mAP"] == 100


def test_dota_rules():
    def mean_ap(truth, detections):
        return score_dota(Split("dota", ("x",), [scene("a", truth)]), {"a": detections})["mAP"]

    assert mean_ap(row_of_boxes(10), row_of_boxes(3)) == pytest.approx(100 * 3 / 11)  # 3/10 is below 3 * 0.1
    assert mean_ap(row_of_boxes(1), Objects([[0, 0, 10, 5]], [0])) == 0  # exactly a half
    twins = Objects([[0, 0, 10, 10], [0, 0, 10, 11]], [0, 0])
    assert mean_ap(twins, twins[[0, 0]]) == pytest.approx(100 * 6 / 11)  # the second best is never tried
    truth = Objects(row_of_boxes(2).coords, [0, 0], difficult=[True, False])
    assert mean_ap(truth, truth[[0, 0, 1]]) == 100


def test_quad_iou_equals_shapely():
    rng = np.random.default_rng(0)
    # Small whole numbers give shared edges, vertical edges and concave corners.
    first, second = np.concatenate([rng.random((2, 3000, 4, 2)) * 9, rng.integers(5, size=(2, 9000, 4, 2))], 1) + 4000
    shapes = shapely.polygons(first), shapely.polygons(second)
    valid = shapely.is_valid(shapes[0]) & shapely.is_valid(shapes[1])
    a, b = shapes[0][valid], shapes[1][valid]
    expected = shapely.area(shapely.intersection(a, b)) / shapely.area(shapely.union(a, b))
    assert valid.sum() > 1000
    assert quad_iou(first[valid], second[valid]) == pytest.approx(expected, abs=1e-9)
    assert np.isfinite(quad_iou(first, second)).all()


def test_indexed_and_dense_pair_searches_agree():
    boxes = to_xyxy(np.random.default_rng(0).integers(0, [300, 300, 20, 20], (600, 4)).astype(float))
    indexed = {pair for pair in zip(*find_touching_pairs(boxes, boxes), strict=True) if pair[0] < 100}
    assert indexed == set(zip(*find_touching_pairs(boxes[:100], boxes), strict=True))


@pytest.mark.parametrize("cap", [None, 5])
def test_coco_equals_pycocotools(tmp_path, run, cap):
    rng = np.random.default_rng(1)
    scenes, detections = [], {}
    for name in "abcd":
        boxes = np.hstack(
            [rng.integers(500, size=(60, 2)), rng.integers(4, 160, (60, 1)) + rng.integers(9, size=(60, 2))]
        )
        truth = Objects(to_xyxy(boxes), rng.integers(2, size=60), ignored=rng.random(60) < 0.1)
        picks = rng.integers(60, size=400)
        jittered = to_xyxy(np.abs(boxes[picks] + rng.normal(0, 4, (400, 4))).round(2))
        detections[name] = Objects(jittered, np.where(picks % 9, truth.classes[picks], 2), rng.random(400).round(2))
        scenes.append(scene(name, truth))
    split = Split("yolo", ("x", "y", "unused"), scenes)
    coco.write_annotations(truth_file := tmp_path / "truth.json", split)
    coco.write_results(results := tmp_path / "results.json", detections, image_ids=coco.assign_image_ids("abcd"))
    reference = COCO(truth_file)
    evaluation = COCOeval(reference, reference.loadRes(str(results)), "bbox")
    evaluation.params.maxDets = [1, 2, cap or 1000]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    expected = [evaluation.eval["precision"][:, :, :2, 0, -1].mean(), *evaluation.stats[1:6]]  # its mAP needs cap 100
    from_files = run("score", "coco", truth_file, results, *(["--max-detections", cap] if cap else []))
    for score in (score_coco(split, detections, cap), from_files):
        metrics = [score[f"mAP{end}"] / 100 for end in ("", "50", "75", "_small", "_medium", "_large")]
        assert metrics == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("score", "key"), [(score_visdrone, "AP"), (score_dota, "mAP"), (score_coco, "mAP")])
def test_no_detections_score_zero_and_bad_ones_are_refused(score, key):
    split = Split("yolo", ("x",), [scene("a", row_of_boxes(2)), scene("empty", Objects.empty())])
    assert score(split, {})[key] == 0
    with pytest.raises(InputError, match="not in the split"):
        score(split, {"b": row_of_boxes(1)})
    with pytest.raises(InputError, match="not finite"):
        score(split, {"a": Objects([[0, 0, 1, np.nan]], [0])})
    with pytest.raises(InputError, match="no labels"):
        score(Split("yolo", ("x",), [scene("a", None)]), {})


def test_missing_visdrone_results_need_a_choice(visdrone_source, tmp_path, run, get_failure):
    scenes = visdrone.read_split(visdrone_source).scenes
    archive = visdrone.write_results(tmp_path / "results", {scene.name: scene.objects for scene in scenes[:3]})
    command = "score", "visdrone", visdrone_source, archive
    assert scenes[3].name in get_failure(*command)
    assert [run(*command, "--missing", choice)["AP"] for choice in ("empty", "skip")] == [75, 100]
    assert run("score", "coco", visdrone_source, archive, "--missing", "skip")["mAP"] == pytest.approx(100)


def test_dota_results_with_dummy_empty_or_missing_files(dota_source, tmp_path, run, get_failure):
    split, results = dota.read_split(dota_source), tmp_path / "results"
    for task in (1, 2):
        dota.write_results(results, {"P3": split.scenes[0].objects}, dota.NAMES["1.5"], task)
    (results / "Task1_harbor.txt").write_text("")
    (results / "Task1_bridge.txt").unlink()
    assert "--task" in get_failure("score", "dota", dota_source, results)
    score = run("score", "dota", dota_source, results, "--task", 1)
    assert (score["AP"], score["mAP_all_classes"]) == ({"ship": 100}, 100 / 16)
    assert "task 1" in score["protocol"]


def test_commands_import_no_torch(dota_source, tmp_path, write_file):
    results = write_file("results/Task2_ship.txt", "P3 1 10 10 50 30\n").parent
    script = (
        "import sys; from smalltargets.cli import main; source, out, results = sys.argv[1:];"
        "main(['prepare', 'dota', source, out]); main(['score', 'dota', out, results]);"
        "assert not {'torch', 'ultralytics'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, dota_source, tmp_path / "out", results], text=True)
    assert "Nothing was left out" in printed and "DOTA task 2" in printed and "100.00" in printed


def test_coco_results_match_by_class_name_and_whole_path(write_file, run, get_failure):
    files, boxes = ["day1/0001.jpg", "day2/0001.jpg"], [[10, 10, 20, 20], [55, 40, 10, 40]]
    annotations = [
        {"image_id": 1, "category_id": 0, "bbox": boxes[0]},
        {"image_id": 2, "category_id": 1, "bbox": [40, 55, 40, 10], "attributes": {"rotation": 90}},
    ]
    images = [{"id": number, "file_name": name} for number, name in enumerate(files, 1)]
    categories = [{"id": 0, "name": "car"}, {"id": 1, "name": "ship"}]
    truth = write_file(
        "truth.json", json.dumps({"images": images, "categories": categories, "annotations": annotations})
    )

    def write_results(file_names, image_ids, names=("Car", "ship")):
        rows = zip(file_names, image_ids, names, boxes, strict=True)
        keys = "file_name", "image_id", "category_name", "bbox"
        return write_file(
            "r.json", json.dumps([dict(zip(keys, row, strict=True), category_id=1, score=1) for row in rows])
        )

    for identities in ((files, [7, 7]), (["0001.jpg"] * 2, [1, 2])):
        assert run("score", "coco", truth, write_results(*identities))["mAP"] == pytest.approx(100)
    assert "ambiguous" in get_failure("score", "coco", truth, write_results(["0001.jpg"] * 2, [7, 7]))
    assert "'van'" in get_failure("score", "coco", truth, write_results(files, [1, 2], ["car", "van"]))


@pytest.mark.parametrize("cap", [None, 150])
def test_dividing_a_dense_image_keeps_its_coco_score(monkeypatch, cap):
    rng = np.random.default_rng(0)
    boxes = to_xyxy(np.hstack([rng.uniform(0, 700, (600, 2)), rng.uniform(5, 50, (600, 2))]))
    truth = Objects(boxes, rng.integers(2, size=600), ignored=rng.random(600) < 0.05)
    detections = {
        "a": Objects(np.tile(boxes, (2, 1)) + rng.normal(0, 1, (1200, 4)), np.tile(truth.classes, 2), rng.random(1200))
    }
    split = Split("yolo", ("car", "ship"), [Scene("a", Path("a.png"), truth)])
    expected = score_coco(split, detections, cap)
    monkeypatch.setattr("smalltargets.scoring.coco._MAX_DENSE_PAIRS", 0)
    assert score_coco(split, detections, cap) == expected


def test_zero_based_visdrone_results_are_refused_and_unsorted_ones_reported(
    visdrone_source, write_file, run, get_failure, caplog
):
    command = (
        "score",
        "visdrone",
        visdrone_source,
        write_file("r/0000008_00000_d_0000001.txt", "1,1,9,9,0.5,0,-1,-1").parent,
    )
    assert "numbers its classes from 1" in get_failure(*command, "--missing", "skip")
    write_file("r/0000008_00000_d_0000001.txt", "1,1,9,9,0.5,4,-1,-1\n20,10,40,20,0.9,4,-1,-1")
    assert run(*command, "--missing", "skip")["AP"] == 100 and "not sorted by score" in caplog.text

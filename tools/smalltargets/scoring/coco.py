"""COCO box metrics, computed by hotcoco and equal to pycocotools'."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import index
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np

from smalltargets.errors import LabelError, OptionError
from smalltargets.formats import coco
from smalltargets.objects import Objects, Split, to_xyxy
from smalltargets.overlap import compute_box_intersections, find_touching_pairs
from smalltargets.scoring.pairing import pair_scenes

_MAX_DENSE_PAIRS = 4_000_000  # the scorer compares every pair in an image
_GROUP_SIZE = 100  # boxes


@dataclass
class _GroundTruth:
    """`table` has a row for each object: image id, x, y, width, height, crowd flag, category id and area."""

    image_names: dict[int, str]
    category_names: dict[int, str]
    table: np.ndarray


def score_coco(split: Split, detections: Mapping[str, Objects], max_detections: int | None = None) -> dict[str, Any]:
    """Score upright envelopes by COCO's protocol.

    Args:
        split: The labelled scenes.
        detections: By scene name; their classes index `split.names`.
        max_detections: For an image and class. COCO's 100 is too few for dense scenes, so the default is no cap.

    Returns:
        mAP in percent: overall, at two overlaps, by object size and by class.

    Raises:
        InputError: A scene is unlabelled or not in the split, or a detection is not finite.
    """
    truth = _convert_split(split)
    table = np.concatenate([
        np.column_stack([np.full(len(objects), image_id), objects.xywh, objects.scores, objects.classes + 1])
        for image_id, (_, _, objects) in zip(truth.image_names, pair_scenes(split, detections), strict=True)
    ])  # fmt: skip
    return _compute_metrics(truth, table[(table[:, 6] >= 1) & (table[:, 6] <= len(split.names))], max_detections)


def score_coco_file(dataset: Split | Path, results: Path, max_detections: int | None = None) -> dict[str, Any]:
    """Score a COCO results file against a split or a COCO annotation file."""
    truth = _convert_split(dataset) if isinstance(dataset, Split) else _read_ground_truth(dataset)
    return _compute_metrics(truth, coco.read_results(results, truth.image_names, truth.category_names), max_detections)


def _convert_split(split: Split) -> _GroundTruth:
    ids = coco.assign_image_ids([scene.name for scene in split.scenes])
    parts = [coco.filter_annotated(objects, len(split.names)) for _, objects, _ in pair_scenes(split, {})]
    objects, image_ids = Objects.concatenate(parts), np.repeat(list(ids.values()), [len(part) for part in parts])
    table = np.column_stack(
        [image_ids, objects.xywh, objects.ignored, objects.classes + 1, objects.xywh[:, 2:].prod(1)]
    )
    return _GroundTruth(
        {image_id: f"{name}.png" for name, image_id in ids.items()}, dict(enumerate(split.names, 1)), table
    )


def _read_ground_truth(path: Path) -> _GroundTruth:
    content = coco.read_annotations(path)
    try:
        images = {index(each["id"]): str(each.get("file_name", "")) for each in content["images"]}
        categories = {index(each["id"]): str(each.get("name", each["id"])) for each in content["categories"]}
        rows = [
            (each["image_id"], *each["bbox"], bool(each.get("iscrowd")), each["category_id"], each["area"])
            for each in content["annotations"]
        ]
        table = np.array(rows, float).reshape(len(rows), 8)
    except (TypeError, ValueError, OverflowError) as error:
        raise LabelError(f"{path} is not a COCO annotation file with whole-number ids: {error!r}") from error
    if not np.isfinite(table).all() or not all(0 <= each < 2**53 for each in (*images, *categories)) or not rows:
        raise LabelError(f"{path} has no annotations, a negative or oversized id, or a value that is not finite")
    return _GroundTruth(images, categories, table)


def _divide_dense_images(objects: np.ndarray, detections: np.ndarray, cap: int | None) -> np.ndarray:
    """Give the boxes of a dense image new image ids, in groups that cannot match each other. Returns the detections."""
    images, counts = np.unique(objects[:, 0], return_counts=True)
    detection_counts = Counter(detections[:, 0].tolist())
    next_id, kept = max(images.max(), detections[:, 0].max(initial=0)) + 1, np.ones(len(detections), bool)
    for image_id, count in zip(images.tolist(), counts.tolist(), strict=True):
        if count * detection_counts[image_id] <= _MAX_DENSE_PAIRS:
            continue
        from scipy.sparse import coo_array, csgraph

        object_rows, rows = np.flatnonzero(objects[:, 0] == image_id), np.flatnonzero(detections[:, 0] == image_id)
        rows = rows[np.lexsort((-detections[rows, 5], detections[rows, 6]))]
        kept[rows] = np.arange(len(rows)) - np.searchsorted(detections[rows, 6], detections[rows, 6]) < (cap or np.inf)
        first, second = to_xyxy(objects[object_rows, 1:5]), to_xyxy(detections[rows, 1:5])
        left, right = find_touching_pairs(first, second)
        # Any match covers at least half of its detection, a crowd's too.
        can_match = compute_box_intersections(first[left], second[right]) >= 0.49 * detections[rows[right], 3:5].prod(1)
        edges = coo_array(
            (np.ones(can_match.sum()), (left[can_match], count + right[can_match])), (count + len(rows),) * 2
        )
        components = csgraph.connected_components(edges, directed=False)[1]
        groups = (np.bincount(components).cumsum() // _GROUP_SIZE)[components]
        objects[object_rows, 0], detections[rows, 0] = np.split(next_id + groups, [count])
        next_id += groups.max() + 1
    return detections[kept]


def _compute_metrics(ground_truth: _GroundTruth, table: np.ndarray, max_detections: int | None) -> dict[str, Any]:
    if max_detections is not None and max_detections < 1:
        raise OptionError(f"the detection cap must be at least 1, not {max_detections}")
    objects = ground_truth.table
    table = _divide_dense_images(objects, table, max_detections) if len(objects) else table
    image_ids = np.unique(np.r_[objects[:, 0], table[:, 0]].astype(np.int64)).tolist()
    truth = hotcoco.COCO.from_arrays(
        [{"id": image_id, "width": 0, "height": 0} for image_id in image_ids],  # box scores need no sizes
        [{"id": category_id, "name": name} for category_id, name in ground_truth.category_names.items()],
        objects[:, 0].astype(np.int64),
        objects[:, 6].astype(np.int64),
        np.ascontiguousarray(objects[:, 1:5]),
        area=np.ascontiguousarray(objects[:, 7]),
        iscrowd=objects[:, 5] > 0,
    )
    evaluation = hotcoco.COCOeval(truth, truth.load_res(np.ascontiguousarray(table)), "bbox")
    evaluation.params.max_dets = [max_detections or max(len(table), 1)]
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    precision = np.asarray(evaluation.eval["precision"])[..., -1]  # threshold, recall, class, size

    def average_precision(values: np.ndarray) -> float | None:
        return float(100 * values[values >= 0].mean()) if (values >= 0).any() else None

    names = [truth.cats[number]["name"] for number in evaluation.params.cat_ids]
    cap = f"at most {max_detections} detections for an image and class" if max_detections else "no detection cap"
    return {
        "protocol": f"COCO boxes, {cap}",
        "mAP": average_precision(precision[..., 0]),
        "mAP50": average_precision(precision[0, ..., 0]),
        "mAP75": average_precision(precision[5, ..., 0]),
        **{
            f"mAP_{size}": average_precision(precision[..., position])
            for position, size in enumerate(("small", "medium", "large"), 1)
        },
        "AP": {
            name: ap
            for position, name in enumerate(names)
            if (ap := average_precision(precision[:, :, position, 0])) is not None
        },
        "images": len(ground_truth.image_names),
    }

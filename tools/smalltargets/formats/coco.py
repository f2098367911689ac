"""COCO annotation and result files, with upright boxes. In those that we write, a category is its class plus one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from smalltargets.errors import LabelError
from smalltargets.formats.base import Format
from smalltargets.formats.coco_labels import get_annotations, parse_annotation, read_label_set
from smalltargets.formats.json_files import MALFORMED_ERRORS, read_json
from smalltargets.formats.label_set import IGNORED_CLASS, to_coords
from smalltargets.formats.rows import MAX_VALUE
from smalltargets.io.sinks import write_json_list
from smalltargets.names import NameIndex, remove_media_suffix
from smalltargets.objects import Objects, Split, normalize_class_name, to_xywh, to_xyxy

_ROWS_PER_LINE = 1000  # one call of the encoder for each row would be several times slower


def assign_image_ids(scenes: Sequence[str]) -> dict[str, int]:
    """The names themselves if all are distinct numbers, as Ultralytics has it; otherwise 1, 2, ... in order."""
    return _parse_numeric_names(scenes) or {name: number for number, name in enumerate(scenes, 1)}


def build_categories(names: Sequence[str]) -> list[dict[str, Any]]:
    return [{"id": number, "name": name} for number, name in enumerate(names, 1)]


def filter_annotated(objects: Objects, class_count: int) -> Objects:
    """The objects that COCO truth holds: those of a named class, with an area, each once."""
    return objects[(objects.classes < class_count) & (objects.areas > 0) & ~objects.repeated]


def write_annotations(path: Path, split: Split) -> None:
    ids = assign_image_ids([scene.name for scene in split.scenes])
    images = [
        {"id": ids[scene.name], "file_name": scene.image.name, "width": scene.size[0], "height": scene.size[1]}
        | {"ignored_regions": to_xywh(scene.regions).tolist()}
        for scene in split.scenes
    ]

    def generate_annotations() -> Iterator[dict[str, Any]]:
        for scene in split.scenes:
            objects = filter_annotated(scene.objects or Objects.empty(), len(split.names))
            for box, index, flag in zip(objects.xywh.tolist(), objects.classes.tolist(), objects.ignored, strict=True):
                identity = {"image_id": ids[scene.name], "category_id": index + 1}
                yield identity | {"bbox": box, "area": box[2] * box[3], "iscrowd": int(flag)}

    annotations = ({"id": number} | each for number, each in enumerate(generate_annotations(), 1))
    write_json_list(
        path,
        annotations,
        "annotations",
        _ROWS_PER_LINE,
        info={},
        images=images,
        categories=build_categories(split.names),
    )


def write_results(
    path: Path,
    detections: Mapping[str, Objects],
    names: Sequence[str] = (),
    image_ids: Mapping[str, int] | None = None,
) -> None:
    """Write a COCO results list.

    Args:
        path: The JSON file.
        detections: By scene name, which each row has as its `file_name`.
        names: The class names; if given, each row has a `category_name`.
        image_ids: By default a scene's id is its name, which is an integer if all the names are.
    """
    ids = image_ids or _parse_numeric_names(list(detections))

    def generate_rows() -> Iterator[dict[str, Any]]:
        for scene, objects in detections.items():
            image = {"image_id": ids[scene] if ids else scene, "file_name": scene}
            boxes, scores = objects.xywh.round(3).tolist(), objects.scores.round(7).tolist()
            for box, index, score in zip(boxes, objects.classes.tolist(), scores, strict=True):
                row = image | {"category_id": index + 1, "bbox": box, "score": score}
                yield row | {"category_name": names[index]} if names else row

    write_json_list(path, generate_rows(), items_per_line=_ROWS_PER_LINE)


def read_annotations(path: Path) -> dict[str, Any]:
    """A checked annotation file, in which a rotated box is replaced by its upright envelope."""
    content = read_json(path)
    try:
        images, classes = ({each["id"] for each in content[key]} for key in ("images", "categories"))
        if len(images) < len(content["images"]) or len(classes) < len(content["categories"]):
            raise ValueError("two images or categories have the same id")
        for number, each in enumerate(content["annotations"], 1):
            each["bbox"] = _get_upright_box(each)
            if each["image_id"] not in images or each["category_id"] not in classes or min(each["bbox"][2:]) < 0:
                raise ValueError(f"annotation {number} has an unknown image or category, or a bad size")
            each.setdefault("area", each["bbox"][2] * each["bbox"][3])
            each["id"] = number  # scorers index by it, and exports may repeat it
    except MALFORMED_ERRORS as error:
        raise LabelError(f"{path} is not a COCO annotation file: {error!r}") from error
    return content


def read_image_objects(path: Path) -> dict[str, Objects] | None:
    """Each image's boxes by `file_name`, or None for JSON of another kind. Crowd and "don't care" boxes are `ignored`.

    HIT-UAV's keys `annotation` and `filename` are accepted too.
    """
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        return None
    try:
        file_names = {image["id"]: str(image.get("file_name") or image["filename"]) for image in content["images"]}
        categories = content.get("categories", ())
        ignored_ids = {each["id"] for each in categories if IGNORED_CLASS.fullmatch(str(each.get("name")))}
        annotations = get_annotations(content)
        image_indices = {image_id: index for index, image_id in enumerate(file_names)}
        owners = np.array([image_indices.get(each["image_id"], -1) for each in annotations], int)
        boxes = np.array([_get_upright_box(each) for each in annotations], float).reshape(len(owners), 4)
        ignored = [bool(each.get("iscrowd")) or each.get("category_id") in ignored_ids for each in annotations]
    except MALFORMED_ERRORS as error:
        raise LabelError(f"{path} is not a COCO annotation file: {error!r}") from error
    if len(set(file_names.values())) < len(content["images"]):
        raise LabelError(f"{path}: two images have the same id or file_name")
    valid = (owners >= 0) & (np.abs(boxes) <= MAX_VALUE).all(1) & (boxes[:, 2:] >= 0).all(1)
    if not valid.all():
        raise LabelError(f"{path}: annotation {valid.argmin() + 1} has an unknown image_id or an invalid bbox")
    objects = Objects(to_xyxy(boxes), np.zeros(len(boxes)), ignored=ignored)
    return objects.group_by_scene(owners, list(file_names.values())) if file_names else {}


def read_results(path: Path, image_names: Mapping[int, str], category_names: Mapping[int, str]) -> np.ndarray:
    """Rows of image id, x, y, width, height, score and category id. A result's names take precedence over its ids."""
    records = read_json(path)
    if not isinstance(records, list):
        raise LabelError(f"{path} is not a COCO results file, which is a list of boxes")
    images = NameIndex((remove_media_suffix(name), image_id) for image_id, name in image_names.items())
    category_ids = {normalize_class_name(str(name)): number for number, name in category_names.items()}

    @cache
    def resolve_image(image_id: Any, file_name: str | None) -> int:
        # Ultralytics numbers images in its own way, but adds their file names.
        is_named = any(image_names.values()) and file_name is not None
        candidates = images.find(str(file_name if is_named else image_id))
        if not candidates and isinstance(image_id, str) and image_id.isdecimal():
            image_id = int(image_id)
        if image_id in image_names and (not is_named or (candidates[1:] and image_id in candidates)):
            return int(image_id)
        if len(candidates) != 1:
            cause = "is ambiguous: give its whole path or its id" if candidates else "is not in the split being scored"
            raise LabelError(f"image {file_name or image_id!r} {cause}")
        return candidates[0]

    @cache
    def resolve_category(category_id: Any, name: str | None) -> int:
        if name is not None and name != category_names.get(category_id):
            if (category_id := category_ids.get(normalize_class_name(name))) is None:
                raise LabelError(f"category_name {name!r} is not one of {', '.join(category_ids)}")
        elif (category_id := int(category_id) if isinstance(category_id, str) else category_id) not in category_names:
            raise LabelError(f"category_id {category_id!r} is not one of {sorted(category_names)}")
        return int(category_id)

    table = np.empty((len(records), 7))
    for row, record in enumerate(records):
        try:
            x, y, width, height = record["bbox"]
            image_id = resolve_image(record.get("image_id"), record.get("file_name"))
            category_id = resolve_category(record["category_id"], record.get("category_name"))
            table[row] = image_id, x, y, width, height, record["score"], category_id
        except MALFORMED_ERRORS as error:
            expected = "expected image_id, category_id, score and a bbox of four numbers"
            raise LabelError(
                f"{path}: result {row + 1}: {error if isinstance(error, LabelError) else expected}"
            ) from None
    valid = (np.abs(table[:, 1:6]) <= MAX_VALUE).all(1) & (table[:, 3:5] >= 0).all(1)
    if not valid.all():
        raise LabelError(f"{path}: result {np.argmin(valid) + 1}: a value is not finite, or a size is negative")
    return table


def _parse_numeric_names(scenes: Sequence[str]) -> dict[str, int] | None:
    numbers = {name: int(name) for name in scenes if name.isdecimal() and len(name) < 16}
    return numbers if len(set(numbers.values())) == len(scenes) else None


def _get_upright_box(annotation: dict[str, Any]) -> list[float]:
    shape = parse_annotation({key: annotation.get(key) for key in ("bbox", "attributes")})
    if shape.is_rotated_box:
        return to_xywh(np.array([to_coords(shape.points, False)]))[0].round(9).tolist()
    x, y, width, height, *radians = map(float, annotation["bbox"])
    return [x - width / 2, y - height / 2, width, height] if radians else [x, y, width, height]


FORMAT = Format(
    lambda directory, run: write_results(directory / "coco.json", run.detections, run.names, run.image_ids),
    ("coco.json",),
    read_label_set=read_label_set,
    description="COCO JSON: boxes, rotated boxes or polygons",
)

"""COCO annotation files as labelling tools write them: boxes, rotated boxes and polygons."""

import math
from collections import defaultdict
from typing import Any

from smalltargets.errors import InputError, LabelError
from smalltargets.formats.json_files import MALFORMED_ERRORS, read_json
from smalltargets.formats.label_set import IGNORED_CLASS, LabelSet, Shape, create_box
from smalltargets.formats.layout import SourceFile
from smalltargets.split_lists import find_split_in_name


def read_label_set(labels: LabelSet) -> None:
    for file in labels.list_files(".json"):
        content = read_json(file.path)
        if isinstance(content, dict) and isinstance(content.get("images"), list) and "categories" in content:
            try:
                _read_file(content, file, labels)
            except InputError:
                raise
            except MALFORMED_ERRORS as error:
                raise LabelError(f"{file.path} is not a COCO annotation file: {error!r}") from error
            labels.read_paths.add(file.path)


def _read_file(content: dict[str, Any], file: SourceFile, labels: LabelSet) -> None:
    names = {str(each["id"]): str(each["name"]).strip() for each in content["categories"]}
    images = {str(each["id"]): each for each in content["images"]}
    if len(images) < len(content["images"]) or len(names) < len(content["categories"]):
        raise LabelError(f"{file.path}: two images or categories have the same id")
    shapes, used_ids = defaultdict[str, list[Shape]](list), set()
    for number, annotation in enumerate(get_annotations(content), 1):
        image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
        if image_id not in images or category_id not in names:
            raise LabelError(f"{file.path}: annotation {number} has an unknown image_id or category_id")
        shapes[image_id].append(parse_annotation(annotation, names[category_id]))
        used_ids.add(category_id)
    # Roboflow adds a category without objects, as the parent of the others.
    parents = {str(each.get("supercategory")) for each in content["categories"]}
    dummy_ids = {str(each["id"]) for each in content["categories"] if each.get("supercategory") == "none"} - used_ids
    ordered_ids = sorted(names, key=lambda key: key.zfill(20))
    labels.names += [names[key] for key in ordered_ids if key not in dummy_ids or names[key] not in parents]
    split = find_split_in_name(file.path.stem.lower())
    for image_id, image in images.items():
        name = str(image.get("file_name") or image["filename"])
        if found := labels.find_image(name, file, split):
            size = float(image.get("width") or 0), float(image.get("height") or 0)
            labels.add_image(found, file.path, shapes[image_id], size, split)
        else:
            labels.skip_missing_image(name, len(shapes[image_id]))


def get_annotations(content: dict[str, Any]) -> list[dict[str, Any]]:
    return content.get("annotations") or content.get("annotation") or []  # the second is HIT-UAV's key


def parse_annotation(annotation: dict[str, Any], name: str = "") -> Shape:
    """CVAT stores a rotated box unrotated, with its angle as an attribute; HIT-UAV as centre, size and radians."""
    box, attributes = list(map(float, annotation.get("bbox") or ())), annotation.get("attributes")
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    segmentation = annotation.get("segmentation")
    rings = segmentation if isinstance(segmentation, list) else []
    outline = [float(value) for ring in rings for value in (ring if isinstance(ring, list) else [ring])]
    if len(box) not in (0, 4, 5) or (box[4:] and abs(box[4]) > math.tau):
        raise ValueError(f"bbox={box} is neither x, y, width, height nor a centre, a size and radians")
    if min(box[2:4], default=0) < 0:
        shape = Shape(name, defect="negative width or height")
    elif box[4:]:
        x, y, width, height, radians = box
        shape = create_box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), radians)
    elif len(outline) >= 6 and not len(outline) % 2 and not degrees and _is_same_extent(outline, box):
        shape = Shape(name, outline[:-2] if outline[:2] == outline[-2:] else outline)
    elif box:
        shape = create_box(name, (box[0], box[1], box[0] + box[2], box[1] + box[3]), math.radians(degrees))
    else:
        shape = Shape(name, defect="object without a box")
    is_ignored = annotation.get("ignore") or (
        annotation.get("iscrowd") and attributes is None
    )  # CVAT's masks are crowds
    return shape._replace(is_ignored=True) if is_ignored or IGNORED_CLASS.fullmatch(name) else shape


def _is_same_extent(outline: list[float], box: list[float]) -> bool:
    """An outline may cover only an object's visible part, or be stale after its box was edited."""
    if not any(box[2:]):
        return True
    extent = min(outline[::2]), min(outline[1::2]), max(outline[::2]), max(outline[1::2])
    expected = box[0], box[1], box[0] + box[2], box[1] + box[3]
    return len(outline) == 8 or all(abs(a - b) <= 1.5 for a, b in zip(extent, expected, strict=True))

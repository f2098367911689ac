"""XML labels: Pascal VOC, with roLabelImg's and CVAT's rotations and Roboflow's polygons, and CVAT's own format."""

import math
import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from smalltargets.errors import LabelError
from smalltargets.files import require_size
from smalltargets.formats.base import Format
from smalltargets.formats.label_set import LabelSet, Shape, create_box
from smalltargets.formats.layout import SourceFile
from smalltargets.formats.rows import MAX_RESULT_BYTES


def read_label_set(labels: LabelSet) -> None:
    for file in labels.list_files(".xml"):
        if file.path.name.lower().endswith(".aux.xml"):
            continue
        require_size(file.path, MAX_RESULT_BYTES)
        try:
            root = ElementTree.fromstring(file.path.read_bytes().lstrip())
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise LabelError(f"{file.path} is not valid XML: {error}") from error
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if read_file := {"annotation": _read_voc, "annotations": _read_cvat}.get(root.tag):
            read_file(root, file, labels)
            labels.read_paths.add(file.path)


def _read_voc(root: Element, file: SourceFile, labels: LabelSet) -> None:
    try:
        shapes = [_parse_voc_object(each) for each in root.iterfind("object")]
        size = _parse_number(root.findtext("size/width") or "0"), _parse_number(root.findtext("size/height") or "0")
    except ValueError as error:
        raise LabelError(f"{file.path}: {error}") from error
    # The file's own name comes first, since <filename> is stale once an image has been renamed.
    stated_name = (root.findtext("filename") or "").strip()
    names = (stated_name, file.relative_stem) if file.path.stem in stated_name else (file.relative_stem, stated_name)
    if image := labels.find_image(names[0], file) or labels.find_image(names[1], file):
        labels.add_image(image, file.path, shapes, size)
    else:
        labels.skip_missing_image(file.path.stem, len(shapes))


def _parse_voc_object(element: Element) -> Shape:
    def parse_values(parent: str, *keys: str) -> list[float]:
        return [_parse_number(element.findtext(f"{parent}/{key}"), f"<{parent}><{key}>") for key in keys]

    name = (element.findtext("name") or "").strip()
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    if element.find("robndbox") is not None:
        x, y, width, height, angle = parse_values("robndbox", "cx", "cy", "w", "h", "angle")
        return create_box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), angle, is_difficult)
    if keys := [each.tag for each in element.iterfind("polygon/*") if re.fullmatch(r"x\d+", each.tag)][2:]:
        numbers = [key[1:] for key in ("x1", "x2", *keys)]
        return Shape(name, parse_values("polygon", *(axis + n for n in numbers for axis in "xy")), False, is_difficult)
    if element.find("bndbox") is None:
        return Shape(name, defect="object without a box")
    degrees = _parse_number(element.findtext("attributes/attribute[name='rotation']/value") or "0")
    return create_box(name, parse_values("bndbox", "xmin", "ymin", "xmax", "ymax"), math.radians(degrees), is_difficult)


def _read_cvat(root: Element, file: SourceFile, labels: LabelSet) -> None:
    if root.find("track") is not None:
        raise LabelError(f'{file.path} holds video tracks: export the task as "CVAT for images" or COCO')
    labels.names += [(each.text or "").strip() for each in root.iterfind("meta/*/labels/label/name")]
    for element in root.iterfind("image"):
        name = element.get("name", "")
        try:
            shapes = [_parse_cvat_shape(each) for each in element if each.tag != "tag"]
            size = _parse_number(element.get("width", "0")), _parse_number(element.get("height", "0"))
        except ValueError as error:
            raise LabelError(f"{file.path}: image {name}: {error}") from error
        if image := labels.find_image(name, file):
            labels.add_image(image, file.path, shapes, size)
        else:
            labels.skip_missing_image(name, len(shapes))


def _parse_cvat_shape(element: Element) -> Shape:
    def parse_values(*keys: str) -> list[float]:
        return [_parse_number(element.get(key), key) for key in keys]

    name, radians = element.get("label", ""), math.radians(_parse_number(element.get("rotation", "0")))
    match element.tag:
        case "box":
            return create_box(name, parse_values("xtl", "ytl", "xbr", "ybr"), radians)
        case "ellipse":
            x, y, x_radius, y_radius = parse_values("cx", "cy", "rx", "ry")
            return create_box(name, (x - x_radius, y - y_radius, x + x_radius, y + y_radius), radians)
        case "mask":
            left, top, width, height = parse_values("left", "top", "width", "height")
            return create_box(name, (left, top, left + width, top + height))
        case "polygon":
            points = [_parse_number(each, "points") for each in re.split("[,;]", element.get("points", ""))]
            if len(points) >= 6 and not len(points) % 2:
                return Shape(name, points)
    return Shape(name, defect="point, line or other shape without an area")


def _parse_number(text: str | None, what: str = "a value") -> float:
    try:
        if math.isfinite(value := float((text or "").replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ValueError(f"{what} is {(text or 'missing').strip()[:30]!r}, expected a number")


FORMAT = Format(read_label_set=read_label_set, description="Pascal VOC or CVAT XML")

"""A contact sheet of prepared images with their labels drawn."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from smalltargets.formats import yolo
from smalltargets.io.contrast import to_8bit
from smalltargets.io.images import encode_image, read_image

_CELL = 480
_COLUMNS = 4
_CELLS = 12
_LINE = 24


def draw_contact_sheet(images: Sequence[Path], names: Sequence[str]) -> bytes:
    """A JPEG of images spread evenly over the list. Labels are read back from disk, as a trainer would read them."""
    count = min(len(images), _CELLS)
    chosen = [images[index * len(images) // count] for index in range(count)]
    hues = np.array([[(37 * number % 180, 255, 255) for number in range(len(names))]], np.uint8)
    colours = cv2.cvtColor(hues, cv2.COLOR_HSV2BGR)[0].tolist()
    cells = [_draw_cell(image, colours) for image in chosen]
    cells += [np.zeros_like(cells[0])] * (-count % _COLUMNS)
    rows = [np.hstack(cells[start : start + _COLUMNS]) for start in range(0, count, _COLUMNS)]
    for start in range(0, len(names), 2 * _COLUMNS):
        legend = np.zeros((_LINE, _COLUMNS * _CELL, 3), np.uint8)
        for column, name in enumerate(names[start : start + 2 * _COLUMNS]):
            _draw_caption(legend, name, column * _CELL // 2, colours[start + column])
        rows.append(legend)
    return encode_image(".jpg", np.vstack(rows))


def _draw_cell(path: Path, colours: Sequence[Sequence[int]]) -> np.ndarray:
    image = to_8bit(read_image(path))
    scale = (_CELL - 4) / max(image.shape[:2])
    width, height = (max(round(side * scale), 1) for side in image.shape[1::-1])
    image = np.array(np.broadcast_to(np.atleast_3d(cv2.resize(image, (width, height))), (height, width, 3)), order="C")
    if (label := yolo.get_label_path(path)).is_file():
        objects = yolo.read_labels(label, (width, height), len(colours))
        for corners, number in zip(objects.corners.round().astype(np.int32), objects.classes, strict=True):
            cv2.polylines(image, [corners], True, colours[number])
    cell = np.zeros((_LINE + _CELL, _CELL, 3), np.uint8)
    cell[_LINE : _LINE + height, :width] = image
    _draw_caption(cell, f"{path.parent.name}/{path.stem}", 0, (255, 255, 255))
    return cell


def _draw_caption(image: np.ndarray, text: str, left: int, colour: Sequence[int]) -> None:
    printable = text.encode(errors="replace").decode()
    cv2.putText(image, printable, (left + 4, _LINE - 7), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, 1, cv2.LINE_AA)

"""Images in which a target of a few pixels can be seen."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from gidnet.frames import find_valid_pixels
from gidnet.stretch import Stretch
from smalltargets.files import atomic_path, escape_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gidnet.inference.result import Target

_TRUTH, _PREDICTED, _TEXT = (0, 220, 0), (60, 60, 255), (0, 255, 255)
_CELL, _CLOSE_UP, _COLUMNS = 192, 32, 4


def to_display_image(frame: np.ndarray) -> np.ndarray:
    """8-bit BGR: an 8-bit frame as it is, any other stretched."""
    if frame.dtype != np.uint8:
        frame = _normalize_to_uint8(np.nan_to_num(Stretch(limit=1)(np.asarray(frame), find_valid_pixels(frame))))
    return cv2.cvtColor(np.asarray(frame), cv2.COLOR_GRAY2BGR)


def draw_overlay(frame: np.ndarray, targets: Sequence[Target], labels: Sequence[str]) -> np.ndarray:
    """Ring each target well clear of its pixels, so that it is marked and not hidden."""
    image = to_display_image(frame)
    weight = max(round(max(frame.shape) / 1000), 1)
    for target, label in zip(targets, labels, strict=True):
        left, top, right, bottom = target.box_xyxy
        x, y, radius = round(target.x), round(target.y), max(right - left, bottom - top) // 2 + 9 * weight
        cv2.circle(image, (x, y), radius, _PREDICTED, weight, cv2.LINE_AA)
        _draw_text(image, label, (x + radius, max(y - radius, 10 * weight)), weight)
    return image


def draw_close_up(
    frame: np.ndarray, truth: np.ndarray, predicted: np.ndarray, centre_xy: tuple[float, float], caption: str = ""
) -> np.ndarray:
    """The whole frame beside an enlargement, with the truth outlined in green and the prediction in red."""
    left, top = (
        max(min(round(at) - _CLOSE_UP // 2, side - _CLOSE_UP), 0)
        for at, side in zip(centre_xy, frame.shape[::-1], strict=True)
    )
    window = np.s_[top : top + _CLOSE_UP, left : left + _CLOSE_UP]
    enlarged = to_display_image(
        _enlarge_to_cell(_normalize_to_uint8(np.nan_to_num(np.asarray(frame[window], np.float32))))
    )
    for mask, colour, weight in ((truth, _TRUTH, 3), (predicted, _PREDICTED, 1)):
        outlines, _ = cv2.findContours(
            _enlarge_to_cell(mask[window].astype(np.uint8)), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
        )
        cv2.drawContours(enlarged, outlines, -1, colour, weight)
    whole = cv2.resize(to_display_image(frame), (_CELL, _CELL), interpolation=cv2.INTER_AREA)
    corners = np.array(((left, top), (left + _CLOSE_UP, top + _CLOSE_UP))) * _CELL // frame.shape[::-1]
    cv2.rectangle(whole, corners[0].tolist(), corners[1].tolist(), _TEXT)
    cell = np.hstack((whole, enlarged))
    _draw_text(cell, caption, (4, 14))
    return cell


def tile_cells(cells: Sequence[np.ndarray]) -> np.ndarray:
    """Close-ups in rows."""
    rows = max(-(-len(cells) // _COLUMNS), 1)
    grid = np.zeros((rows * _COLUMNS, _CELL + 4, 2 * _CELL + 4, 3), np.uint8)
    for index, cell in enumerate(cells):
        grid[index, 2:-2, 2:-2] = cell
    return np.vstack([np.hstack(list(row)) for row in np.split(grid, rows)])


def save_figure(path: Path, figure: Figure) -> None:
    figure.subplots_adjust(left=0.65 / figure.get_figwidth(), right=0.98, bottom=0.16, wspace=0.3)
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png")


def _normalize_to_uint8(values: np.ndarray) -> np.ndarray:
    return ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)


def _enlarge_to_cell(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pixels, (_CELL, _CELL), interpolation=cv2.INTER_NEAREST_EXACT)


def _draw_text(image: np.ndarray, text: str, at_xy: tuple[int, int], weight: int = 1) -> None:
    cv2.putText(image, escape_name(text), at_xy, cv2.FONT_HERSHEY_SIMPLEX, 0.4 * weight, _TEXT, weight, cv2.LINE_AA)

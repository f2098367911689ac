"""Detections as one CSV table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from smalltargets.formats.base import Format, Predictions
from smalltargets.io.sinks import write_csv

_FILE_NAME = "detections.csv"


def write_predictions(directory: Path, predictions: Predictions) -> None:
    corners = [f"{axis}{number}" for number in range(1, 5) for axis in "xy"] if predictions.oriented else []
    header = ["scene", "class", "name", "score", "xmin", "ymin", "xmax", "ymax", *corners]
    write_csv(directory / _FILE_NAME, header, _format_rows(predictions))


def _format_rows(predictions: Predictions) -> Iterator[list[object]]:
    for scene, objects in predictions.detections.items():
        boxes = np.hstack([objects.xyxy, objects.coords]) if objects.oriented else objects.coords
        rows = np.column_stack([objects.scores.round(6), boxes.round(2)]).tolist()
        for class_index, row in zip(objects.classes.tolist(), rows, strict=True):
            yield [scene, class_index, predictions.names[class_index], *row]


FORMAT = Format(write_predictions, (_FILE_NAME,))

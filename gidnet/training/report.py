"""A run's metrics CSV, curves and sample predictions."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from gidnet.scoring.box_metrics import BOX_METRICS
from gidnet.visualization import draw_close_up, save_figure, tile_cells
from smalltargets.io.images import write_image
from smalltargets.io.sinks import write_csv

SAMPLE_COUNT = 12
METRICS = ("IoU", "nIoU", "Pd", "Fa", "F1", *BOX_METRICS)
HEADLINE_METRICS = ("IoU", "Pd", "Fa", "hit_rate", "false_alarms_per_frame")
_COLUMNS = ("epoch", "step", "seconds", "lr", "loss", *METRICS)


class SamplePrediction(NamedTuple):
    image: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray


def write_history(out: Path, history: list[dict[str, Any]]) -> None:
    write_csv(out / "metrics.csv", _COLUMNS, ([row.get(column) for column in _COLUMNS] for row in history))


def write_plots(out: Path, history: list[dict[str, Any]], samples: list[SamplePrediction]) -> None:
    keys = [key for key in ("loss", *HEADLINE_METRICS) if any(row.get(key) is not None for row in history)]
    figure = Figure((3.2 * len(keys), 3))
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        axes.plot(*np.array([(row["epoch"], row[key]) for row in history if row.get(key) is not None]).T, ".-")
        axes.set(xlabel="epoch", title="training loss" if key == "loss" else f"validation {key}")
    save_figure(out / "curves.png", figure)

    cells = []
    for image, truth, predicted in samples:
        y, x = np.unravel_index(np.argmax(truth if truth.any() else predicted), truth.shape)
        cells.append(draw_close_up(image, truth, predicted, (float(x), float(y))))
    write_image(out / "samples.png", tile_cells(cells))

"""An evaluation's curves, as an image and a CSV, and its sheet of worst cases."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from gidnet.scoring.box_metrics import BoxCounts
from gidnet.scoring.evaluate import Evaluation
from gidnet.visualization import save_figure, tile_cells
from smalltargets.io.images import write_image
from smalltargets.io.sinks import write_csv

_PLOTS = (
    ("ROC", "FPR", "false positives per million pixels", "recall", "true positive rate (%)"),
    ("Pd-Fa", "Fa", "Fa (per million pixels)", "Pd", "Pd (%)"),
    ("Precision-recall", "recall", "recall (%)", "precision", "precision (%)"),
)


def write_report(out: Path, evaluation: Evaluation) -> None:
    curves = evaluation.counts.compute_curves()
    write_csv(out / "curves.csv", ("threshold", *curves), zip(evaluation.thresholds, *curves.values(), strict=True))
    figure = Figure((12, 3.6))
    for axes, (title, x, x_label, y, y_label) in zip(figure.subplots(1, len(_PLOTS)), _PLOTS, strict=True):
        axes.plot(curves[x], curves[y], ".-", markersize=3)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
    save_figure(out / "curves.png", figure)
    write_image(out / "worst.png", tile_cells([cell for kind in evaluation.worst.values() for _, _, cell in kind]))


def write_box_report(output_directory: Path, counts: BoxCounts, thresholds: np.ndarray) -> None:
    """The trade between hits and false alarms over `thresholds`."""
    curves = counts.compute_curves(thresholds)
    write_csv(output_directory / "curves.csv", ("threshold", *curves), zip(thresholds, *curves.values(), strict=True))
    figure = Figure((12, 3.6))
    hits, false_alarms = (
        ("hit rate (%)", curves["hit_rate"]),
        ("false alarms per frame", curves["false_alarms_per_frame"]),
    )
    plots = ((false_alarms, hits), (("threshold", thresholds), hits), (("threshold", thresholds), false_alarms))
    for axes, ((x_label, x), (y_label, y)) in zip(figure.subplots(1, len(plots)), plots, strict=True):
        axes.plot(x, y, ".-", markersize=3)
        axes.set(xlabel=x_label, ylabel=y_label)
    save_figure(output_directory / "curves.png", figure)

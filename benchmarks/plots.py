"""Plots of accuracy against latency, from the figures in the manual's tables."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from timing import create_parser

DOCS = Path(__file__).resolve().parents[1] / "docs"


def read_number(page, row_start, column_index):
    """The first number in a cell of the first table row that starts with the cells `row_start`."""
    lines = (DOCS / page).read_text(encoding="utf-8").splitlines()
    cell = next(line for line in lines if line.startswith(f"| {row_start} |")).split("|")[1:-1][column_index]
    return float(re.search(r"[\d.]+", cell)[0]) * (1000 if cell.endswith(" s ") else 1)


def write_plot(name, points, **settings):
    """`points` maps a label to its milliseconds, its accuracy, and whether it is a peer."""
    axes = (figure := Figure((6, 3.4), layout="constrained")).subplots()
    for label, (milliseconds, accuracy, is_peer) in points.items():
        axes.plot(milliseconds, accuracy, "s" if is_peer else "o", color="grey" if is_peer else "C0")
        axes.annotate(label, (milliseconds, accuracy), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set(**settings)
    axes.margins(0.15)
    figure.savefig(DOCS / name, dpi=90)


def plot_aclc():
    points = {}
    for name in ("yolo11n", "yolo26n", "aclc", "aclc-p2"):
        row, column_index = ("aclc", 2) if name == "yolo11n" else (name, 3)
        milliseconds = read_number("speed.md", f"`{row}` forward, OpenVINO fp32", column_index)
        points[name] = milliseconds, read_number("aclc-results.md", f"`{name}.yaml`", 1), name.startswith("yolo")
    write_plot("aclc-latency.png", points, xlabel="forward time at 640 px, OpenVINO (ms)", ylabel="VisDrone-548 mAP")


def plot_gidnet():
    def read_time(name, column_index=3):
        return read_number("speed.md", f"{name}, 256x256", column_index)

    def read_shipped(column_index):
        return read_number("gidnet-model-card.md", "SIRST at 256", column_index)

    long_run = read_number("gidnet-results.md", "SIRST | `gidnet-lite`", 5)
    published = read_number("gidnet-results.md", "| The paper", 5)
    points = {
        "the paper's figure,\neager": (read_time("`gidnet`", 2), published, True),
        "gidnet-lite, trained\non SIRST alone": (read_time("`gidnet-lite`"), long_run, False),
        "gidnet-n": (read_time("`gidnet-n`"), read_shipped(1), False),
        "gidnet-t": (read_time("`gidnet-t`"), read_shipped(2), False),
        "gidnet-lite": (read_time("`gidnet-lite`"), read_shipped(3), False),
        "Top-Hat": (read_time("Top-Hat"), read_shipped(4), True),
    }
    write_plot("gidnet-latency.png", points, xlabel="time for a 256x256 frame (ms)", ylabel="SIRST IoU", xscale="log")


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    plot_aclc()
    plot_gidnet()

"""`gidnet predict` as users run it, from the start of the process: time and peak memory."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from generated import infrared_frame
from timing import Comparison, run_comparisons, run_measured

from smalltargets.io.images import write_image


def compare(_):
    rng, environment = np.random.default_rng(1), os.environ | {"XDG_CACHE_HOME": str(Path.cwd() / "cache")}
    for name, side in (("small.png", 256), ("large.png", 4096)):
        write_image(Path(name), infrared_frame(rng, side, side)[0])
    runs = {"256x256, first run": ["small.png"], "256x256": ["small.png"] * 5, "4096x4096": ["large.png"]}
    for name, sources in runs.items():
        command = [sys.executable, "-m", "gidnet.predict", "--device", "cpu", "--out"]
        results = [run_measured([*command, tempfile.mkdtemp(dir="."), each], env=environment) for each in sources]
        seconds, peak = map(statistics.median, zip(*results, strict=True))
        yield Comparison(f"`gidnet predict`, {name}", seconds=seconds, remark=f"{peak:,.0f} MB")


if __name__ == "__main__":
    run_comparisons(__doc__, compare)

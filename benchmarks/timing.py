"""What the benchmarks share: timing, peak memory and the result table."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from smalltargets.hardware import cpu_has_bf16, get_core_count, get_cpu_name

_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Comparison(NamedTuple):
    """A row of the speed table."""

    work: str
    peer: str = ""
    peer_seconds: float | None = None
    seconds: float = 0.0
    remark: str = ""

    def format_cells(self):
        if self.peer_seconds is None:
            return [self.work, "", "", format_seconds(self.seconds), "", self.remark]
        times = map(format_seconds, (self.peer_seconds, self.seconds))
        return [self.work, self.peer, *times, f"{self.peer_seconds / self.seconds:.2f}x", self.remark]


def format_seconds(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.1f} ms"


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="directory of the public data sets")
    return parser


def run_comparisons(description, *comparers):
    """Print the rows of each `comparer(args)` as one table. They run in a temporary working directory."""
    parser = create_parser(description)
    parser.add_argument("--weights", type=Path, help="a detection model for scenes (default: DATA's COCO YOLO11n)")
    parser.add_argument("--hit-uav", type=Path, help="the data.yaml of HIT-UAV, prepared with --tile 0")
    args, rows = parser.parse_args(), []
    vars(args).update({name: path.resolve() for name, path in vars(args).items() if path})
    os.environ["YOLO_OFFLINE"] = "true"
    for compare in comparers:
        with tempfile.TemporaryDirectory() as directory, chdir(directory), redirect_stdout(sys.stderr):
            for comparison in compare(args):
                rows.append(comparison.format_cells())
                print(*rows[-1], sep="; ", flush=True)
    print_table(["Work", "Peer", "Peer's time", "Our time", "Ratio", "Remark"], rows)


def median_seconds(call, repeats=10, warmup=2):
    times = []
    for _ in range(warmup + repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmup:])


def time_in_turns(calls, round_count=8, repeats=3, warmup=1):
    """Median seconds of each named call. They take turns, so a change in the machine's speed affects all alike."""
    rounds = [{name: median_seconds(call, repeats, warmup) for name, call in calls.items()} for _ in range(round_count)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def run_measured(command, **options):
    """Run a command; return its seconds and its peak resident memory in MB."""
    # A child's peak starts at its parent's, so the parent must be a small process.
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    seconds, kilobytes = subprocess.run(launcher, stdout=subprocess.PIPE, check=True, **options).stdout.split()
    return float(seconds), int(kilobytes) / 1024


def print_table(header, rows):
    print(f"\n{get_core_count()} cores of {get_cpu_name()}, {'with' if cpu_has_bf16() else 'without'} bf16\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)

"""Each command in a process of its own: killed, out of disk space, and given bad files under a memory cap."""

import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

resource = pytest.importorskip("resource")

MEMORY_CAP = 3 << 30
TINY_NETWORK = "--set crops=[32] 'architecture={widths: [16,16], encoder_blocks: [0,0], decoder_blocks: [1]}'"
COMMANDS = {  # the words, and the results that must not depend on what went wrong before
    "prepare visdrone": ("smalltargets prepare visdrone VisDrone out", "**/[!.]*"),
    "prepare dota": ("smalltargets prepare dota DOTA out --tile 64 --overlap 32", "**/[!.]*"),
    "prepare sirst": ("smalltargets prepare sirst SIRST out", "**/[!.]*"),
    "gidnet.train": (f"gidnet.train --data SIRST --out out --epochs 2 {TINY_NETWORK}", "*.png"),
    "gidnet.predict": ("gidnet.predict frames flight.mp4 --out out", "**/[!.]*"),
    "gidnet.val": ("gidnet.val --data SIRST --weights model.safetensors --out out", "[!.]*"),
    "aclc predict": ("ultralytics_aclc.cli predict model=best.pt source=scenes conf=0.01 project=. name=out", "*.csv"),
    "aclc val": ("ultralytics_aclc.cli val model=best.pt data=data.yaml project=. name=out", "scores.json"),
}
SLOW_COMMANDS = ("gidnet.train", "gidnet.val", "aclc val")
READERS = {
    **{name: words for name, (words, _) in COMMANDS.items()},
    "score dota": "smalltargets score dota DOTA/val dota-results.zip",
    "score coco": "smalltargets score coco data.yaml predictions.json",
}


def start_command(words, limits=None):
    def apply_limits():
        for kind, limit in (limits or {}).items():
            resource.setrlimit(kind, (limit, limit))

    resume = ["--resume"] * Path("out/last.safetensors").exists()
    command = [sys.executable, "-B", "-m", *shlex.split(words), *resume]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=apply_limits
    )


def wait_for_exit(process):
    message = process.communicate(timeout=200)[1]
    assert "Traceback" not in message, message
    return process.returncode, message


def read_results(pattern):
    return {path: path.read_bytes() for path in Path("out").glob(pattern) if path.is_file()}


def wait_for_output(process):
    """Return once the command has written something new."""
    before = set(Path("out").rglob("*"))
    while process.poll() is None and set(Path("out").rglob("*")) <= before:
        time.sleep(0.005)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_COMMANDS)) for name in COMMANDS]
)
def test_after_kills_and_a_full_disk_a_rerun_gives_the_clean_result(directory, name):
    words, pattern = COMMANDS[name]
    assert wait_for_exit(start_command(words))[0] == 0
    clean = read_results(pattern)
    largest = max(path.stat().st_size for path in Path("out").rglob("*") if path.is_file())
    shutil.rmtree("out")

    code, message = wait_for_exit(start_command(words, {resource.RLIMIT_FSIZE: largest // 2}))
    assert code == 1 and ("File too large" in message or "disk is full" in message)
    moments = random.Random(0)
    for _ in range(2):
        wait_for_output(process := start_command(words))
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        wait_for_exit(process)
    assert wait_for_exit(start_command(words))[0] == 0
    assert clean and read_results(pattern) == clean


def test_a_disk_that_fills_in_the_middle_of_a_video_is_named(directory):
    assert wait_for_exit(start_command("gidnet.predict frames/scene_000.png"))[0] == 0
    code, message = wait_for_exit(
        start_command("gidnet.predict flight.mp4 --threshold 1e-9 --no-track", {resource.RLIMIT_FSIZE: 500})
    )
    assert code == 1 and ("File too large" in message or "disk is full" in message)


def empty_file(path):
    path.write_bytes(b"")


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def oversize_file(path):
    os.truncate(path, 8 << 30)  # a hole, which takes no space


@pytest.mark.parametrize("damage", [empty_file, truncate_file, oversize_file])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("prepare visdrone", "VisDrone/*-val/images/*.jpg"),
        ("prepare dota", "DOTA/val/images/*.png"),
        ("prepare sirst", "SIRST/masks/*.png"),
        ("gidnet.train", "SIRST/images/*.png"),
        ("gidnet.predict", "frames/*.png"),
        ("gidnet.val", "model.safetensors"),
        ("aclc predict", "scenes/*.png"),
        ("aclc val", "images/*.png"),
        ("score dota", "dota-results.zip"),
        ("score coco", "predictions.json"),
    ],
)
def test_a_damaged_file_is_named(directory, name, file, damage):
    damage(path := min(directory.glob(file)))
    code, message = wait_for_exit(start_command(READERS[name], {resource.RLIMIT_DATA: MEMORY_CAP}))
    assert code == 1 and path.name in message


@pytest.mark.parametrize(
    ("name", "file"),
    [("prepare sirst", "SIRST/train.txt"), ("score coco", "data.yaml"), ("score coco", "labels/0.txt")],
)
def test_an_oversized_text_file_is_refused_unread(directory, name, file):
    oversize_file(Path(file))
    code, message = wait_for_exit(start_command(READERS[name], {resource.RLIMIT_DATA: MEMORY_CAP}))
    assert code == 1 and f"{Path(file).name} is larger than" in message


def test_a_huge_image_is_refused_by_its_header_and_lack_of_memory_is_named(directory):
    for name, side in (("past", 16400), ("within", 16000)):
        cv2.imwrite(f"frames/{name}.png", np.zeros((side, side), np.uint8), (cv2.IMWRITE_PNG_BILEVEL, 1))
    assert (
        wait_for_exit(start_command("gidnet.predict frames/scene_000.png"))[0] == 0
    )  # converts the weights, which takes torch
    code, message = wait_for_exit(
        start_command("gidnet.predict frames --out out", {resource.RLIMIT_DATA: MEMORY_CAP // 2})
    )
    assert code == 1 and "past.png is 16400x16400" in message and "within.png: out of memory" in message
    assert len(list(Path("out/masks").iterdir())) == 13

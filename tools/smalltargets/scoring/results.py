"""Scoring result files."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from smalltargets.archives import unpack_archive
from smalltargets.datasets import open_split
from smalltargets.errors import InputError
from smalltargets.formats import dota, visdrone
from smalltargets.objects import Objects, Split
from smalltargets.scoring.coco import score_coco, score_coco_file
from smalltargets.scoring.dota import score_dota
from smalltargets.scoring.visdrone import score_visdrone

log = logging.getLogger(__name__)


def score_files(
    protocol: str,
    dataset: Path,
    results: Path,
    split: str = "val",
    task: int | None = None,
    version: str | None = None,
    classes: Sequence[str] = (),
    missing: str = "error",
    max_detections: int | None = None,
) -> dict[str, Any]:
    """Score result files, as `smalltargets score` does. The other arguments are that command's options.

    Args:
        protocol: "visdrone", "dota" or "coco".
        dataset: A split's directory, a data.yaml or, for COCO, an annotation file.
        results: A directory or zip of result files or, for COCO, a results list.

    Returns:
        The protocol's name, its metrics in percent, and the image count.

    Raises:
        InputError: A file is missing or malformed, or a result matches no image or class.
    """
    if protocol not in ("visdrone", "dota", "coco"):
        raise InputError(f"the protocol must be visdrone, dota or coco, not {protocol}")
    if not results.exists():
        raise InputError(f"{results} does not exist")
    if protocol == "coco" and dataset.suffix.lower() == ".json":
        return score_coco_file(dataset, results, max_detections)
    truth = open_split(dataset, split, None if protocol == "coco" else protocol, version, classes)
    if protocol == "coco" and results.suffix.lower() == ".json":
        return score_coco_file(truth, results, max_detections)
    with _open_as_directory(results) as directory:
        if protocol == "visdrone" or (protocol == "coco" and truth.kind == "visdrone"):
            detections = _read_visdrone(truth, directory, missing)
        else:
            task, detections = _read_dota(truth, directory, task, fixed_classes=bool(version or classes))
    if protocol == "coco":
        return score_coco(truth, detections, max_detections)
    return score_dota(truth, detections, task or 1) if protocol == "dota" else score_visdrone(truth, detections)


@contextmanager
def _open_as_directory(results: Path) -> Iterator[Path]:
    if results.suffix.lower() != ".zip" or results.is_dir():
        yield results
        return
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch) / results.name
        unpack_archive(results, directory, lambda path, size: path.suffix.lower() == ".txt")
        yield directory


def _read_visdrone(truth: Split, directory: Path, missing: str) -> dict[str, Objects]:
    detections = visdrone.read_results(directory, [scene.name for scene in truth.scenes])
    absent = [scene.name for scene in truth.scenes if scene.name not in detections]
    if absent and missing == "error":
        raise InputError(
            f"{directory} has no result file for {len(absent)} of {len(truth.scenes)} images, such as {absent[0]}: "
            "--missing empty counts them as having no detections, and --missing skip scores only the others"
        )
    if missing == "skip":
        truth.scenes = [scene for scene in truth.scenes if scene.name in detections]
    return detections


def _read_dota(truth: Split, directory: Path, task: int | None, fixed_classes: bool) -> tuple[int, dict[str, Objects]]:
    task, files = dota.find_results(directory, task)
    if not fixed_classes and truth.names in dota.NAMES.values():
        # A subset's labels may lack the classes that mark a later version.
        fitting = (names for names in dota.NAMES.values() if {*truth.names, *files} <= set(names))
        truth.names = next(fitting, truth.names)
    labelled = Objects.concatenate([scene.objects for scene in truth.scenes if scene.objects]).classes
    for number, name in enumerate(truth.names):
        if dota.to_file_label(name) not in files and number in labelled:
            log.warning("%s has no result file for %s, which counts as no detections", directory, name)
    return task, dota.read_results(files, task, [scene.name for scene in truth.scenes], truth.names)

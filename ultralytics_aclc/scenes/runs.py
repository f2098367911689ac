"""A run over many scenes and videos: a task for each, and then the reports."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from smalltargets.distributed import get_rank, wait_for_ranks
from smalltargets.errors import MissingPositionError
from smalltargets.io.georeference import read_georeference
from smalltargets.io.images import encode_image
from smalltargets.jobs.journal import hash_values
from smalltargets.jobs.output_directory import OutputDirectory, Transaction
from smalltargets.jobs.runner import ProgressCallback, Task, run_tasks
from smalltargets.jobs.signals import defer_signals, stop_requested
from smalltargets.maps.files import write_geojson
from smalltargets.maps.ground import GroundScene
from smalltargets.objects import Objects
from ultralytics_aclc.scenes.detector import SceneDetector
from ultralytics_aclc.scenes.preview import draw_preview
from ultralytics_aclc.scenes.reports import REPORT_NAMES, Outputs, Run, count_objects, write_reports

log = logging.getLogger(__name__)

_SCENE_FORMATS = ("preview", "geojson")
_OUTPUTS = ("previews", "geojson", "records", "tracks", "scores.json", *REPORT_NAMES)
_WORKER_COUNT = 2  # one scene is decoded or written while the other's tiles keep the network busy
_PREVIEW_QUALITY = 85
_NO_GEOREFERENCE = "it has no geotransform, world file or GPS tags"


def open_run_directory(project: str | Path, name: str | None, job: dict[str, Any], overwrite: bool) -> OutputDirectory:
    """An unnamed run is named for its job, so the same command resumes and another overwrites nothing."""
    path = Path(project).expanduser() / (name or f"{job['command']}-{hash_values(job)[:6]}")
    return OutputDirectory(path, job, _OUTPUTS, overwrite=overwrite, remedy="change name=, or pass overwrite=True")


def run_scenes(
    detector: SceneDetector,
    scenes: Mapping[str, Path],
    output: OutputDirectory,
    outputs: Outputs,
    show_progress: bool = True,
    video_tasks: Sequence[Task] = (),
    recordings: Collection[str] = (),
) -> Run:
    """Detect in named scenes, run the videos' tasks, and write the files. Every rank gets the whole result."""
    scene_formats = [name for name in _SCENE_FORMATS if name in outputs.formats]
    tasks = [
        Task(name, [path], partial(_process_scene, detector, name, path, scene_formats), (detector.backend, path))
        for name, path in scenes.items()
    ]
    for name in scenes.keys() & output.results.keys():  # a damaged record, or one without a requested file, is redone
        result = output.results[name]
        if _load_record(output.path, name) is None or not {*scene_formats} <= {*result["record"].get("formats", ())}:
            result["signature"] = None
    files, live = ([task for task in video_tasks if bool(task.inputs) == is_file] for is_file in (True, False))
    run = Run(len(tasks) + len(video_tasks), folder=output.path, names=detector.names)
    with defer_signals():
        for group, worker_count in ((tasks, _WORKER_COUNT), (files, 1), (live, len(live))):
            if group and not stop_requested.is_set():
                report = run_tasks(output, group, worker_count, "scenes", show_progress and group is tasks)
                run.failures |= report.failures
                run.skipped += report.skipped
                if group is live:  # a signal is how a live source ends
                    stop_requested.clear()
        videos = [*recordings, *(task.key for task in video_tasks)]
        _load_results(run, output, scenes, videos, outputs)
        counts = count_objects(run)
        try:
            if get_rank() == 0 and not (stop_requested.is_set() and output.is_complete()):
                finished = {name: {"file": str(scenes[name]), "objects": len(o)} for name, o in run.detections.items()}
                about = {"settings": detector.describe() | {"backend": detector.backend}, "names": run.names}
                with output.open_transaction() as transaction:
                    write_reports(transaction, run, counts, outputs, detector.oriented, about | {"scenes": finished})
                if not stop_requested.is_set():
                    output.remove_stale_files([*scenes, *videos])
                _report_positioning(run)
        finally:
            wait_for_ranks()
    return run


def _process_scene(
    detector: SceneDetector,
    name: str,
    path: Path,
    formats: Sequence[str],
    transaction: Transaction,
    progress: ProgressCallback,
) -> None:
    with closing(detector.open(path)) as source:
        detections = detector.detect(source, progress)
        if "preview" in formats:
            preview = draw_preview(detections, source, detector.names)
            transaction.write(f"previews/{name}.jpg", encode_image(".jpg", preview, _PREVIEW_QUALITY))
    arrays: dict[str, Any] = {"coords": detections.coords, "classes": detections.classes, "scores": detections.scores}
    transaction.record = {"formats": formats}
    try:
        if georeference := read_georeference(path):
            ground = GroundScene.from_pixels(name, detections, source.size, georeference)
            arrays |= ground.to_arrays()
            if "geojson" in formats:
                write_geojson(transaction.stage(f"geojson/{name}.geojson"), [ground], detector.names)
    except MissingPositionError as error:
        transaction.record["unmapped"] = str(error)
    np.savez(transaction.stage(f"records/{name}.npz"), **arrays)


def _load_record(directory: Path, name: str) -> tuple[Objects, GroundScene | None] | None:
    try:
        with np.load(directory / f"records/{name}.npz") as record:
            objects = Objects(record["coords"], record["classes"], record["scores"])
            return objects, GroundScene.from_arrays(name, objects, record) if "lonlat" in record else None
    except Exception:  # missing, or damaged in any of the ways that a zip can be
        return None


def _load_results(
    run: Run, output: OutputDirectory, scenes: Collection[str], videos: Collection[str], outputs: Outputs
) -> None:
    for name in scenes:
        if name not in output.results or not (record := _load_record(output.path, name)):
            continue
        run.detections[name], ground = record
        if ground:
            run.ground.append(ground)
        elif reason := output.results[name]["record"].get("unmapped") or outputs.requires_map * _NO_GEOREFERENCE:
            run.unmapped[name] = reason
    for name in (name for name in videos if name in output.results):
        with suppress(FileNotFoundError):  # it had no frame
            summaries = json.loads((output.path / f"records/{name}.json").read_bytes())
            run.tracks[name] = {int(number): tuple(values) for number, values in summaries.items()}
    if outputs.zones:  # the counts would be too low
        run.failures |= {name: f"it is in no zone's count: {reason}" for name, reason in run.unmapped.items()}


def _report_positioning(run: Run) -> None:
    by_reason = defaultdict(list)
    for name, reason in run.unmapped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        others = f" and {len(names) - 1} more" * (len(names) > 1)
        log.warning("warning: %s%s: only pixel results are written, since %s", names[0], others, reason)
    for method in sorted({scene.method for scene in run.ground if "assuming" in scene.method}):
        log.warning("Ground positions are from %s", method)

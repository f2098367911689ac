"""A video or live source: tiled detection in each frame, tracks, and an annotated copy."""

import json
import logging
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from smalltargets.concurrency import map_eagerly
from smalltargets.files import write_text
from smalltargets.formats import mot
from smalltargets.io.frames import Frame, FrameClock
from smalltargets.io.pixels import to_grey
from smalltargets.io.sources import Source as FrameSource
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.video import SourceFiles, read_until_stopped
from smalltargets.objects import Objects
from smalltargets.tracking.box_tracker import WEAK_SCORE_RATIO, BoxTracker
from smalltargets.tracking.ground_motion import GroundMotion, View
from ultralytics_aclc.scenes.changes import ChangeFinder
from ultralytics_aclc.scenes.detector import SceneDetector
from ultralytics_aclc.scenes.geometry import apply_nms, compute_areas
from ultralytics_aclc.scenes.preview import draw_preview
from ultralytics_aclc.scenes.settings import DEFAULT_CONF, VideoOptions
from ultralytics_aclc.scenes.slicer import compute_fine_windows
from ultralytics_aclc.scenes.sources import Source

log = logging.getLogger(__name__)

_SAME_OBJECT_IOU = 0.7  # of two boxes with different classes
_SAVE_SECONDS = 1


class _PlannedFrame(NamedTuple):
    frame: Frame
    scene: Source
    view: View
    windows: np.ndarray | None  # those to search, if not all


def process_video(
    detector: SceneDetector,
    source: FrameSource,
    options: VideoOptions,
    formats: Collection[str],
    show_progress: bool,
    transaction: Transaction,
    _: object,
) -> None:
    conf = detector.settings.conf
    weak_detector = detector.with_conf(max(conf * WEAK_SCORE_RATIO, DEFAULT_CONF * detector.has_nms))
    tracker = BoxTracker(len(detector.names), conf)

    def detect_frame(plan: _PlannedFrame) -> tuple[_PlannedFrame, Objects]:
        detections = weak_detector.detect(plan.scene, windows=plan.windows)
        return plan, apply_nms(detections, _SAME_OBJECT_IOU, across_classes=True)

    with SourceFiles(transaction, source) as files, ExitStack() as pipeline:
        stream = source.open_stream(options.reconnect, options.max_frames) if source.kind == "live" else None
        frames = stream or islice(source.read_frames(options.vid_stride), options.max_frames)
        plans = _plan_frames(read_until_stopped(frames, source, transaction), detector, options.refresh)
        # Two frames at once keep the network busy while one's last tiles finish. A live source's would only wait.
        results = map_eagerly(detect_frame, plans, 1 if stream else 2)
        pipeline.enter_context(closing(results))
        if stream:  # entered last, so that after an error it ends first and the stages above it can finish
            pipeline.enter_context(stream)
        written = _write_frames(results, tracker, detector, source, formats, files, transaction)
        deque(tqdm(written, source.name, unit=" frames", delay=1, disable=not show_progress), maxlen=0)
    if stream and stream.dropped_count:
        log.warning("%s: %d of %d frames were dropped", source.label, stream.dropped_count, stream.received_count)


def _plan_frames(frames: Iterable[Frame], detector: SceneDetector, refresh_seconds: float) -> Iterator[_PlannedFrame]:
    motion, tile = GroundMotion(), detector.tile
    changes = ChangeFinder(refresh_seconds, max(round(2 * tile / detector.imgsz), 1))
    for frame in frames:
        grey = to_grey((scene := detector.open(frame.pixels)).overview)
        grid = partial(compute_fine_windows, scene.size, tile or max(scene.size), detector.settings.overlap)
        changed = changes.select_windows(grey, view := motion.update(grey), frame.time, grid())
        if changed is not None and compute_areas(changed).sum() > compute_areas(grid(detector.max_side)).sum():
            changed = None  # fitted windows search the whole frame for less
        yield _PlannedFrame(frame, scene, view, changed)


def _write_frames(
    results: Iterable[tuple[_PlannedFrame, Objects]],
    tracker: BoxTracker,
    detector: SceneDetector,
    source: FrameSource,
    formats: Collection[str],
    files: SourceFiles,
    transaction: Transaction,
) -> Iterator[None]:
    def save_summaries() -> None:
        write_text(transaction.stage(f"records/{source.name}.json"), json.dumps(tracker.summaries))

    clock, saved_at, number = FrameClock(), -np.inf, 0
    for (frame, scene, view, windows), detections in results:
        elapsed_frames, number = clock.count_elapsed_frames(frame.time, frame.number), frame.number + 1
        identities, boxes = tracker(view, detections, number, elapsed_frames, windows)
        rows = zip(identities.tolist(), boxes.xyxy.round(2).tolist(), boxes.scores.tolist(), strict=True)
        files.append_lines(f"tracks/{source.name}.txt", [mot.format_row(number, *row) for row in rows])
        if "preview" in formats:
            counts = np.bincount(
                [each.class_index for each in tracker.summaries.values()], minlength=len(detector.names)
            )
            files.append_to_video("previews", draw_preview(boxes, scene, detector.names, identities, counts), frame)
        if transaction.is_direct and time.monotonic() > saved_at + _SAVE_SECONDS:
            save_summaries()
            saved_at = time.monotonic()
        yield None
    if number:
        save_summaries()

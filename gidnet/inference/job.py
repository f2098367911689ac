"""Predicting sources into an output directory. A frame passes through the detector and the tracker to the sinks."""

import logging
import math
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, starmap

from tqdm import tqdm

from gidnet.inference.detector import Detector
from gidnet.inference.records import write_reports
from gidnet.inference.result import Result
from gidnet.inference.source_polarity import StreamPolarity
from gidnet.inference.writer import FrameDetections, SourceWriter
from smalltargets.concurrency import map_eagerly
from smalltargets.distributed import get_rank, wait_for_ranks
from smalltargets.io.frames import Frame, FrameClock
from smalltargets.io.sources import Source
from smalltargets.jobs.output_directory import OutputDirectory, Transaction
from smalltargets.jobs.runner import ProgressCallback, RunReport, Task, run_tasks
from smalltargets.jobs.signals import defer_signals, stop_requested
from smalltargets.jobs.video import name_recordings, read_until_stopped

log = logging.getLogger(__name__)

OUTPUTS = ("masks", "overlays", "tracks", "records", "targets.csv", "targets.json")


@dataclass(frozen=True)
class PredictOptions:
    """What decides the results. `track` and `save` may be None, for the defaults of each kind of source."""

    track: bool | None = None
    temporal: bool = True
    confirm: int = 3
    max_speed: float = 20
    still_contrast: float = 4
    save: Collection[str] | None = None
    max_frames: int | None = None


@dataclass(frozen=True)
class PredictJob:
    detector: Detector
    options: PredictOptions
    polarities: Mapping[Source, str]
    worker_count: int
    prints_events: bool = False
    reconnect_seconds: float = math.inf

    def run(self, output: OutputDirectory, sources: Sequence[Source]) -> tuple[RunReport, int]:
        """Process the sources and write the reports. Returns the outcome and, on rank 0, the number of targets."""
        recordings, live = name_recordings(sources, output.results)
        files = [source for source in sources if source.kind != "live"]
        names = [*(source.name for source in files), *recordings, *(source.name for source in live)]
        report, target_count = RunReport(len(sources)), 0
        with defer_signals():
            # Still images run side by side; other files one at a time, with their frames side by side.
            for is_still, worker_count in ((True, self.worker_count), (False, 1)):
                tasks = [self._create_task(source) for source in files if (source.kind == "image") == is_still]
                report.failures |= run_tasks(output, tasks, worker_count, "images", is_still).failures
            if live and not stop_requested.is_set():
                if get_rank() == 0:
                    write_reports(output, names)  # live rows are appended to targets.csv
                report.failures |= run_tasks(output, list(map(self._create_task, live)), len(live), "", False).failures
                stop_requested.clear()  # a signal is how a live source ends
            try:
                if get_rank() == 0:
                    target_count = write_reports(output, names)
                    if not stop_requested.is_set():
                        output.remove_stale_files(names)
            finally:
                wait_for_ranks()
        return report, target_count

    def _create_task(self, source: Source) -> Task:
        settings = [self.detector.runtime.label, self.detector.threshold, self.polarities.get(source), source.label]
        if self.prints_events and source.kind != "image":  # events are not stored, so the source is never skipped
            settings.append(os.urandom(8).hex())
        return Task(source.name, source.files, partial(self._process_source, source), settings)

    def _process_source(self, source: Source, transaction: Transaction, _: ProgressCallback) -> None:
        options = self.options
        is_tracked = source.kind != "image" and (source.is_video if options.track is None else options.track)
        save = (("overlays",) if source.is_video else ("masks", "overlays")) if options.save is None else options.save
        with SourceWriter(transaction, source, save, is_tracked) as writer, ExitStack() as pipeline:
            if source.kind == "image":
                frame, result = self._detect_frame((next(source.read_frames()), self.polarities[source]))
                writer.write_frame(FrameDetections.from_result(frame, result))
                return
            stream = source.open_stream(self.reconnect_seconds, options.max_frames) if source.kind == "live" else None
            frames = read_until_stopped(stream or islice(source.read_frames(), options.max_frames), source, transaction)
            polarity, follow_polarity = self.polarities.get(source), StreamPolarity(self.detector, source.label)
            items = ((frame, polarity or follow_polarity(frame.pixels)) for frame in frames)
            results = pipeline.enter_context(closing(map_eagerly(self._detect_frame, items, self.worker_count)))
            detections = (
                self._track_frames(source, results) if is_tracked else starmap(FrameDetections.from_result, results)
            )
            written = pipeline.enter_context(closing(map_eagerly(writer.write_frame, detections, 1)))
            if stream:  # entered last, so that after an error it ends first and the stages above it can finish
                pipeline.enter_context(stream)
            deque(tqdm(written, source.name, unit=" frames", delay=1, disable=None), maxlen=0)
        if stream and stream.received_count:
            counts = stream.received_count, stream.dropped_count, stream.reconnection_count
            log.info("%s: %d frames received, %d dropped, %d reconnections", source.label, *counts)

    def _detect_frame(self, item: tuple[Frame, str]) -> tuple[Frame, Result]:
        result = self.detector(item[0].pixels, item[1])
        result.targets  # noqa: B018 (a cached property, computed on this worker thread)
        return item[0], result

    def _track_frames(self, source: Source, results: Iterable[tuple[Frame, Result]]) -> Iterator[FrameDetections]:
        from gidnet.inference.events import EventSink  # scipy would slow the start for still images
        from gidnet.inference.video_detector import VideoTracker

        options, sink, previous = self.options, EventSink(source.name, self.prints_events), None
        tracker = VideoTracker(options.confirm, options.max_speed, options.still_contrast, options.temporal)
        clock = FrameClock()
        for frame, result in results:
            tracks = tracker(result, clock.count_elapsed_frames(frame.time, frame.number))
            sink.write_events(previous := frame, tracker.events)
            yield FrameDetections(frame, result, list(tracks.items()))
        if previous:
            if previous.received_at:
                log.info("%s: %s", source.label, sink.describe_latency())
            sink.write_events(previous, tracker.end_tracks())

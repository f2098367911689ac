"""What every job on videos and live sources needs: stopping cleanly, naming recordings, and appending to files."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from smalltargets.errors import InputError
from smalltargets.files import name_failed_file
from smalltargets.io.frames import Frame
from smalltargets.io.sinks import open_text
from smalltargets.io.sources import Source
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.runner import STOPPED
from smalltargets.jobs.signals import stop_requested

if TYPE_CHECKING:
    from smalltargets.io.video_sink import SegmentedVideoSink, VideoSink


def read_until_stopped(frames: Iterable[Frame], source: Source, transaction: Transaction) -> Iterator[Frame]:
    """Ends early on an error or a signal, so that the frames before it are still written."""
    try:
        for frame in frames:
            yield frame
            if source.files and stop_requested.is_set():
                transaction.incomplete_reason = STOPPED
                return
    except InputError as error:
        transaction.incomplete_reason = str(error)


def name_recordings(sources: Iterable[Source], keys: Collection[str]) -> tuple[list[str], list[Source]]:
    """The live sources' earlier recordings among `keys`, and those sources under new names: none can be made again."""
    live = [source for source in sources if source.kind == "live"]
    earlier = [key for key in keys if key.partition("~")[0] in {source.name for source in live}]

    def choose_name(source: Source) -> str:
        names = (source.name if number == 1 else f"{source.name}~{number}" for number in count(1))
        return next(name for name in names if name not in earlier)

    return earlier, [replace(source, name=choose_name(source)) for source in live]


class SourceFiles(ExitStack):
    """Files are opened on first use, so a source without frames leaves none. A live one's are never staged."""

    def __init__(self, transaction: Transaction, source: Source) -> None:
        super().__init__()
        self._transaction, self._source = transaction, source
        transaction.is_direct = source.kind == "live"
        self._files: dict[str, TextIO] = {}
        self._video: VideoSink | SegmentedVideoSink | None = None

    def append_lines(self, name: str, lines: Iterable[str]) -> None:
        if name not in self._files:
            self._files[name] = self.enter_context(open_text(self._transaction.stage(name), "w"))
        with name_failed_file(self._transaction.directory / name):
            self._files[name].writelines(lines)
            if self._transaction.is_direct:
                self._files[name].flush()

    def append_to_video(self, directory: str, image: np.ndarray, frame: Frame) -> None:
        def stage_segment(index: int = 0) -> Path:
            return self._transaction.stage(f"{directory}/{self._source.name}{f'.{index:05}' if index else ''}.mp4")

        if self._video is None:
            from smalltargets.io.video_sink import SegmentedVideoSink, VideoSink

            is_live = self._source.kind == "live"
            self._video = SegmentedVideoSink(stage_segment) if is_live else VideoSink(stage_segment(), frame.rate)
            self.push(self._video)
        self._video.write(image, frame.time)

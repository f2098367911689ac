"""Writing annotated video through PyAV."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np

from smalltargets.errors import UnreadableFileError
from smalltargets.files import name_failed_file
from smalltargets.io.video import read_video

_MAX_SIDE = 8190  # MPEG-4's limit
_MAX_TIME_BASE = 65535
_QUANTISER = 4
_FRAGMENT_OPTIONS = {"movflags": "empty_moov+frag_every_frame+default_base_moof", "flush_packets": "1"}
_SEGMENT_SECONDS = 60
_LIVE_TICK_RATE = 1000  # a live source's frame rate is unknown, and may vary


class VideoSink:
    """An MP4 file with its first frame's size and each frame's own time. A fragmented one plays even if cut off."""

    def __init__(self, path: Path, frame_rate: float, is_fragmented: bool = False) -> None:
        self._path, self._last_pts = path, -1
        self._rate = Fraction(frame_rate).limit_denominator(max(int(_MAX_TIME_BASE / frame_rate), 1))
        self._container = av.open(
            str(path.absolute()), "w", "mp4", container_options=_FRAGMENT_OPTIONS if is_fragmented else {}
        )
        options = {"qmin": str(_QUANTISER), "qmax": str(_QUANTISER), "threads": "1"}
        self._stream = self._container.add_stream("mpeg4", self._rate, options)

    def write(self, image: np.ndarray, time: float) -> None:
        """Append a BGR image, `time` seconds after the start."""
        context = self._stream.codec_context
        if self._last_pts < 0:
            scale = min(_MAX_SIDE / max(image.shape), 1)
            context.width, context.height = (max(int(side * scale), 1) for side in image.shape[1::-1])
        if image.shape[:2] != (context.height, context.width):
            image = cv2.resize(image, (context.width, context.height), interpolation=cv2.INTER_AREA)
        if context.width % 2 or context.height % 2:
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
        else:  # several times faster than FFmpeg's conversion
            frame = av.VideoFrame.from_numpy_buffer(
                cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).view(np.uint8), "yuv420p"
            )
        frame.pts = self._last_pts = max(round(time * self._rate), self._last_pts + 1)
        frame.time_base = 1 / self._rate
        with name_failed_file(self._path):
            self._container.mux(self._stream.encode(frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(*[av.FFmpegError] * bool(error_type)), name_failed_file(self._path), self._container:
            if not error_type and self._last_pts >= 0:
                self._container.mux(self._stream.encode())


class SegmentedVideoSink(ExitStack):
    """A live recording, in fragmented files. A new one starts each minute, and when the frame size changes."""

    def __init__(self, get_segment_path: Callable[[int], Path]) -> None:
        super().__init__()
        self._get_segment_path, self._segment_count = get_segment_path, 0
        self._segment: tuple[VideoSink, float, tuple[int, ...]] | None = None  # with its start time and frame shape

    def write(self, image: np.ndarray, time: float) -> None:
        if not self._segment or time - self._segment[1] >= _SEGMENT_SECONDS or image.shape != self._segment[2]:
            self.close()
            self.callback(_remove_if_unplayable, path := self._get_segment_path(self._segment_count))
            self._segment = self.enter_context(VideoSink(path, _LIVE_TICK_RATE, is_fragmented=True)), time, image.shape
            self._segment_count += 1
        self._segment[0].write(image, time - self._segment[1])


def _remove_if_unplayable(path: Path) -> None:
    """The disk may have filled before the first frame."""
    try:
        next(read_video(path))
    except UnreadableFileError:
        path.unlink(missing_ok=True)

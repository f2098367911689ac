"""Live frames from a network stream or a local camera, with reconnection and a bounded backlog."""

import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np
from av.container import InputContainer

from smalltargets.errors import UnreadableFileError
from smalltargets.io.frames import Frame
from smalltargets.io.video import FrameConverter, get_frame_rate, get_video_stream
from smalltargets.jobs.signals import stop_requested

log = logging.getLogger(__name__)

STALL_SECONDS = 5.0
_BACKLOG_FRAMES = 12
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 8.0
_FIRST_ATTEMPT_COUNT = 4  # for a stream that has never given a frame
_POLL_SECONDS = 0.05
_URL_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtsp,rtsps,rtp,udp,crypto",  # never a local file
    "rtsp_transport": "tcp",  # UDP loses packets silently
    "analyzeduration": "200000",  # microseconds
    "fpsprobesize": "0",
}
_UNTIMED_FORMATS = re.compile("mpjpeg|mjpeg|.*_pipe|h264|hevc")  # FFmpeg makes up their timestamps


class StreamReader:
    """A context manager, whose thread receives frames while they are iterated. The oldest are dropped under load.

    Frames are numbered as received, so a drop leaves a gap. Iteration ends on a signal, after `max_frames`, or at the
    end of a URL that is a file.

    Args:
        address: A URL, or a camera's number.
        label: The address without credentials, for messages.
        reconnect_seconds: How long to keep trying after the frames stop.
        max_frames: How many frames to receive.
    """

    def __init__(
        self, address: str | int, label: str, reconnect_seconds: float = math.inf, max_frames: int | None = None
    ) -> None:
        self._address, self._label = address, label
        self._reconnect_seconds, self._max_frames = reconnect_seconds, max_frames
        self._backlog: deque[Frame] = deque()
        self._condition, self._closed = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._receive_frames, daemon=True)
        self._is_file = self._has_ended = False
        self._error: Exception | None = None
        self._start: float | None = None
        self.received_count = self.dropped_count = self.reconnection_count = 0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join(1)  # it may be waiting for a stalled server

    def __iter__(self) -> Iterator[Frame]:
        while not self._closed.is_set():
            with self._condition:
                frame = self._backlog.popleft() if self._backlog else None
                self._condition.notify()
                if frame is None and (self._has_ended or stop_requested.is_set()):
                    break
                if frame is None:
                    self._condition.wait(_POLL_SECONDS)
            if frame:
                yield frame
        if self._error and not stop_requested.is_set():
            raise self._error

    def _should_stop(self) -> bool:
        return self._closed.is_set() or stop_requested.is_set() or self.received_count == self._max_frames

    def _receive_frames(self) -> None:
        try:
            self._reconnect_until_stopped()
        except Exception as error:  # raised again by the iterator
            self._error = error
        with self._condition:
            self._has_ended = True
            self._condition.notify()

    def _reconnect_until_stopped(self) -> None:
        failure_count, last_frame_at = 0, time.monotonic()
        while not self._should_stop():
            previous_count = self.received_count
            cause = self._receive_connection()
            if self.received_count > previous_count:
                failure_count, last_frame_at = 0, time.monotonic()
                self.reconnection_count += bool(previous_count)
            if self._should_stop() or (self._is_file and not cause):
                return
            failure_count, cause = failure_count + 1, cause or "the stream ended"
            is_retried = self.received_count or (
                isinstance(self._address, str) and failure_count < _FIRST_ATTEMPT_COUNT
            )
            if self._is_file or not is_retried or time.monotonic() - last_frame_at >= self._reconnect_seconds:
                raise UnreadableFileError(
                    f"{self._label} gives no frames{' any more' * bool(self.received_count)}: {cause}"
                )
            backoff_seconds = min(_FIRST_BACKOFF_SECONDS * 2 ** min(failure_count - 1, 10), _MAX_BACKOFF_SECONDS)
            log.warning("%s: %s; reconnecting in %g s", self._label, cause, backoff_seconds)
            self._closed.wait(backoff_seconds)

    def _receive_connection(self) -> str | None:
        """Until it ends. Returns the error, if any, in words that cannot hold the URL."""
        try:
            if isinstance(self._address, str):
                with av.open(self._address, options=_URL_OPTIONS, timeout=STALL_SECONDS) as container:
                    self._is_file = bool(container.duration)
                    return self._decode_container(container)
            if container_16_bit := _open_16_bit_camera(self._address):
                with container_16_bit:
                    return self._decode_container(container_16_bit)
            return self._capture_camera(self._address)
        except av.ExitError:
            return f"nothing arrived for {STALL_SECONDS:g} s"
        except av.FFmpegError as error:
            return str(error.strerror)

    def _decode_container(self, container: InputContainer) -> str | None:
        if not container.streams.video:
            return "it has no video stream"
        stream, converter = get_video_stream(container), FrameConverter(get_frame_rate(container))
        stream.codec_context.thread_type = "SLICE"  # frame threads would add a frame of delay each
        is_timed, first_time = not _UNTIMED_FORMATS.fullmatch(container.format.name), None
        for packet in container.demux(stream):
            with suppress(av.InvalidDataError):  # a stream may be joined between two key frames
                for decoded in stream.decode(packet):
                    frame, now = converter.convert(decoded, self.received_count), self._get_time()
                    first_time = now if first_time is None else first_time
                    self._enqueue_frame(frame.pixels, first_time + frame.time if is_timed else now)
                    if self._should_stop():
                        return None
        return None

    def _capture_camera(self, number: int) -> str | None:
        capture = cv2.VideoCapture(number)
        try:
            while not self._should_stop():
                has_frame, pixels = capture.read()
                if not has_frame:
                    return "the camera is disconnected or in use"
                self._enqueue_frame(pixels, self._get_time())
        finally:
            capture.release()
        return None

    def _get_time(self) -> float:
        self._start = self._start or time.monotonic()
        return time.monotonic() - self._start

    def _enqueue_frame(self, pixels: np.ndarray, frame_time: float) -> None:
        with self._condition:
            while self._is_file and len(self._backlog) >= _BACKLOG_FRAMES and not self._closed.is_set():
                self._condition.wait(_POLL_SECONDS)
            if len(self._backlog) >= _BACKLOG_FRAMES:
                self._backlog.popleft()
                self.dropped_count += 1
            self._backlog.append(Frame(pixels, self.received_count, frame_time, received_at=time.time()))
            self.received_count += 1
            self._condition.notify()


def _open_16_bit_camera(number: int) -> InputContainer | None:
    """OpenCV, which opens any other camera, would take a thermal camera's 8-bit format."""
    with suppress(av.FFmpegError):
        if (device := Path(f"/dev/video{number}")).exists():
            container = av.open(device, format="v4l2", options={"input_format": "gray16le"})
            if container.streams.video[0].codec_context.pix_fmt == "gray16le":
                return container
            container.close()
    return None

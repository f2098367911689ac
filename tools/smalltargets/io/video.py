"""Video files through PyAV: timestamped frames at their own bit depth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from smalltargets.errors import UnreadableFileError
from smalltargets.io.frames import DEFAULT_FRAME_RATE, Frame
from smalltargets.io.pixels import require_frame_size

_PLANAR_8_BIT = frozenset(f"yuv{full}{sampling}p" for full in ("", "j") for sampling in (420, 422, 444))
_MAX_AUDIO_PACKET_SECONDS = 0.15
_NEUTRAL_CHROMA = 128
_ASSUMED_SECONDS = 4  # of a raw stream, which has no duration


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    try:
        # A playlist posing as a video must not make FFmpeg fetch anything.
        container = av.open(str(path.absolute()), options={"protocol_whitelist": "file"})
    except av.FFmpegError as error:
        raise UnreadableFileError(f"{path} is empty, truncated or of an unknown format ({error.strerror})") from error
    with container:
        if not container.streams.video:
            raise UnreadableFileError(f"{path} has no video stream")
        yield container


def get_video_stream(container: InputContainer) -> av.VideoStream:
    """Cover art is a video stream too."""
    return min(container.streams.video, key=lambda stream: Disposition.attached_pic in stream.disposition)


def get_frame_rate(container: InputContainer) -> float:
    rate = float(get_video_stream(container).guessed_rate or 0)
    return rate if 0.01 <= rate <= 10000 else DEFAULT_FRAME_RATE


def read_video(path: Path, stride: int = 1) -> Iterator[Frame]:
    """Every `stride`-th frame, and always the last.

    Raises:
        UnreadableFileError: The file is unreadable or, after all the frames that can be decoded, damaged.
    """
    with open_video(path) as container:
        stream, converter = get_video_stream(container), FrameConverter(get_frame_rate(container))
        index, damaged_count, skipped = 0, 0, None
        end_seconds = dict.fromkeys(range(len(container.streams)), 0.0)
        try:
            for packet in container.demux():
                if (timestamp := packet.pts if packet.pts is not None else packet.dts) is not None:
                    end = (timestamp + (packet.duration or 0)) * float(packet.time_base)
                    end_seconds[packet.stream_index] = max(end_seconds.get(packet.stream_index, 0), end)
                if packet.stream is not stream:
                    continue
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError:
                    frames = []
                    damaged_count += index > 0  # a recording may start between two key frames
                damaged_count += packet.is_corrupt and bool(frames)
                for frame in frames:
                    skipped = frame if index % stride else None
                    if not skipped:
                        yield converter.convert(frame, index)
                    index += 1
        except av.FFmpegError as error:
            raise UnreadableFileError(f"{path} is damaged after frame {index}: {error.strerror}") from error
        if skipped:
            yield converter.convert(skipped, index - 1)
        if not index:
            raise UnreadableFileError(f"{path} gives no frames: it is empty, truncated or of an unknown format")
        if (missing_count := _measure_missing_seconds(container, end_seconds) * converter.frame_rate) > 1.5:
            raise UnreadableFileError(
                f"{path} is damaged: it ends after {index} of its {index + missing_count:.0f} frames"
            )
        if damaged_count:
            raise UnreadableFileError(f"{path} is damaged: {damaged_count} of its frames could not be decoded")


def sample_video(path: Path, choose_fractions: Callable[[int], Sequence[float]]) -> Iterator[np.ndarray]:
    """The frames at the ascending fractions of the duration that are chosen for its frame count."""
    with open_video(path) as container, suppress(av.FFmpegError):  # prediction reports a damaged file
        stream, converter = get_video_stream(container), FrameConverter(get_frame_rate(container))
        frames, position = container.decode(stream), 0.0
        start_seconds = (container.start_time or 0) / av.time_base
        duration_seconds = container.duration / av.time_base if container.duration else _ASSUMED_SECONDS
        if "matroska" in container.format.name and container.duration:  # its duration is the time of its end
            duration_seconds -= start_seconds
        for fraction in choose_fractions(round(duration_seconds * converter.frame_rate)):
            target = start_seconds + fraction * duration_seconds
            if container.duration and (target - position) * converter.frame_rate > 100:  # nearer, decoding is faster
                container.seek(int(target / float(stream.time_base)), stream=stream)
                frames = container.decode(stream)
            if frame := next((frame for frame in frames if frame.time is None or frame.time >= target), None):
                position = frame.time or 0
                yield converter.convert(frame, 0).pixels


def _measure_missing_seconds(container: InputContainer, end_seconds: Mapping[int, float]) -> float:
    """From the end of the streams' packets to the end that the header declares. Other containers only estimate it."""
    stream, name = get_video_stream(container), container.format.name.split(",")[0]
    if name in ("avi", "mov"):  # AVI's header counts dropped frames too
        length = stream.frames if name == "avi" else (stream.start_time or 0) + (stream.duration or 0)
        return length * float(stream.time_base) - end_seconds[stream.index]
    if name not in ("matroska", "flv"):
        return 0
    slack_seconds = _MAX_AUDIO_PACKET_SECONDS if container.streams.audio else 0  # their packets may state no duration
    return (container.duration or 0) / av.time_base - max(end_seconds.values()) - slack_seconds


class FrameConverter:
    """Decoded frames as upright arrays: HxW if they have no colour, else BGR. Times count from the first frame."""

    def __init__(self, frame_rate: float) -> None:
        self.frame_rate = frame_rate
        self._reformatter = VideoReformatter()
        self._previous: tuple[int, float, float | None] | None = None  # index, time and the stream's own time

    def convert(self, frame: av.VideoFrame, index: int) -> Frame:
        require_frame_size(frame.width, frame.height)
        pixels = self._convert_pixels(frame)
        if frame.rotation:
            pixels = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
        time = 0.0
        if self._previous:  # timestamps may be absent, or restart where recordings were joined
            previous_index, previous_time, previous_stream_time = self._previous
            step = 0 if frame.time is None or previous_stream_time is None else frame.time - previous_stream_time
            time = previous_time + (step if step > 0 else (index - previous_index) / self.frame_rate)
        self._previous = index, time, frame.time
        return Frame(pixels, index, time, self.frame_rate)

    def _convert_pixels(self, frame: av.VideoFrame) -> np.ndarray:
        name = frame.format.name
        if name in _PLANAR_8_BIT:
            luma, *chroma = map(_view_plane, frame.planes)
            if all(cv2.minMaxLoc(plane)[:2] == (_NEUTRAL_CHROMA, _NEUTRAL_CHROMA) for plane in chroma):
                return cv2.LUT(luma, _build_luma_table(name, frame.color_range))
        if name.startswith("gray"):
            pixels = frame.to_ndarray()
            return np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
        is_deep = frame.format.components[0].bits > 8
        return self._reformatter.reformat(frame, format="bgr48le" if is_deep else "bgr24", threads=1).to_ndarray()


def _view_plane(plane: Any) -> np.ndarray:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]


@cache
def _build_luma_table(format_name: str, color_range: int) -> np.ndarray:
    """The grey level that conversion to BGR gives each luma value. The lookup is several times faster."""
    ramp = av.VideoFrame(256, 2, format_name)
    ramp.color_range = color_range
    for plane, values in zip(ramp.planes, (np.arange(256), _NEUTRAL_CHROMA, _NEUTRAL_CHROMA), strict=True):
        _view_plane(plane)[:] = values
    return cv2.cvtColor(ramp.to_ndarray(format="bgr24"), cv2.COLOR_BGR2GRAY)[0]

import os
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from smalltargets.errors import UnreadableFileError
from smalltargets.io.sources import find_sources
from smalltargets.io.video import read_video
from smalltargets.io.video_sink import VideoSink

RAMP = np.tile(np.linspace(0, 120, 64).astype(np.uint8), (48, 1))


def write_video(path, timestamps, codec="mpeg4", rate=30, pixel_format="yuv420p", audio_seconds=0, rotation=0):
    with av.open(str(path), "w", "mpegts" if path.suffix == ".MTS" else None) as file:
        stream = file.add_stream(codec, rate, width=64, height=48, pix_fmt=pixel_format)
        if rotation:
            stream.set_display_rotation(rotation)
        audio = audio_seconds and file.add_stream("pcm_s16le", 8000, layout="mono")
        for index, timestamp in enumerate(timestamps):
            pixels = RAMP + np.uint8(index % 128)
            is_deep = pixel_format == "gray16le"
            frame = av.VideoFrame.from_ndarray(
                pixels + np.uint16(8000) if is_deep else pixels, pixel_format if is_deep else "gray"
            )
            frame.pts, frame.time_base = timestamp, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return path


GAP = [*range(20), *range(50, 70)]


@pytest.mark.parametrize(
    ("name", "timestamps", "options"),
    [
        ("gap.mkv", GAP, {}),
        ("gap.avi", GAP, {}),
        ("gap.mp4", GAP, {"codec": "libx264", "rate": Fraction(120000, 1001)}),
        ("audio.mkv", range(30), {"audio_seconds": 3}),
        ("edit-list.mp4", range(-7, 30), {"codec": "libx264"}),
        ("camcorder.MTS", range(30), {"codec": "libx264"}),
        ("raw.h264", range(30), {"codec": "libx264", "rate": 25}),
        ("late.mkv", range(300, 330), {}),
    ],
)
def test_healthy_files_give_every_frame_with_its_time(tmp_path, name, timestamps, options):
    [source] = find_sources([str(write_video(tmp_path / name, timestamps, **options))])
    shown = np.array([each for each in timestamps if each >= 0])
    times = [frame.time for frame in source.read_frames()]
    assert times == pytest.approx((shown - shown[0]) / float(options.get("rate", 30)), abs=1e-3)
    assert len(list(source.sample_frames())) >= 4


def test_16_bit_values_are_exact(tmp_path):
    frames = read_video(write_video(tmp_path / "a.mkv", range(3), "ffv1", pixel_format="gray16le"))
    assert all((frame.pixels == RAMP.astype(int) + 8000 + frame.number).all() for frame in frames)


@pytest.mark.parametrize("rotation", [0, 90, 180])
def test_8_bit_frames_equal_opencvs(tmp_path, rotation):
    path = write_video(tmp_path / "a.mp4", range(5), rotation=rotation)
    capture = cv2.VideoCapture(str(path))
    for frame in read_video(path):
        assert (frame.pixels == cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2GRAY)).all()


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_file_that_lost_its_last_frames_is_reported_after_the_others(tmp_path, name):
    path = write_video(tmp_path / name, range(200), "mjpeg", pixel_format="yuvj420p")
    with av.open(str(path)) as container:
        positions = [packet.pos for packet in container.demux() if packet.size]
    os.truncate(path, positions[-4])
    frames = []
    with pytest.raises(UnreadableFileError, match=r"after 19\d of its 200 frames"):
        frames.extend(read_video(path))
    assert len(frames) >= 195


@pytest.mark.parametrize("size", [(64, 48), (65, 47)])
@pytest.mark.parametrize("rate", [8.7, 30000 / 1001, 120])
def test_the_sink_keeps_size_and_times(tmp_path, size, rate):
    image = cv2.cvtColor(cv2.resize(RAMP, size), cv2.COLOR_GRAY2BGR)
    with VideoSink(tmp_path / "a.mp4", rate) as sink:
        for index in GAP:
            sink.write(image, index / rate)
    frames = list(read_video(tmp_path / "a.mp4"))
    assert [frame.time * rate for frame in frames] == pytest.approx(GAP, abs=0.01)
    assert np.abs(np.atleast_3d(frames[-1].pixels).astype(int) - image).mean() < 3

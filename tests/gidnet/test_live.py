"""`gidnet predict` on real servers, which these tests start on the loopback interface."""

import csv
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from gidnet import predict
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from smalltargets.errors import UnreadableFileError
from smalltargets.io import streams
from smalltargets.io.sources import redact_url
from smalltargets.io.streams import StreamReader
from smalltargets.io.video import read_video

PASSWORD = "hunter2"
RATE = 25


def draw_frame(seconds, height=96, width=160):
    """One target that circles at 20 px a second."""
    frame = generate_clouds(np.random.default_rng(0), height, width)
    add_target(frame, 80 + 30 * np.cos(seconds / 1.5), 48 + 30 * np.sin(seconds / 1.5), peak=110)
    return add_sensor_noise(frame, np.random.default_rng(int(1000 * seconds)))


@contextmanager
def serve_mjpeg(*connections):
    """Each connection is a list of steps: a frame count, a frame shape, or a stall in seconds. Later ones get 503."""
    scripts, start = iter(connections), time.monotonic()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            if self.headers["Authorization"] != "Basic " + b64encode(f"admin:{PASSWORD}".encode()).decode():
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                self.end_headers()
                return
            steps, shape = next(scripts, None), ()
            self.send_response(200 if steps else 503)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for step in steps or ():
                    shape = step if isinstance(step, tuple) else shape
                    time.sleep(step if isinstance(step, float) else 0)
                    for _ in range(step if isinstance(step, int) else 0):
                        data = cv2.imencode(".jpg", draw_frame(time.monotonic() - start, *shape))[1].tobytes()
                        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(data)}\r\n\r\n"
                        self.wfile.write(head.encode() + data + b"\r\n")
                        time.sleep(1 / RATE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://admin:{PASSWORD}@127.0.0.1:{server.server_port}/video?password={PASSWORD}"
        server.shutdown()


@pytest.fixture(autouse=True)
def bypass_proxy(monkeypatch, detector):  # the detector's conversion is then cached
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def read_rows():
    with Path("out/targets.csv").open() as file:
        return list(csv.DictReader(file))


def count_recorded_frames():
    frames = []
    for path in Path("out/overlays").iterdir():
        previous_count = len(frames)
        with suppress(UnreadableFileError):  # the last fragment may be cut
            frames.extend(read_video(path))
        assert len(frames) > previous_count
    return len(frames)


def start_command(url, file_limit=resource.RLIM_INFINITY):
    command = [sys.executable, "-B", "-m", "gidnet.predict", url, "--events", "--out", "out"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (file_limit, file_limit))
    return process


def test_a_track_survives_a_drop_and_a_stall_and_the_password_is_never_shown(monkeypatch, capfd, caplog):
    monkeypatch.setattr(streams, "STALL_SECONDS", 0.6)
    with serve_mjpeg([25], [15, 5.0], [15, (128, 192), 10**4]) as url:
        predict.main([url, "--events", "--max-frames", "80", "--out", "out"])
    output = capfd.readouterr()
    events = [json.loads(line) for line in output.out.splitlines()]
    assert [(each["event"], each["track"]) for each in events if each["event"] != "update"] == [
        *(("start", 1), ("end", 1), ("start", 2), ("end", 2))  # positions do not carry over to another frame size
    ]
    assert max(np.diff([each["time"] for each in events])) > 0.6 and "2 reconnections" in caplog.text
    assert all(150 < float(row["peak"]) <= 255 and row["utc"] for row in read_rows())
    assert [next(read_video(path)).pixels.shape[:2] for path in sorted(Path("out/overlays").iterdir())] == [
        (128, 192),
        (96, 160),
    ]
    written = [os.fsencode(path) + (path.read_bytes() if path.is_file() else b"") for path in Path().rglob("*")]
    assert PASSWORD not in output.out + output.err + caplog.text and not any(
        PASSWORD.encode() in each for each in written
    )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_results_are_on_disk_after_a_signal_and_a_restart_keeps_them(signal_number):
    with serve_mjpeg([10**4], [10**4]) as url:
        process = start_command(url)
        assert len(list(islice(process.stdout, 30))) == 30
        process.send_signal(signal_number)
        remaining_output = process.communicate(timeout=30)[0]
        assert signal_number == signal.SIGKILL or (process.returncode == 0 and '"end"' in remaining_output)
        rows, frame_count = read_rows(), count_recorded_frames()
        assert len(rows) >= 25 and frame_count >= 25
        assert len(next(Path("out/tracks").iterdir()).read_text().splitlines()) >= 25
        process = start_command(url)
        process.stdout.readline()
        process.terminate()
        process.communicate(timeout=30)
    assert read_rows()[: len(rows)] == rows and count_recorded_frames() > frame_count


def test_the_recording_plays_after_the_disk_fills():
    with serve_mjpeg([10**4]) as url:
        process = start_command(url, file_limit=25_000)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "File too large" in message and "Traceback" not in message
    assert count_recorded_frames() > 10 and read_rows()


def test_a_slow_consumer_gets_the_newest_frames():
    with serve_mjpeg([60]) as url, StreamReader(url, "camera", max_frames=60) as reader:
        numbers = [frame.number for frame in reader if not time.sleep(3 / RATE)]
    assert numbers[-1] == 59 and reader.dropped_count == 60 - len(numbers) > 10


def test_an_unreachable_or_lost_stream_is_an_error(monkeypatch):
    monkeypatch.setattr(streams, "_FIRST_BACKOFF_SECONDS", 0.01)
    with serve_mjpeg([10]) as url:
        with pytest.raises(SystemExit, match=r"(?s)gives no frames: .*401") as refusal:
            predict.main([url.replace("admin:", "guest:"), "--out", "refused"])
        with pytest.raises(SystemExit, match="gives no frames any more"):
            predict.main([url, "--reconnect", "0.2", "--out", "out"])
    assert PASSWORD not in str(refusal.value) and read_rows()


@pytest.mark.parametrize(
    "url", ["rtsp://u:p@s/s#w@cam/1", "rtsp://cam/user=u&password=p@s/s#w", "http://cam/a?pwd=p@s/s#w&b=1"]
)
def test_secrets_are_removed_from_urls(url):
    assert "cam/" in redact_url(url) and "s#w" not in redact_url(url) and "p@" not in redact_url(url)


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs MediaMTX")
def test_rtsp_gives_events_and_survives_a_restart_of_the_publisher(capfd, caplog):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "paths": {"camera": None}}
    Path("server.yml").write_text(json.dumps(settings | dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)))
    url, is_done, start = f"rtsp://127.0.0.1:{port}/camera", threading.Event(), time.monotonic()

    def publish_frames():
        for frame_limit in (60, None):
            with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as output:
                stream = output.add_stream("libx264", RATE, {"tune": "zerolatency", "g": "5"}, width=160, height=96)
                for _ in islice(count(), frame_limit):
                    index = round((time.monotonic() - start) * RATE)  # as a camera's, also where this thread is late
                    frame = av.VideoFrame.from_ndarray(draw_frame(index / RATE), "gray")
                    frame.pts = index
                    output.mux(stream.encode(frame))
                    if is_done.wait(1.01 / RATE):
                        return

    with subprocess.Popen(["mediamtx", "server.yml"], stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "[RTSP]" in line)
            (publisher := threading.Thread(target=publish_frames)).start()
            predict.main([url, "--events", "--max-frames", "90", "--reconnect", "20", "--out", "out"])
        finally:
            is_done.set()
            publisher.join()
            server.terminate()
    events = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert len(events) > 50 and {each["track"] for each in events} == {1} and "1 reconnections" in caplog.text

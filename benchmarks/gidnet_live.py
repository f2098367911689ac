"""`gidnet predict` on an MJPEG stream over loopback: frame-to-event latency, and memory over many frames."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import cycle

import cv2
import numpy as np
from timing import create_parser, print_table, run_measured

from gidnet.demo import add_sensor_noise, add_target, generate_clouds


def serve_stream(height, width, rate):
    """A target appears for 40 of every 120 frames. Returns the URL."""
    rng, parts = np.random.default_rng(0), []
    sky = generate_clouds(rng, height, width)
    for index in range(120):
        add_target(frame := sky.copy(), 10 + index, height / 2, peak=110 * (index < 40))
        data = cv2.imencode(".jpg", add_sensor_noise(frame, rng))[1].tobytes()
        parts.append(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(data), data))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            start = time.monotonic()
            with suppress(OSError):
                for index, part in enumerate(cycle(parts)):
                    time.sleep(max(start + index / rate - time.monotonic(), 0))
                    self.wfile.write(part)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/"


def create_command(url, weights, frame_count, directory):
    options = ["--weights", weights, "--max-frames", str(frame_count), "--out", tempfile.mkdtemp(dir=directory)]
    return [sys.executable, "-m", "gidnet.predict", url, "--events", *options]


def main(directory):
    parser = create_parser(__doc__)
    parser.add_argument("--frames", type=int, default=100_000, help="of the long run")
    args, rows = parser.parse_args(), []
    os.environ["no_proxy"] = "127.0.0.1"
    for weights, height, width in (("gidnet-n", 256, 320), ("gidnet-t", 512, 640), ("gidnet-n", 512, 640)):
        command = create_command(serve_stream(height, width, 30), weights, 300, directory)
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        rows.append(
            [f"{weights}, {width}x{height}", *re.search(r"(?s)(\d+) ms.*?(\d+) ms.*?(\d+) dropped", log).groups()]
        )
    print_table(["300 frames at 30 a second", "Median latency (ms)", "95th percentile", "Dropped"], rows)
    url, counts = serve_stream(48, 64, 400), (args.frames // 20, args.frames)
    rows = [[count, f"{run_measured(create_command(url, 'gidnet-t', count, directory))[1]:.0f}"] for count in counts]
    print_table(["64x48 frames received", "Peak memory (MB)"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)

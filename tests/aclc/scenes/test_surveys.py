"""`aclc predict` on videos, streams and overlapping georeferenced scenes."""

import csv
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pyogrio
import pytest
import rasterio
from PIL import Image

from smalltargets.formats.mot import read_tracks
from smalltargets.io.video import read_video
from smalltargets.io.video_sink import VideoSink
from smalltargets.objects import Objects
from ultralytics_aclc import predict_scenes
from ultralytics_aclc.cli import main
from ultralytics_aclc.scenes.tiles import TileDetector

CENTRES = [(x, y) for x in range(40, 560, 52) for y in (50, 110, 150)]


@pytest.fixture
def ground(tmp_path, monkeypatch, create_image):
    """A scene of white squares, with the network's decoding replaced by a threshold that finds them."""

    def find_squares(_, images):
        stats = [cv2.connectedComponentsWithStats((image.min(2) > 200).view(np.uint8))[2][1:] for image in images]
        return [Objects(np.c_[s[:, :2], s[:, :2] + s[:, 2:4]], np.full(len(s), 3), np.full(len(s), 0.8)) for s in stats]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TileDetector, "_detect_images", find_squares)
    image = create_image(600, 200) // 2
    for x, y in CENTRES:
        image[y - 5 : y + 5, x - 8 : x + 8] = 255
    return image


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_command(model, *words):
    main(["predict", f"model={model}", "project=.", "name=out", "backend=torch", "coarse=False", *words])


def test_a_video_gives_tracks_counts_and_an_annotated_copy(weights, ground):
    with VideoSink(Path("flight.mp4"), 10) as video:
        for index, left in enumerate(range(0, 361, 12)):
            video.write(ground[:, left : left + 240].copy(), index / 10)
    run_command(weights(), "source=flight.mp4")
    assert read_rows("out/counts.csv") == [
        {"source": "flight", "class": "3", "name": "car", "count": str(len(CENTRES))}
    ]
    tracks = read_tracks(Path("out/tracks/flight.txt"))
    assert len(set(tracks.track_ids)) == len(read_rows("out/tracks.csv")) == len(CENTRES)
    centres = tracks.objects.xyxy.reshape(-1, 2, 2).mean(1) + np.outer(tracks.frame_indices, (12, 0))
    nearest = np.linalg.norm(centres[:, None] - CENTRES, axis=2).argmin(1)
    assert len(set(zip(tracks.track_ids, nearest, strict=True))) == len(CENTRES)
    assert [frame.pixels.shape for frame in read_video(Path("out/previews/flight.mp4"))] == [(200, 240, 3)] * 31
    again = predict_scenes(weights(), "flight.mp4", project=".", name="out", backend="torch", coarse=False)
    assert again.skipped == ["flight"] and again.counts == {"car": len(CENTRES)}


@pytest.mark.parametrize(("fit", "max_fraction"), [(False, 0.7), (True, 0.95)])
def test_skipping_unchanged_tiles_keeps_every_box(weights, ground, monkeypatch, fit, max_fraction):
    with VideoSink(Path("flight.mp4"), 30) as video:
        for index in range(40):
            frame = ground[:, 2 * index : 2 * index + 500].copy()
            frame[75:85, 400 - 7 * index : 416 - 7 * index] = 255  # a mover
            video.write(frame, index / 30)
    sizes, find_squares = [], TileDetector._detect_images
    monkeypatch.setattr(
        TileDetector, "_detect_images", lambda _, images: sizes.append(np.size(images)) or find_squares(_, images)
    )
    results = []
    for refresh in (0, 0.16):
        sizes.clear()
        run = predict_scenes(weights(), "flight.mp4", backend="torch", coarse=False, fit=fit, refresh=refresh)
        tracks = read_tracks(run.folder / "tracks/flight.txt")
        results.append((sum(sizes), run.counts, np.c_[100 * tracks.frame_indices, tracks.objects.xyxy]))
    (all_pixels, expected_counts, expected), (fewer_pixels, counts, boxes) = results
    assert fewer_pixels < max_fraction * all_pixels and counts == expected_counts == {"car": len(CENTRES) + 1}
    assert (np.abs(expected[:, None] - boxes).max(2).min(1) < 3).mean() > 0.97


def test_a_stream_is_recorded_without_its_password(weights, ground, monkeypatch, capfd):
    data = cv2.imencode(".jpg", ground[:, :240])[1].tobytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=f\r\n\r\n")
            with suppress(OSError):
                for _ in range(200):
                    self.wfile.write(b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data))
                    self.wfile.write(data + b"\r\n")
                    time.sleep(0.1)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for _ in range(2):
            run_command(weights(), f"source=http://me:hunter2@127.0.0.1:{server.server_port}/a", "max_frames=12")
        server.shutdown()
    assert [row["count"] for row in read_rows("out/counts.csv")] == ["12", "12"]  # the first recording is kept
    written = b"".join(path.read_bytes() + bytes(path) for path in Path("out").rglob("*") if path.is_file())
    assert b"hunter2" not in written + str(capfd.readouterr()).encode()


def test_overlapping_scenes_give_one_map_and_zone_counts(weights, ground):
    Path("in").mkdir()
    transform = rasterio.Affine(0.25, 0, 500_000, 0, -0.25, 5_000_000)
    for name, (left, right) in {"a": (0, 352), "b": (200, 600)}.items():
        profile = {"crs": "EPSG:32633", "transform": transform @ rasterio.Affine.translation(left, 0), "dtype": "uint8"}
        with rasterio.open(f"in/{name}.tif", "w", "GTiff", right - left, 200, 3, **profile) as file:
            file.write(ground[:, left:right].transpose(2, 0, 1))
    ring = [transform @ point for point in ((0, 0), (270, 0), (270, 130), (0, 130), (0, 0))]
    zone = {"type": "Feature", "properties": {"name": "=north"}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    Path("zones.geojson").write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": [zone]}))
    run_command(weights(), "source=in", "zones=zones.geojson")
    about = pyogrio.read_info("out/detections.gpkg")
    assert (about["features"], about["crs"]) == (len(CENTRES), "EPSG:32633")
    features = json.loads(Path("out/detections.geojson").read_text())["features"]
    sizes = [[each["properties"][key] for key in ("length_m", "width_m", "area_m2")] for each in features]
    np.testing.assert_allclose(sizes, [(4, 2.5, 10)] * len(CENTRES), rtol=0.002)
    assert (
        sum(int(row["count"]) for row in read_rows("out/counts.csv"))
        == len(CENTRES)
        < len(read_rows("out/detections.csv"))
    )
    assert [list(row.values()) for row in read_rows("out/zones.csv") if row["count"] != "0"] == [
        ["'=north", "3", "car", "10"]
    ]

    Image.fromarray(ground).save(
        "in/photo.jpg", xmp=b'<a drone-dji:GimbalYawDegree="4" drone-dji:GimbalPitchDegree="-90"'
    )
    run_command(weights(), "source=in")
    assert "RelativeAltitude" in json.loads(Path("out/run.json").read_text())["unmapped"]["photo"]
    assert sum(row["scene"] == "photo" for row in read_rows("out/detections.csv")) == len(CENTRES)
    with pytest.raises(SystemExit, match=r"photo: it is in no zone's count: its tags lack the GPS position"):
        run_command(weights(), "source=in", "zones=zones.geojson")

import json
import tracemalloc

import cv2
import numpy as np
import pytest
import rasterio
import shapely

from smalltargets.errors import InputError
from smalltargets.io.contrast import BandChoice
from smalltargets.io.georeference import read_georeference
from smalltargets.objects import Objects
from ultralytics_aclc import SceneDetector, predict_scenes
from ultralytics_aclc.scenes.slicer import slice_scene
from ultralytics_aclc.scenes.sources import open_source

UTM = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.5, 0, 500000, 0, -0.5, 0)}  # 3 degrees east, on the equator
layouts = pytest.mark.parametrize("tiled", [True, False])


def write_raster(path, pixels, **profile):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **UTM | profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


def read_tiles(source, tile=128):
    seen = []
    slice_scene(source, lambda tiles: seen.extend(tiles) or [Objects.empty()] * len(tiles), tile)
    return seen


@layouts
def test_windows_are_the_files_pixels(tmp_path, create_image, tiled):
    bgr = create_image(700, 450)
    source = open_source(write_raster(tmp_path / "a.TIF", bgr[..., ::-1], tiled=tiled, compress="deflate"))
    tiles = read_tiles(source)
    assert len(tiles) == 35
    for pixels, (left, top, right, bottom), _ in tiles:
        np.testing.assert_array_equal(pixels, bgr[top:bottom, left:right])
    np.testing.assert_array_equal(source.overview, bgr)


@layouts
@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 0), ("uint16", None), ("uint16", 65535), ("float32", np.nan)])
def test_a_narrow_range_gets_one_usable_stretch(tmp_path, tiled, dtype, nodata):
    ramp = np.tile(np.linspace(7000, 7400, 600), (400, 1))
    pixels = np.dstack([ramp, ramp, ramp, np.full_like(ramp, 30000)]).astype(dtype)
    pixels[200:] = nodata or 0
    pixels[5, 5] = 60000
    source = open_source(write_raster(tmp_path / "a.tif", pixels, tiled=tiled, nodata=nodata))
    tiles = read_tiles(source)
    assert {tile.window[1] for tile in tiles} == {0, 103}
    for tile, (left, _, right, _), _ in tiles:
        np.testing.assert_allclose(tile[10], np.tile(np.linspace(0, 255, 600)[left:right, None], 3), atol=2)


def test_a_16_bit_png_is_stretched_too(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.tile(np.linspace(7000, 7400, 256).astype("uint16"), (50, 1)))
    np.testing.assert_allclose(open_source(tmp_path / "a.png").overview[0, :, 0], range(256), atol=2)


def test_a_huge_png_is_read_by_window(tmp_path, create_image, monkeypatch):
    monkeypatch.setattr("smalltargets.io.images.MAX_DECODED_PIXELS", 1000)
    cv2.imwrite(str(tmp_path / "a.png"), create_image(300, 200))
    source = open_source(tmp_path / "a.png")
    assert not source.overview.any()
    np.testing.assert_array_equal(read_tiles(source)[-1].pixels, create_image(300, 200)[-128:, -128:])


def test_bands_and_stretch_can_be_chosen(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.tile(np.array([100, 200, 300, 400, 510], "uint16"), (40, 40, 1)))
    [tile] = read_tiles(open_source(path, BandChoice(bands=(5, 1, 2), stretch=(0, 510))))
    assert tile.pixels[0, 0].tolist() == [100, 50, 255]
    with pytest.raises(InputError, match="exceeds the scene's band_count=5"):
        open_source(path, BandChoice(bands=(6, 1, 2)))


@layouts
def test_transparent_windows_are_skipped(tmp_path, tiled):
    pixels = np.full((128, 600, 4), 255, np.uint8)
    pixels[:, 100:, 3] = 0
    path = write_raster(tmp_path / "a.tif", pixels, tiled=tiled, photometric="rgb", alpha="yes")
    assert [tile.window[0] for tile in read_tiles(open_source(path))] == [0]


def test_a_palette_is_applied(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.ones((40, 40, 1), np.uint8))
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {1: (10, 20, 30, 255)})
    assert read_tiles(open_source(path))[0].pixels[0, 0].tolist() == [30, 20, 10]


@layouts
def test_a_huge_sparse_scene_takes_bounded_memory(tmp_path, weights, create_image, tiled, monkeypatch):
    monkeypatch.setattr("ultralytics_aclc.scenes.sources.OVERVIEW_PIXELS", 1_000_000)
    patch, profile = create_image(128, 128).clip(1), UTM | {"tiled": tiled, "nodata": 0, "sparse_ok": True}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 8000, 8000, 3, dtype="uint8", **profile) as file:
        file.write(patch.transpose(2, 0, 1), window=((6000, 6128), (7000, 7128)))
    detector = SceneDetector(weights(), tile=256, imgsz=256, coarse=False)
    tracemalloc.start()
    result = detector(tmp_path / "a.tif")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 8000 * 3 / 4
    assert result.orig_shape == (8000, 8000)
    assert len(result) > 0
    np.testing.assert_allclose(result.boxes.xywh[:, :2].numpy() - [7064, 6064], 0, atol=400)
    assert result.cpu()[:3].plot().shape == (1000, 1000, 3)


@pytest.mark.parametrize("config", ["yolo11n.yaml", "yolo11n-obb.yaml"])
def test_geojson_is_in_longitude_and_latitude(tmp_path, weights, create_image, config):
    run = predict_scenes(weights(config), write_raster(tmp_path / "port.tif", create_image(300, 200)), project=tmp_path)
    features = json.loads((run.folder / "geojson/port.geojson").read_text())["features"]
    detections = run.detections["port"]
    assert len(features) == len(detections) > 0
    polygons = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert all(polygon.exterior.is_ccw for polygon in polygons)
    metres = detections.corners.mean(1) * [0.5, -0.5] / 0.9996  # UTM's scale on its central meridian
    expected = metres / [111319.49, 110574.28] + [3, 0]  # metres in a degree at the equator
    np.testing.assert_allclose(shapely.get_coordinates(shapely.centroid(polygons)), expected, atol=2e-8, rtol=0)


def test_control_points_georeference_too(tmp_path):
    points = [rasterio.control.GroundControlPoint(y, x, 10 + x / 100, 50 - y / 100) for x in (0, 40) for y in (0, 40)]
    path = write_raster(
        tmp_path / "a.tif", np.ones((40, 40, 3), np.uint8), transform=None, crs="EPSG:4326", gcps=points
    )
    np.testing.assert_allclose(read_georeference(path).to_lonlat(np.array([[10.5, 20.0]])), [[10.105, 49.8]])


@layouts
def test_a_truncated_raster_is_an_error(tmp_path, create_image, tiled):
    path = write_raster(tmp_path / "a.tif", create_image(600, 600), tiled=tiled)
    path.write_bytes(path.read_bytes()[:300000])
    with pytest.raises(InputError, match=r"a\.tif cannot be read"):
        read_tiles(open_source(path))

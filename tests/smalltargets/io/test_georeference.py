import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import warp
from rasterio.control import GroundControlPoint

from smalltargets.errors import MissingPositionError
from smalltargets.io.georeference import read_georeference
from smalltargets.maps.files import write_geojson
from smalltargets.maps.ground import GroundScene
from smalltargets.objects import Objects

POINTS = np.random.default_rng(0).uniform(0, 100, (20, 2))


def convert_to_lonlat(path, points):
    return read_georeference(path).to_lonlat(points)


def write_raster(path, **profile):
    with rasterio.open(path, "w", "GTiff", 100, 100, 1, dtype="uint8", **profile):
        return path


def to_lonlat(crs, x, y):
    return np.column_stack(warp.transform(crs, "EPSG:4326", x, y))


@pytest.mark.parametrize(("name", "world_name"), [("a.png", "a.pgw"), ("a.jpg", "a.wld"), ("a.tif", "a.tfw")])
def test_a_world_file_gives_positions(write_file, name, world_name):
    path = write_file(name, np.zeros((100, 100), np.uint8))
    write_file(world_name, "0.5\r\n0\r\n0\r\n-0.5\r\n500000.25\r\n3999999.75\r\n")
    with pytest.raises(MissingPositionError, match=r"\.prj"):
        read_georeference(path)
    write_file("a.prj", rasterio.CRS.from_epsg(32611).to_wkt(version="WKT1_ESRI"))
    expected = to_lonlat("EPSG:32611", 500000 + POINTS[:, 0] / 2, 4000000 - POINTS[:, 1] / 2)
    np.testing.assert_allclose(convert_to_lonlat(path, POINTS), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(("longitude", "latitude"), [(15, 78), (180, 20), (-179, -80)])
def test_control_points_of_a_250_km_scene_fit_within_10_m(tmp_path, longitude, latitude):
    crs = f"+proj=tmerc +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    grid = np.mgrid[0:101:10, 0:101:10].reshape(2, -1).T
    gcps = [
        GroundControlPoint(y, x, *point)
        for (x, y), point in zip(grid, to_lonlat(crs, *(grid.T - 50) * 2500), strict=True)
    ]
    lonlat = convert_to_lonlat(write_raster(tmp_path / "a.tif", crs="EPSG:4326", gcps=gcps), POINTS)
    metres = np.column_stack(warp.transform("EPSG:4326", crs, *lonlat.T))
    assert np.abs(metres - (POINTS - 50) * 2500).max() < 10


def test_rpcs_are_evaluated_at_their_own_height(tmp_path):
    def create_terms(values):
        return [values.get(index, 0.0) for index in range(20)]

    offsets = {"height_off": 1600, "lat_off": 40, "long_off": -105, "line_off": 50, "samp_off": 50}
    scales = {"height_scale": 500, "lat_scale": 3e-4, "long_scale": 4e-4, "line_scale": 50, "samp_scale": 50}
    numerators = {"line_num_coeff": create_terms({2: -1}), "samp_num_coeff": create_terms({1: 1, 3: 5})}
    rpcs = rasterio.rpc.RPC(
        **offsets, **scales, **numerators, line_den_coeff=create_terms({0: 1}), samp_den_coeff=create_terms({0: 1})
    )
    lonlat = convert_to_lonlat(write_raster(tmp_path / "a.tif", rpcs=rpcs), np.array([[50.5, 50.5]]))
    np.testing.assert_allclose(lonlat, [[-105, 40]], atol=1e-5, rtol=0)


def test_points_off_the_globe_have_no_position(tmp_path):
    disc = {"crs": "+proj=geos +lon_0=-75 +h=35786023", "transform": rasterio.Affine(1.2e5, 0, -6e6, 0, -1.2e5, 6e6)}
    lonlat = convert_to_lonlat(write_raster(tmp_path / "a.tif", **disc), np.array([[0.0, 0], [50, 50]]))
    np.testing.assert_allclose(lonlat, [[np.nan, np.nan], [-75, 0]], atol=1e-9)


def test_geojson_is_cut_at_the_antimeridian(tmp_path):
    boxes = Objects([[179, 0, -178, 1], [np.nan] * 4, [190, 1, 191, 0]], [0, 0, 0])
    scene = GroundScene("a", boxes, boxes.corners, np.zeros(3, bool), np.zeros((0, 2)), "EPSG:4326", "geotransform", 0)
    write_geojson(tmp_path / "a.geojson", [scene], ["ship"])
    crossing, missing, shifted = (
        each["geometry"] for each in json.loads((tmp_path / "a.geojson").read_text())["features"]
    )
    parts = shapely.geometry.shape(crossing).geoms
    assert sorted(part.bounds for part in parts) == [(-180, 0, -178, 1), (179, 0, 180, 1)]
    assert all(part.exterior.is_ccw for part in (*parts, shapely.geometry.shape(shifted)))
    assert missing is None and shapely.geometry.shape(shifted).bounds == (-170, 0, -169, 1)

"""Sizes, repeats, zones and GeoPackages, on scenes of known objects."""

import json

import numpy as np
import pyogrio.raw
import pytest
import shapely
from pyproj import CRS, Transformer

from smalltargets.errors import LabelError
from smalltargets.io.georeference import Georeference
from smalltargets.maps.files import write_geopackage
from smalltargets.maps.ground import GroundScene
from smalltargets.maps.repeats import remove_repeats
from smalltargets.maps.zones import Zones
from smalltargets.objects import Objects

CRS_TEXT = "+proj=tmerc +lon_0=10 +lat_0=60 +datum=WGS84"
TO_LONLAT = Transformer.from_crs(CRS_TEXT, 4326, always_xy=True).transform


def create_scene(boxes, window, classes=None, shift=(0, 0), degrees=0, error_metres=0):
    """What a scene over `window`, of 10 pixels a metre, shows of `boxes`. Both are in metres."""
    origin, size = np.array(window[:2]), np.subtract(window[2:], window[:2])
    objects = Objects(boxes, np.zeros(len(boxes)) if classes is None else classes)
    visible = objects.with_coords(10 * (objects.xyxy - np.tile(origin, 2)).clip(0, np.tile(size, 2)))

    def to_lonlat(points):
        turned = ((points / 10 - size / 2) @ (1, 1j)) * np.exp(1j * np.radians(degrees))
        return np.column_stack(TO_LONLAT(*(np.column_stack([turned.real, turned.imag]) + origin + size / 2 + shift).T))

    georeference = Georeference(to_lonlat, CRS_TEXT, "test", error_metres)
    return GroundScene.from_pixels("a", visible[visible.areas > 20 * objects.areas], tuple(10 * size), georeference)


def create_car_park(rng):
    bays = np.array([(x, y) for x in np.arange(3, 145, 2.6) for y in np.arange(3, 90, 9)])
    bays = bays[rng.random(len(bays)) < 0.6] + rng.uniform(-0.2, 0.2, (1, 2))
    return np.hstack([bays, bays + np.array([1.8, 4.5])])


def count_distinct(scenes):
    return sum(len(scene.objects) for scene in remove_repeats(scenes))


@pytest.mark.parametrize("overlap", [0, 1, 20])
@pytest.mark.parametrize("seed", range(3))
def test_rasters_count_each_car_once(overlap, seed):
    cars = create_car_park(rng := np.random.default_rng(seed))
    windows = [(x, y, x + 50 + overlap, y + 50 + overlap) for x in (0, 50, 100) for y in (0, 50)]
    assert count_distinct([create_scene(cars, windows[index]) for index in rng.permutation(6)]) == len(cars)


@pytest.mark.parametrize("seed", range(6))
def test_photos_that_are_metres_off_count_each_car_once(seed):
    cars = create_car_park(rng := np.random.default_rng(seed))
    scenes = [
        create_scene(cars, (x, y, x + 60, y + 45), None, rng.normal(0, 1.2, 2), rng.normal(0, 1), 6)
        for y in range(-5, 70, 20)
        for x in range(-5, 110, 18)
    ]
    assert count_distinct(scenes) == pytest.approx(len(cars), rel=0.02)


def test_the_uncut_view_is_kept_and_neighbours_stay_apart():
    boxes = [(48, 10, 52.5, 11.8), (47, 30, 48.8, 34.5), (50.2, 30, 52, 34.5)]
    left, right = remove_repeats([create_scene(boxes, (0, 0, 50, 50)), create_scene(boxes, (40, 0, 90, 50))])
    assert len(left.objects) + len(right.objects) == 3
    np.testing.assert_allclose(np.vstack([left.sizes, right.sizes]), [(4.5, 1.8, 8.1)] * 3, atol=0.001)


def test_geopackage_has_the_scenes_crs_and_sizes(tmp_path):
    scene = create_scene([(10, 10, 14, 12), (20, 5, 21, 8)], (0, 0, 50, 50), [1, 0])
    write_geopackage(tmp_path / "a.gpkg", [scene, scene.select_rows([])], ["car", "båt"])
    metadata, _, geometries, columns = pyogrio.raw.read(tmp_path / "a.gpkg")
    fields = dict(zip(metadata["fields"], (column.tolist() for column in columns), strict=True))
    assert CRS(metadata["crs"]).equals(CRS(CRS_TEXT), ignore_axis_order=True)
    np.testing.assert_allclose(
        shapely.bounds(shapely.from_wkb(geometries)), [(10, 10, 14, 12), (20, 5, 21, 8)], atol=1e-6
    )
    assert [fields[key] for key in ("name", "length_m", "width_m", "area_m2")] == [
        ["båt", "car"],
        [4, 3],
        [2, 1],
        [8, 3],
    ]


def test_zones_count_centres_by_class(tmp_path):
    def write_zones(geometries, names):
        features = [
            {
                "type": "Feature",
                "properties": {"Name": name},
                "geometry": shapely.geometry.mapping(shapely.transform(each, TO_LONLAT, interleaved=False)),
            }
            for each, name in zip(geometries, names, strict=True)
        ]
        (path := tmp_path / "zones.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return path

    scene = create_scene([(1, 1, 3, 3), (9, 9, 11, 11), (19, 1, 24, 3), (30, 1, 32, 3)], (0, 0, 50, 50), [0, 0, 1, 1])
    ring = shapely.box(0, 0, 20, 20) - shapely.box(5, 5, 15, 15)
    zones = Zones(write_zones([ring, shapely.box(20, 0, 40, 20), shapely.box(0, 0, 25, 25)], ["west", "east", None]))
    assert zones.names == ["west", "east", "3"]
    assert zones.count_objects([scene], 2).tolist() == [[1, 0], [0, 2], [2, 1]]
    with pytest.raises(LabelError, match="feature 2 is not a polygon"):
        Zones(write_zones([ring, shapely.Point(1, 1)], "ab"))

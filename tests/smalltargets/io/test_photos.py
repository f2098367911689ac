"""Ground positions of drone photos, against trigonometry."""

import math

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from pyproj import Geod

from smalltargets.errors import MissingPositionError
from smalltargets.io.georeference import read_georeference

LONGITUDE, LATITUDE, FOCAL_LENGTH = -70.5, -33.25, 500 * 24 / math.hypot(36, 24)


def write_photo(path, as_elements=False, focal_35mm=24, orientation=1, **changes):
    tags = {
        "RelativeAltitude": "+100.0",
        "GimbalYawDegree": 0,
        "GimbalPitchDegree": -90,
        "GimbalRollDegree": 0,
    } | changes
    template = "<drone-dji:{0}>{1}</drone-dji:{0}>" if as_elements else ' drone-dji:{0}="{1}"'
    text = "".join(template.format(*item) for item in tags.items() if item[1] is not None)
    (exif := Image.Exif())[Base.Orientation] = orientation
    exif.get_ifd(IFD.GPSInfo).update(
        {GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (33, 15, 0), GPS.GPSLongitudeRef: "W", GPS.GPSLongitude: (70, 30, 0)}
    )
    exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = focal_35mm
    Image.new("RGB", (400, 300)).save(path, exif=exif, xmp=f"<rdf:Description{'>' * as_elements}{text}".encode())
    return path


def measure_offset(path, x, y):
    """Metres east and north of the drone."""
    azimuth, _, distance = Geod(ellps="WGS84").inv(
        LONGITUDE, LATITUDE, *read_georeference(path).to_lonlat(np.array([[x, y]]))[0]
    )
    return distance * math.sin(math.radians(azimuth)), distance * math.cos(math.radians(azimuth))


STEP = 100 * 100 / FOCAL_LENGTH  # metres on the ground for 100 px, straight down


@pytest.mark.parametrize(
    ("tags", "pixel", "expected"),
    [
        ({}, (300, 50), (STEP, STEP)),
        ({"as_elements": True}, (100, 150), (-STEP, 0)),
        ({"GimbalYawDegree": 90}, (200, 50), (STEP, 0)),
        ({"GimbalYawDegree": 90}, (300, 150), (0, -STEP)),
        ({"GimbalRollDegree": 180}, (200, 50), (0, -STEP)),
        ({"GimbalPitchDegree": -30, "GimbalYawDegree": -90}, (200, 150), (-100 * math.sqrt(3), 0)),
        ({"GimbalPitchDegree": -45}, (200, 250), (0, 100 * math.tan(math.pi / 4 - math.atan(100 / FOCAL_LENGTH)))),
        ({"CalibratedFocalLength": 4000, "CalibratedOpticalCenterX": 2000}, (300, 150), (25, 0)),
        ({"orientation": 6}, (250, 200), (0, STEP)),
        ({"GimbalPitchDegree": -10}, (200, 0), (math.nan, math.nan)),
    ],
)
def test_pixels_meet_the_ground(tmp_path, tags, pixel, expected):
    np.testing.assert_allclose(measure_offset(write_photo(tmp_path / "a.JPG", **tags), *pixel), expected, atol=0.01)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"RelativeAltitude": None}, "RelativeAltitude"),
        ({"RelativeAltitude": "-3"}, "RelativeAltitude"),
        ({"GimbalYawDegree": None}, "GimbalYawDegree"),
        ({"GimbalPitchDegree": "level"}, "GimbalPitchDegree"),
        ({"GimbalPitchDegree": 0}, "all are 0"),
        ({"focal_35mm": 0}, "focal length"),
    ],
)
def test_a_missing_tag_is_named(tmp_path, tags, message):
    with pytest.raises(MissingPositionError, match=message):
        read_georeference(write_photo(tmp_path / "a.jpg", **tags))


def test_a_photo_without_tags_has_no_georeference(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    assert read_georeference(tmp_path / "a.jpg") is None

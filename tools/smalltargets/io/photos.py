"""A drone photo's camera, from its EXIF and XMP tags, and where its pixels meet flat ground."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import JpegImagePlugin, TiffImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from smalltargets.errors import MissingPositionError

_XMP_TAG = re.compile(r"""\b(?:drone-dji|drone|DJI):(\w+)\s*(?:=\s*["']|>)([^"'<]*)""")
_FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # millimetres
_MILLIMETRES_BY_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_MIN_DEPRESSION = math.sin(math.radians(2))  # nearer to the horizon, the distance is meaningless
_GPS_ERROR_METRES, _ANGLE_ERROR = 4.0, math.radians(2)


@dataclass(frozen=True)
class Camera:
    """In degrees: yaw is clockwise from north, and pitch -90 is straight down. The lens model is OpenCV's."""

    longitude: float
    latitude: float
    height: float  # metres above the take-off point
    yaw: float
    pitch: float
    roll: float
    matrix: np.ndarray
    distortion: np.ndarray

    @property
    def error_metres(self) -> float:
        return _GPS_ERROR_METRES + _ANGLE_ERROR * self.height

    def to_lonlat(self, points_xy: np.ndarray) -> np.ndarray:
        """Of (N, 2) positions in the stored image. One at or above the horizon gives NaN."""
        from pyproj import Geod

        criteria = cv2.TERM_CRITERIA_COUNT, 30, 0
        rays = cv2.undistortPoints(points_xy[:, None].astype(float), self.matrix, self.distortion, criteria=criteria)
        directions = np.column_stack([np.ones(len(rays)), rays.reshape(-1, 2)])  # forward, right and down
        for axis, degrees in enumerate((self.roll, self.pitch, self.yaw)):
            directions = directions @ cv2.Rodrigues(np.eye(3)[axis] * math.radians(degrees))[0].T
        north, east, down = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).T
        distances = self.height * np.hypot(north, east) / np.where(down > _MIN_DEPRESSION, down, np.nan)
        start = np.full(len(rays), self.longitude), np.full(len(rays), self.latitude)
        return np.column_stack(Geod(ellps="WGS84").fwd(*start, np.degrees(np.arctan2(east, north)), distances)[:2])


def is_geotagged(path: Path) -> bool:
    return _get_position(*_read_tags(path)[1:]) is not None


def read_camera(path: Path, stored_size: tuple[int, int]) -> Camera | None:
    """None for an image without a position or a drone's tags.

    Raises:
        MissingPositionError: It has only some of the tags.
    """
    exif, gps, xmp = _read_tags(path)
    if not (position := _get_position(gps, xmp)) and not xmp:
        return None
    angles = {name: _to_number(xmp.get(f"gimbal{name.lower()}degree")) for name in ("Yaw", "Pitch", "Roll")}
    height, lens = _to_number(xmp.get("relativealtitude")), _get_lens(exif, xmp, stored_size)
    is_missing = {
        "the GPS position": not position,
        "a height above the ground (XMP RelativeAltitude)": not height > 0,
        "the gimbal's yaw (XMP GimbalYawDegree)": math.isnan(angles["Yaw"]),
        "the gimbal's pitch (XMP GimbalPitchDegree)": math.isnan(angles["Pitch"]),
        "the gimbal's angles (all are 0, which means unrecorded)": not any(angles.values()),
        "the focal length (EXIF FocalLengthIn35mmFilm)": not lens,
    }
    if not (position and lens) or any(is_missing.values()):
        raise MissingPositionError(f"its tags lack {', '.join(name for name in is_missing if is_missing[name])}")
    return Camera(*position, height, angles["Yaw"], angles["Pitch"], float(np.nan_to_num(angles["Roll"])), *lens)


def _read_tags(path: Path) -> tuple[Mapping[int, Any], Mapping[int, Any], dict[str, str]]:
    """EXIF, GPS, and the drone's XMP by lower-case name."""
    parsers: list[Any] = [JpegImagePlugin.JpegImageFile, TiffImagePlugin.TiffImageFile]
    with path.open("rb") as file:
        for parse in parsers:
            file.seek(0)
            with suppress(OSError, SyntaxError, ValueError, TypeError):
                exif = (image := parse(file)).getexif()
                packet = image.info.get("xmp") or b""
                matches = _XMP_TAG.findall(packet if isinstance(packet, str) else packet.decode(errors="replace"))
                xmp = {name.lower(): value for name, value in matches if value.strip()}
                return {**exif, **exif.get_ifd(IFD.Exif)}, exif.get_ifd(IFD.GPSInfo), xmp
    return {}, {}, {}


def _to_number(value: Any) -> float:
    try:
        return number if math.isfinite(number := float(value)) else math.nan
    except TypeError, ValueError, ZeroDivisionError:
        return math.nan


def _get_position(gps: Mapping[int, Any], xmp: Mapping[str, str]) -> tuple[float, float] | None:
    def get_degrees(tag: int, reference: int) -> float:
        parts = zip(np.ravel(gps.get(tag, math.nan)), (1, 60, 3600), strict=False)
        sign = -1 if str(gps.get(reference)).upper().startswith(("S", "W")) else 1
        return sign * sum(_to_number(part) / divisor for part, divisor in parts)

    precise = _to_number(xmp.get("gpslongitude") or xmp.get("gpslongtitude")), _to_number(xmp.get("gpslatitude"))
    standard = get_degrees(GPS.GPSLongitude, GPS.GPSLongitudeRef), get_degrees(GPS.GPSLatitude, GPS.GPSLatitudeRef)
    return next(
        (each for each in (precise, standard) if any(each) and abs(each[0]) <= 180 and abs(each[1]) <= 90), None
    )


def _get_lens(
    exif: Mapping[int, Any], xmp: Mapping[str, str], size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The camera matrix and distortion. Tags in pixels refer to the size before any resizing."""
    width, height = size
    original_widths = (
        2 * _to_number(xmp.get("calibratedopticalcenterx")),
        _to_number(exif.get(Base.ExifImageWidth)),
        width,
    )
    scale = width / next(each for each in original_widths if each > 0)
    unit = _MILLIMETRES_BY_UNIT.get(exif.get(Base.FocalPlaneResolutionUnit, 2), math.nan)
    diagonal = 1.25 * width if width > 1.6 * height else math.hypot(*size)  # 16:9 is a crop of the sensor
    focal_lengths = (
        scale * _to_number(xmp.get("calibratedfocallength")),
        scale * _to_number(exif.get(Base.FocalLength)) * _to_number(exif.get(Base.FocalPlaneXResolution)) / unit,
        diagonal * _to_number(exif.get(Base.FocalLengthIn35mmFilm)) / _FULL_FRAME_DIAGONAL,
    )
    if not (focal_length := next((each for each in focal_lengths if each > 0), None)):
        return None
    lens = np.array([focal_length, focal_length, 0, 0, 0, 0, 0, 0, 0])
    dewarp = np.array([_to_number(each) for each in xmp.get("dewarpdata", "").rpartition(";")[2].split(",")])
    if _to_number(xmp.get("dewarpflag")) == 0 and len(dewarp) == len(lens) and np.isfinite(dewarp).all():
        lens = np.r_[scale * dewarp[:4], dewarp[4:]]
    zoom = float(np.fmax(_to_number(exif.get(Base.DigitalZoomRatio)), 1))
    matrix = [[zoom * lens[0], 0, width / 2 + lens[2]], [0, zoom * lens[1], height / 2 + lens[3]], [0, 0, 1]]
    return np.array(matrix), lens[4:]

"""Between an image's pixels and positions on the Earth."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from smalltargets.errors import MissingPositionError
from smalltargets.files import read_text
from smalltargets.io.discovery import RASTER_SUFFIXES, TIFF_SUFFIXES, find_sidecars
from smalltargets.io.images import read_header, read_image_size
from smalltargets.io.photos import read_camera
from smalltargets.io.pixels import to_stored_points, to_upright_points

WGS84 = "EPSG:4326"
_MODEL_ERROR = 5.0  # metres


@dataclass(frozen=True)
class Georeference:
    """
    Attributes:
        to_lonlat: From (N, 2) positions in the upright image to WGS 84. A point that is off the globe gives NaN.
        crs: The image's own coordinate system.
        method: How positions are found, with any assumption.
        error_metres: How far its positions may be from those of another image.
    """

    to_lonlat: Callable[[np.ndarray], np.ndarray]
    crs: str
    method: str
    error_metres: float = 0.0


@dataclass(frozen=True, eq=False)
class PixelGrid:
    """An affine map between the upright image's pixels and a coordinate system."""

    crs: str
    transform: Any
    size: tuple[int, int]
    orientation: int

    def to_map(self, points_xy: np.ndarray) -> np.ndarray:
        return _apply_affine(self.transform, to_stored_points(points_xy, self.orientation, self.size))

    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        return to_upright_points(_apply_affine(~self.transform, positions), self.orientation, self.size)


def read_pixel_grid(path: Path) -> PixelGrid | None:
    """By the image's geotransform or world file, if it has one in a coordinate system on the Earth."""
    sidecars = find_sidecars(path)
    if path.suffix.lower() not in RASTER_SUFFIXES and not sidecars:
        return None
    from rasterio import CRS

    from smalltargets.io.rasters import enter_gdal, open_dataset

    with open_dataset(path) as file, enter_gdal(path):
        if file.transform.is_identity or file.transform.is_degenerate:
            return None
        projections = (CRS.from_user_input(read_text(each)) for each in sidecars if each.suffix.lower() == ".prj")
        if not (crs := file.crs or next(projections, None)) or not (crs.is_geographic or crs.is_projected):
            return None
        orientation = _read_orientation(path)
        return PixelGrid(crs.to_wkt(), file.transform, file.shape if orientation > 4 else file.shape[::-1], orientation)


def read_georeference(path: Path) -> Georeference | None:
    """By a geotransform, a world file, ground control points, RPCs or a drone's tags. None if it has none of them.

    Raises:
        MissingPositionError: What it has is not sufficient.
    """
    if grid := read_pixel_grid(path):
        return Georeference(lambda xy: reproject_points(grid.crs, WGS84, grid.to_map(xy)), grid.crs, "geotransform")
    size, orientation = read_image_size(path), _read_orientation(path)

    def from_upright(convert: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        return lambda xy: convert(to_stored_points(xy, orientation, size)) if len(xy) else xy

    if path.suffix.lower() in RASTER_SUFFIXES or find_sidecars(path):
        from smalltargets.io.rasters import enter_gdal, open_dataset

        with open_dataset(path) as file, enter_gdal(path):
            if len(file.gcps[0]) >= 3 and file.gcps[1]:
                convert = partial(_interpolate_control_points, file.gcps[0], file.gcps[1].to_wkt())
                return Georeference(from_upright(convert), WGS84, "ground control points", _MODEL_ERROR)
            if file.rpcs:
                method = "RPCs, assuming flat ground at their mean height"
                return Georeference(from_upright(partial(_apply_rpcs, file.rpcs)), WGS84, method, _MODEL_ERROR)
            if not file.transform.is_identity:
                raise MissingPositionError("it has no coordinate system on the Earth, which a .prj file gives")
    if camera := read_camera(path, size[::-1] if orientation > 4 else size):
        method = "camera tags, assuming flat ground at the take-off height"
        return Georeference(from_upright(camera.to_lonlat), WGS84, method, camera.error_metres)
    return None


def reproject_points(source_crs: str, target_crs: str, points: np.ndarray) -> np.ndarray:
    """Of (N, 2) or (N, 3) positions, east first. One that is outside a projection gives NaN."""
    if source_crs == target_crs or not len(points):
        return points
    projected = np.column_stack(_create_transformer(source_crs, target_crs).transform(*points.T.copy()))
    return np.where(np.isfinite(projected), projected, np.nan)


@lru_cache(64)
def _create_transformer(source_crs: str, target_crs: str) -> Any:
    from pyproj import Transformer

    return Transformer.from_crs(source_crs, target_crs, always_xy=True)


def _apply_affine(transform: Any, points: np.ndarray) -> np.ndarray:
    matrix = np.reshape(transform[:6], (2, 3))
    return points @ matrix[:, :2].T + matrix[:, 2]


def _apply_rpcs(rpcs: Any, points_xy: np.ndarray) -> np.ndarray:
    from rasterio import transform

    heights = np.full(len(points_xy), rpcs.height_off)  # the best that is known without an elevation model
    return np.column_stack(transform.xy(rpcs, points_xy[:, 1], points_xy[:, 0], heights, offset="ul"))


def _read_orientation(path: Path) -> int:
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return header.orientation if (header := read_header(path)) else 1
    import tifffile

    from smalltargets.io.tiff import get_orientation

    with tifffile.TiffFile(path) as file:
        return get_orientation(file.pages.first)


def _interpolate_control_points(control_points: list[Any], crs: str, points_xy: np.ndarray) -> np.ndarray:
    """A thin-plate spline, in the coordinates where the image is nearest to affine.

    Degrees bend near the poles and jump at the antimeridian; a local projection does neither.
    """
    from scipy.interpolate import RBFInterpolator

    pixels, unique = np.unique([(point.col, point.row) for point in control_points], axis=0, return_index=True)
    lonlat = reproject_points(crs, WGS84, np.array([(point.x, point.y) for point in control_points])[unique])
    local_crs = "+proj=aeqd +lon_0={} +lat_0={} +datum=WGS84".format(*lonlat[len(lonlat) // 2])
    design = np.column_stack([pixels, np.ones(len(pixels))])

    def measure_residual(coordinates: np.ndarray) -> float:
        residual = design @ np.linalg.lstsq(design, coordinates)[0] - coordinates
        return round(float(np.linalg.norm(residual) / np.linalg.norm(coordinates - coordinates.mean(0))), 9)

    fit_crs, coordinates = min(
        ((each, reproject_points(WGS84, each, lonlat)) for each in (crs, local_crs)),
        key=lambda fit: measure_residual(fit[1]),
    )
    return reproject_points(fit_crs, WGS84, RBFInterpolator(pixels, coordinates)(points_xy))

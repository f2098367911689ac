"""Labels and zones in GeoJSON, GeoPackage or Shapefile, in any coordinate system."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from smalltargets.errors import DatasetError, LabelError
from smalltargets.formats.base import Format
from smalltargets.formats.label_set import LabelSet, Shape
from smalltargets.io.georeference import PixelGrid, read_pixel_grid, reproject_points

_SUFFIXES = (".geojson", ".gpkg", ".shp", ".fgb")
_COMPANION_SUFFIXES = (".dbf", ".shx", ".cpg", ".qix", ".sbn", ".sbx", ".qmd", ".qml", ".qgz", ".qgs")


@dataclass(frozen=True)
class Layer:
    """`geometries` are shapely's, or None. `fields` has each attribute's values as text, by its lower-case name."""

    path: Path
    crs: str
    geometries: np.ndarray
    fields: dict[str, list[str]]


def read_layers(path: Path) -> Iterator[Layer]:
    """The layers that have features with geometry.

    Raises:
        LabelError: The file is damaged, or its coordinate system is unknown.
    """
    import pyogrio.errors
    import pyogrio.raw
    import shapely
    from pyproj import CRS

    path.stat()
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL warns of what it has repaired
            names = [name for name, geometry_type in pyogrio.list_layers(path.absolute()) if geometry_type]
            tables = [pyogrio.raw.read(path.absolute(), layer=name, force_2d=True) for name in names]
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, ValueError) as error:
        raise LabelError(f"{path} cannot be read as vector data: {error}") from error
    for metadata, _, encoded, columns in (table for table in tables if len(table[2])):
        geometries = shapely.from_wkb(encoded, on_invalid="fix")
        if not metadata["crs"] or not ((crs := CRS(metadata["crs"])).is_geographic or crs.is_projected):
            raise LabelError(f"{path} has no coordinate system: add its .prj file, or assign one in a GIS")
        if crs.is_geographic and (np.abs(shapely.get_coordinates(geometries)) > (360, 90)).any():
            raise LabelError(f"{path} has coordinates that are not degrees: assign its real coordinate system in a GIS")
        fields = {
            name.lower(): list(map(_to_text, each)) for name, each in zip(metadata["fields"], columns, strict=True)
        }
        yield Layer(path, metadata["crs"], geometries, fields)


def _to_text(value: Any) -> str:
    """An integer field with a null in it arrives as floats."""
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value).strip()


def read_label_set(labels: LabelSet) -> None:
    files = labels.list_files(*_SUFFIXES) or labels.list_files(".json")
    layers, key = [layer for file in files for layer in read_layers(file.path)], labels.class_field.lower()
    if layers and not any(key in layer.fields for layer in layers):
        raise LabelError(
            f"{layers[0].path} has no attribute {labels.class_field!r}: pass --class-field with one of "
            f"{', '.join(layers[0].fields) or 'its attributes, after adding one'}"
        )
    labels.read_paths |= {file.path for file in (*files, *labels.list_files(*_COMPANION_SUFFIXES))}
    grids = {file: grid for file in labels.image_files if (grid := read_pixel_grid(file.path))}
    if layers and not grids:
        raise DatasetError(
            "no image has a geotransform and a coordinate system: add a world file and a .prj, or warp it"
        )
    shapes: dict[PixelGrid, list[Shape]] = {grid: [] for grid in grids.values()}
    for layer in layers:
        if key in layer.fields:
            labels.left_out += _distribute_features(layer, layer.fields[key], shapes)
        else:
            labels.left_out.append((layer.path.name, f"layer without the attribute {labels.class_field}", ""))
    if any(shapes.values()):
        for file, grid in grids.items():
            if shapes[grid]:  # a raster without any may never have been labelled
                labels.add_image(file, layers[0].path, shapes[grid])
    elif layers:
        raise DatasetError(f"no polygon of {layers[0].path} lies on a raster: check its geometry and coordinate system")


def _distribute_features(
    layer: Layer, names: list[str], shapes: dict[PixelGrid, list[Shape]]
) -> list[tuple[str, str, str]]:
    """Append each feature to the rasters that it touches, in their pixels. Returns those that are left out."""
    import shapely

    polygons = np.flatnonzero(shapely.area(shapely.convex_hull(layer.geometries)) > 0)
    polygons = polygons[shapely.get_dimensions(layer.geometries[polygons]) == 2]
    points, owners = shapely.get_coordinates(shapely.convex_hull(layer.geometries[polygons]), return_index=True)
    starts = np.searchsorted(owners, np.arange(len(polygons) + 1))
    projected = {crs: reproject_points(layer.crs, crs, points) for crs in {grid.crs for grid in shapes}}
    reasons = dict.fromkeys(range(len(names)), "point, line or other shape without an area")
    reasons |= dict.fromkeys(polygons.tolist(), "outside every raster")
    for grid in shapes if len(polygons) else ():
        pixels = grid.to_pixels(projected[grid.crs])
        low, high = np.minimum.reduceat(pixels, starts[:-1]), np.maximum.reduceat(pixels, starts[:-1])
        for index in np.flatnonzero(((high > 0) & (low < grid.size)).all(1)).tolist():
            outline = pixels[starts[index] : starts[index + 1] - 1]  # a ring repeats its first point
            shapes[grid].append(Shape(names[polygons[index]], outline.ravel().tolist()))
            reasons.pop(polygons[index], None)
    return [(layer.path.name, reason, f"feature {index + 1}") for index, reason in reasons.items()]


FORMAT = Format(read_label_set=read_label_set, description="rasters with GeoJSON, GeoPackage or Shapefile")

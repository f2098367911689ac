"""Detections as GeoJSON (RFC 7946) and GeoPackage."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from smalltargets.io.georeference import WGS84, reproject_points
from smalltargets.io.sinks import write_json_list
from smalltargets.maps.ground import GroundScene
from smalltargets.objects import compute_signed_areas


def write_geojson(path: Path, scenes: Sequence[GroundScene], names: Sequence[str]) -> None:
    """A detection that is off the globe gets a null geometry."""

    def generate_features(scene: GroundScene) -> Iterator[dict[str, Any]]:
        rings = _to_rings(_unwrap_longitudes(scene.lonlat)).round(8)
        extents = np.abs(rings[..., 0]).max(1, initial=0).tolist()
        fields = _get_fields(scene, names)
        rows = zip(*(np.where(column == column, column, None).tolist() for column in fields.values()), strict=True)  # type: ignore[call-overload]
        for ring, extent, row in zip(rings, extents, rows, strict=True):
            properties = dict(zip(fields, row, strict=True))
            yield {"type": "Feature", "geometry": _build_geometry(ring, extent), "properties": properties}

    features = (feature for scene in scenes for feature in generate_features(scene))
    write_json_list(path, features, "features", type="FeatureCollection")


def write_geopackage(path: Path, scenes: Sequence[GroundScene], names: Sequence[str]) -> None:
    """The layer `detections`, in the scenes' coordinate system if they share one, and otherwise in WGS 84."""
    import pyogrio.errors
    import pyogrio.raw
    import shapely

    crs = scenes[0].crs if len({scene.crs for scene in scenes}) == 1 else WGS84
    lonlat = _unwrap_longitudes(np.vstack([scene.lonlat for scene in scenes]))
    rings = _to_rings(reproject_points(WGS84, crs, lonlat.reshape(-1, 2)).reshape(-1, 4, 2))
    polygons, is_placed = np.full(len(rings), None), np.isfinite(rings).all((1, 2))
    polygons[is_placed] = shapely.polygons(rings[is_placed])
    tables = [_get_fields(scene, names) for scene in scenes]
    columns = [np.concatenate([table[key] for table in tables]) for key in tables[0]]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:  # version 1.2 opens without a warning in every current GDAL
        pyogrio.raw.write(
            path.absolute(),
            shapely.to_wkb(polygons),
            columns,
            list(tables[0]),
            layer="detections",
            driver="GPKG",
            geometry_type="Polygon",
            crs=crs,
            dataset_options={"VERSION": "1.2"},
        )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise OSError(f"{path.name} cannot be written: {error}") from error


def _get_fields(scene: GroundScene, names: Sequence[str]) -> dict[str, np.ndarray]:
    objects, (lengths, widths, areas) = scene.objects, scene.sizes.round(3).T
    return {
        "class": objects.classes,
        "name": np.array(names, object)[objects.classes],
        "score": objects.scores.round(5),
        "length_m": lengths,
        "width_m": widths,
        "area_m2": areas,
        "scene": np.full(len(objects), scene.name, object),
        "positioning": np.full(len(objects), scene.method, object),
    }


def _unwrap_longitudes(lonlat: np.ndarray) -> np.ndarray:
    """Otherwise a box on the antimeridian spans the globe."""
    return np.dstack([np.unwrap((lonlat[..., 0] + 180) % 360 - 180, period=360), lonlat[..., 1]])


def _to_rings(corners: np.ndarray) -> np.ndarray:
    """Closed and counter-clockwise."""
    is_clockwise = compute_signed_areas(corners) < 0
    return np.where(is_clockwise[:, None, None], corners[:, ::-1], corners)[:, [0, 1, 2, 3, 0]]


def _build_geometry(ring: np.ndarray, max_longitude: float) -> dict[str, Any] | None:
    if max_longitude <= 180:
        return {"type": "Polygon", "coordinates": [ring.tolist()]}
    if np.isnan(max_longitude):
        return None
    import shapely

    # Section 3.1.9: a geometry is cut at the antimeridian.
    shifted = (shapely.Polygon(ring + np.array([shift, 0])) for shift in (-360, 0, 360))
    parts = shapely.get_parts([shapely.clip_by_rect(polygon, -180, -90, 180, 90) for polygon in shifted])
    polygons = shapely.orient_polygons(parts[shapely.area(parts) > 0])
    return {"type": "MultiPolygon", "coordinates": [[shapely.get_coordinates(p).round(8).tolist()] for p in polygons]}

"""Counting objects in polygons."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely

from smalltargets.errors import LabelError
from smalltargets.formats.vector import read_layers
from smalltargets.maps.ground import GroundScene

_NAME_FIELDS = ("zone", "name", "label", "id")


class Zones:
    """The polygons of a GeoJSON, GeoPackage or Shapefile, named by an attribute or else numbered from 1.

    Raises:
        LabelError: The file is unreadable, or has a feature that is no polygon.
    """

    def __init__(self, path: Path) -> None:
        self._layers = list(read_layers(path))
        if not self._layers:
            raise LabelError(f"zones={path} has no polygons")
        self.names: list[str] = []
        for layer in self._layers:
            if not (is_polygon := shapely.get_dimensions(layer.geometries) == 2).all():
                raise LabelError(f"zones={path}: feature {is_polygon.argmin() + 1} is not a polygon")
            columns = (layer.fields.get(key, []) for key in (*_NAME_FIELDS, *layer.fields))
            names = next(filter(any, columns), [""] * len(layer.geometries))
            self.names += [name or str(number) for number, name in enumerate(names, len(self.names) + 1)]
        counts = Counter(self.names)
        self.names = [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(self.names, 1)]

    def count_objects(self, scenes: Sequence[GroundScene], class_count: int) -> np.ndarray:
        """A row for each zone and a column for each class. An object is in every zone that holds its centre."""
        return np.vstack(list(self._count_layers(scenes, class_count)))

    def _count_layers(self, scenes: Sequence[GroundScene], class_count: int) -> Iterator[np.ndarray]:
        classes = np.concatenate([np.empty(0, int), *(scene.objects.classes for scene in scenes)])
        for layer in self._layers:
            centres = np.vstack([np.empty((0, 2)), *(scene.get_centres(layer.crs) for scene in scenes)])
            placed = np.flatnonzero(np.isfinite(centres).all(1))
            # The nudge puts a centre on a shared border into one zone.
            tree = shapely.STRtree(shapely.points(centres[placed] * (1 + 1e-13)))
            zones, rows = tree.query(shapely.make_valid(layer.geometries), "contains")
            counts = np.zeros((len(layer.geometries), class_count), int)
            np.add.at(counts, (zones, classes[placed[rows]]), 1)
            yield counts

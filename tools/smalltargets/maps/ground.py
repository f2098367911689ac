"""Detections with positions on the Earth."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from smalltargets.io.georeference import WGS84, Georeference, reproject_points
from smalltargets.objects import Objects

_WGS84_3D, _GEOCENTRIC = "EPSG:4979", "EPSG:4978"
_BORDER_MARGIN = 2  # pixels
_OUTLINE_FRACTIONS = np.linspace(0, 1, 9)


@dataclass(frozen=True)
class GroundScene:
    """One scene's detections on the ground. `crs`, `method` and `error_metres` are those of its `Georeference`.

    Attributes:
        lonlat: (N, 4, 2) corners, which are NaN off the globe.
        is_cut: Whether each detection touches the scene's border.
        coverage: (M, 2) positions spread over the scene.
    """

    name: str
    objects: Objects
    lonlat: np.ndarray
    is_cut: np.ndarray
    coverage: np.ndarray
    crs: str
    method: str
    error_metres: float

    @classmethod
    def from_pixels(cls, name: str, objects: Objects, size: tuple[int, int], georeference: Georeference) -> Self:
        lattice = np.dstack(np.meshgrid(_OUTLINE_FRACTIONS, _OUTLINE_FRACTIONS)).reshape(-1, 2) * size
        lonlat = georeference.to_lonlat(np.vstack([lattice, objects.corners.reshape(-1, 2)]))
        coverage, corners = lonlat[: len(lattice)], lonlat[len(lattice) :].reshape(-1, 4, 2)
        is_cut = (np.hstack([objects.xyxy[:, :2], size - objects.xyxy[:, 2:]]) < _BORDER_MARGIN).any(1)
        coverage = coverage[np.isfinite(coverage).all(1)]
        return cls(
            name, objects, corners, is_cut, coverage, georeference.crs, georeference.method, georeference.error_metres
        )

    def to_arrays(self) -> dict[str, Any]:
        """The fields after `objects`, in their order."""
        return {key: getattr(self, key) for key in list(self.__dataclass_fields__)[2:]}

    @classmethod
    def from_arrays(cls, name: str, objects: Objects, arrays: Any) -> Self:
        values = [arrays[key] for key in list(cls.__dataclass_fields__)[2:]]
        return cls(name, objects, *(each if each.ndim else each.item() for each in values))

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(self, objects=self.objects[rows], lonlat=self.lonlat[rows], is_cut=self.is_cut[rows])

    @cached_property
    def corners(self) -> np.ndarray:
        """(N, 4, 3) geocentric metres, in which lengths are true everywhere."""
        return to_geocentric(self.lonlat.reshape(-1, 2)).reshape(-1, 4, 3)

    @cached_property
    def sizes(self) -> np.ndarray:
        """(N, 3): each box's length and width in metres, and its area in square metres."""
        corners = self.corners
        edges = np.linalg.norm(corners - np.roll(corners, 1, 1), axis=2)
        sides = -np.sort(-(edges[:, :2] + edges[:, 2:]) / 2, 1)
        diagonals = corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]
        return np.column_stack([sides, np.linalg.norm(np.cross(*diagonals), axis=1) / 2])

    def get_centres(self, crs: str = WGS84) -> np.ndarray:
        return reproject_points(WGS84, crs, reproject_points(_GEOCENTRIC, _WGS84_3D, self.corners.mean(1))[:, :2])


def to_geocentric(lonlat: np.ndarray) -> np.ndarray:
    return reproject_points(_WGS84_3D, _GEOCENTRIC, np.column_stack([lonlat, np.zeros(len(lonlat))]))

"""Finding the objects that overlapping scenes show more than once."""

from collections.abc import Sequence

import numpy as np
import shapely
from scipy.spatial import cKDTree

from smalltargets.maps.ground import GroundScene, to_geocentric
from smalltargets.tracking.assignment import match_points

_CLASS_SEPARATION = 1e6  # metres: as a coordinate, it keeps classes apart
_GATE_PER_WIDTH, _LOOSE_GATE_PER_LENGTH, _GAP_PER_WIDTH = 0.6, 0.5, 0.2
_MIN_FIT_PAIRS, _REFIT_COUNT, _MAX_VOTERS, _MODE_COUNT = 4, 4, 300, 6
_POSITION, _CLASS, _LENGTH, _WIDTH, _IS_CUT, _RANK, _CORNERS = slice(3), 3, 4, 5, 6, 7, slice(8, 20)


def remove_repeats(scenes: Sequence[GroundScene]) -> list[GroundScene]:
    """The scenes with each object in only one: where no border cuts it, and of those where it scores highest."""
    known = np.empty((sum(len(scene.objects) for scene in scenes), _CORNERS.stop))  # a row for each distinct object
    owners, count = np.empty(len(known), int), 0  # the index of that row's detection, over all scenes
    starts = np.cumsum([0, *(len(scene.objects) for scene in scenes)])
    for scene, start in zip(scenes, starts, strict=False):
        ranks = scene.objects.scores - scene.is_cut
        centres = scene.corners.mean(1)
        offsets = (scene.corners - centres[:, None]).reshape(-1, 12)
        rows = np.column_stack([centres, scene.objects.classes, scene.sizes[:, :2], scene.is_cut, ranks, offsets])
        old, new = _match_scene(known[:count], rows, scene)
        is_better = rows[new, _RANK] > known[old, _RANK]
        known[old[is_better]], owners[old[is_better]] = rows[new[is_better]], start + new[is_better]
        added = np.setdiff1d(np.arange(len(rows)), new)
        known[count : count + len(added)], owners[count : count + len(added)] = rows[added], start + added
        count += len(added)
    is_kept = np.isin(np.arange(len(known)), owners[:count])
    return [
        scene.select_rows(is_kept[start:end]) for scene, start, end in zip(scenes, starts, starts[1:], strict=False)
    ]


def _match_scene(known: np.ndarray, rows: np.ndarray, scene: GroundScene) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the known objects and of the scene's that are the same. It moves `rows` by the scene's own error."""
    placed = np.flatnonzero(np.isfinite(rows).all(1) & (rows[:, _WIDTH] > 0))
    if not (len(known) and len(placed) and len(scene.coverage) > 2):
        return placed[:0], placed[:0]
    coverage = to_geocentric(scene.coverage)
    origin = coverage.mean(0)
    plane = np.linalg.svd(coverage - origin, full_matrices=False).Vh[:2]
    reach = np.linalg.norm(coverage - origin, axis=1).max() + scene.error_metres + rows[placed, _LENGTH].max()
    near = np.flatnonzero(np.square(known[:, _POSITION] - origin).sum(1) < reach**2)
    old, new = known[near], rows[placed]
    old_xy, new_xy = ((each[:, _POSITION] - origin) @ plane.T for each in (old, new))
    old_points, new_points = (
        np.c_[xy, _CLASS_SEPARATION * each[:, _CLASS]] for xy, each in ((old_xy, old), (new_xy, new))
    )
    gates = _GATE_PER_WIDTH * new[:, _WIDTH]
    if scene.error_metres:
        footprint = shapely.convex_hull(shapely.multipoints((coverage - origin) @ plane.T))
        visible = old_points[shapely.contains_xy(footprint.buffer(scene.error_metres / 2), old_xy)]
        new_points[:, :2] = _align_points(visible, new_points, np.maximum(gates, 0.5), 1.5 * scene.error_metres)
        rows[placed, _POSITION] += (new_points[:, :2] - new_xy) @ plane
        gates = np.maximum(gates, scene.error_metres / 8)
    partners = np.full(len(new), -1)

    def match_centres(dimension_count: int, radii: np.ndarray) -> None:
        free_old, free_new = np.setdiff1d(np.arange(len(old)), partners), np.flatnonzero(partners < 0)
        points = new_points[free_new, :dimension_count], old_points[free_old, :dimension_count]
        new_rows, old_rows = match_points(*points, radii[free_new])
        partners[free_new[new_rows]] = free_old[old_rows]

    match_centres(3, gates)
    match_centres(2, gates / 2)  # another scene may see another class
    outlines = [
        shapely.polygons(each[:, _CORNERS].reshape(-1, 4, 3) @ plane.T + points[:, None, :2])
        for each, points in ((old, old_points), (new, new_points))
    ]
    _match_parts(old, new, outlines[0], outlines[1], partners)
    if scene.error_metres:
        match_centres(3, np.maximum(_LOOSE_GATE_PER_LENGTH * new[:, _LENGTH], gates))
    return near[partners[partners >= 0]], placed[partners >= 0]


def _match_parts(
    old: np.ndarray, new: np.ndarray, old_outlines: np.ndarray, new_outlines: np.ndarray, partners: np.ndarray
) -> None:
    """Pair what a border cuts with the whole that it lies on, or with the part that it abuts, in `partners`."""
    free = np.flatnonzero(partners < 0)
    gap = _GAP_PER_WIDTH * np.median(new[:, _WIDTH])
    indices, olds = shapely.STRtree(old_outlines).query(new_outlines[free], "dwithin", gap)
    first, second = old_outlines[olds], new_outlines[news := free[indices]]
    shared = shapely.area(shapely.intersection(first, second)) / np.minimum(shapely.area(first), shapely.area(second))
    cut_counts = old[olds, _IS_CUT] + new[news, _IS_CUT]
    is_valid = (old[olds, _CLASS] == new[news, _CLASS]) & ((cut_counts == 2) | ((cut_counts == 1) & (shared > 0.5)))
    distances = shapely.distance(shapely.centroid(first), shapely.centroid(second))
    taken = set(partners.tolist())
    for pair in np.flatnonzero(is_valid)[np.argsort(distances[is_valid])].tolist():
        if partners[news[pair]] < 0 and olds[pair] not in taken:
            partners[news[pair]] = olds[pair]
            taken.add(olds[pair])


def _align_points(known: np.ndarray, points: np.ndarray, gates: np.ndarray, max_shift: float) -> np.ndarray:
    """The points' x and y, after the shift that most pairs agree on, refined by a turn and a scale.

    A photo's position is off by more than parked cars are apart, but by about the same for all of its objects.
    """
    voters = points[:: -(-len(points) // _MAX_VOTERS)]
    pairs = cKDTree(voters).sparse_distance_matrix(cKDTree(known), max_shift, output_type="ndarray")
    if not len(pairs):
        return points[:, :2]
    shifts = known[pairs["j"], :2] - voters[pairs["i"], :2]
    votes = cKDTree(shifts).query_ball_point(shifts, gate := np.median(gates), return_length=True)
    shifts, fits = shifts[np.lexsort((pairs["v"], -votes))], list[tuple[int, np.ndarray]]()
    while len(shifts) and len(fits) < _MODE_COUNT:  # rows of parked cars also agree on shifts of one bay
        fits.append(_refine_fit(known, points + np.r_[shifts[0], 0], gates, max_shift))
        shifts = shifts[np.linalg.norm(shifts - shifts[0], axis=1) > gate]
    return max(fits, key=lambda fit: fit[0])[1]


def _refine_fit(known: np.ndarray, points: np.ndarray, gates: np.ndarray, max_shift: float) -> tuple[int, np.ndarray]:
    """How many points match, and their x and y."""
    for _ in range(_REFIT_COUNT):
        rows, matches = match_points(points, known, gates)
        if len(rows) < _MIN_FIT_PAIRS:
            break
        source, target = points[:, :2] @ (1, 1j), known[matches, :2] @ (1, 1j)
        offsets, errors = source - source[rows].mean(), target - source[rows]
        # Ridge regression, since a tight cluster says little about the turn of the whole photo.
        turn = np.vdot(offsets[rows], errors) / (np.square(np.abs(offsets[rows])).sum() + 10 * max_shift**2)
        moved = source + turn * offsets + errors.mean()
        points[:, 0], points[:, 1] = moved.real, moved.imag
    return len(rows), points[:, :2]

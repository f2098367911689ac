"""HOTA, IDF1 and MOTA of MOTChallenge files, as TrackEval computes them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from smalltargets.errors import DatasetError, LabelError, OptionError
from smalltargets.formats.mot import TrackedObjects, read_tracks
from smalltargets.io.discovery import walk_files
from smalltargets.names import NameIndex
from smalltargets.objects import Objects

_ALPHAS = np.arange(0.05, 0.99, 0.05)
_MATCH_SIMILARITY = 0.5
_EPSILON = np.finfo(float).eps


class _FramePairs(NamedTuple):
    truth_ids: np.ndarray
    track_ids: np.ndarray
    similarities: np.ndarray


def score_track_files(
    labels: Path, results: Path, distance: float | None = None, missing: str = "error"
) -> dict[str, Any]:
    """Score a tracker's files.

    Args:
        labels: A MOT file, or a directory with NAME.txt or NAME/gt/gt.txt for each sequence.
        results: A MOT file, or a directory with NAME.txt or tracks/NAME.txt.
        distance: Compare centres in place of boxes: similarity falls from 1 to 0.5 over this many pixels.
        missing: Whether a sequence without results is an "error", has no tracks ("empty"), or is left out ("skip").

    Returns:
        HOTA, DetA, AssA, IDF1 and MOTA in percent over all sequences, and the counts behind MOTA.

    Raises:
        InputError: A file is malformed, or results and sequences do not match.
    """
    if distance is not None and not 0 < distance < np.inf:
        raise OptionError(f"--distance must be above 0, not {distance}")
    pairs = _pair_files(labels, results, missing)
    totals: dict[str, Any] = Counter()
    for label, result in pairs.items():
        frames = list(_compare_frames(_read_checked(label), _read_checked(result) if result else None, distance))
        for key, value in (_count_hota(frames) | _count_identity(frames) | _count_clear(frames)).items():
            totals[key] += value
    if not totals["objects"]:
        raise DatasetError(f"{labels} has no labelled objects to score against")
    box_count, hits = totals["objects"] + totals["detections"], totals["hota_hits"]
    detection, association = hits / (box_count - hits), totals["association"] / np.maximum(hits, 1)
    misses, false_positives = totals["objects"] - totals["hits"], totals["detections"] - totals["hits"]
    return {
        "protocol": f"MOT (TrackEval), by {f'centres within {distance:g} px' if distance else 'box overlap'}",
        "HOTA": float(100 * np.sqrt(detection * association).mean()),
        "DetA": float(100 * detection.mean()),
        "AssA": float(100 * association.mean()),
        "IDF1": 200 * totals["identity_hits"] / box_count,
        "MOTA": 100 - 100 * (misses + false_positives + totals["switches"]) / totals["objects"],
        **{"misses": misses, "false_positives": false_positives, "identity_switches": totals["switches"]},
        "sequences": len(pairs),
    }


def _pair_files(labels: Path, results: Path, missing: str) -> dict[Path, Path | None]:
    if labels.is_file() and results.is_file():
        return {labels: results}
    label_files, result_files = _find_sequences(labels, "labels"), _find_sequences(results, "tracks")
    index, pairs = NameIndex(label_files.items()), dict[Path, Path | None]()
    for name, path in result_files.items():
        if len(matches := index.find(name)) != 1 or matches[0] in pairs:
            raise DatasetError(f"{path} must match one sequence of {labels} by name, and be its only result file")
        pairs[matches[0]] = path
    absent = [path for path in label_files.values() if path not in pairs]
    if absent and missing == "error":
        raise DatasetError(
            f"{results} has no result file for {len(absent)} of {len(label_files)} sequences, such as {absent[0]}: "
            "--missing empty counts them as having no tracks, and --missing skip scores only the others"
        )
    return pairs | dict.fromkeys(absent if missing == "empty" else ())


def _find_sequences(path: Path, subdirectory: str) -> dict[str, Path]:
    if path.is_file():
        return {path.stem: path}
    root = path / subdirectory if (path / subdirectory).is_dir() else path
    files = [file for file in walk_files(root) if file.suffix.lower() == ".txt"]
    files = [file for file in files if file.stem.lower() == "gt"] or files  # MOTChallenge has det.txt beside it
    names = (
        file.relative_to(root).with_suffix("").as_posix().removesuffix("/gt").removesuffix("/gt") for file in files
    )
    if not files:
        raise DatasetError(f"{path} holds no MOT files")
    return dict(zip(names, files, strict=True))


def _read_checked(path: Path) -> TrackedObjects:
    tracks = read_tracks(path)
    if len(np.unique([tracks.frame_indices, tracks.track_ids], axis=1).T) < len(tracks.track_ids):
        raise LabelError(f"{path} gives one id to two boxes of a frame: tracks need their own ids")
    return tracks


def _group_by_frame(tracks: TrackedObjects | None) -> dict[int, tuple[np.ndarray, Objects]]:
    """Ids are renumbered from 0."""
    if tracks is None:
        return {}
    ids, order = np.unique(tracks.track_ids, return_inverse=True)[1], np.argsort(tracks.frame_indices, kind="stable")
    frames, starts = np.unique(tracks.frame_indices[order], return_index=True)
    return {
        frame: (ids[rows], tracks.objects[rows])
        for frame, rows in zip(frames.tolist(), np.split(order, starts[1:]), strict=False)
    }


def _compare_frames(
    truth: TrackedObjects, tracks: TrackedObjects | None, distance: float | None
) -> Iterator[_FramePairs]:
    """Ignored boxes are removed, with the detections that match them."""
    sides, nothing = (_group_by_frame(truth), _group_by_frame(tracks)), (np.zeros(0, int), Objects.empty())
    for frame in sorted(sides[0].keys() | sides[1].keys()):
        (truth_ids, objects), (track_ids, detections) = (side.get(frame, nothing) for side in sides)
        first, second = objects.xyxy[:, None], detections.xyxy[None]
        if distance:
            offsets = ((first - second)[..., :2] + (first - second)[..., 2:]) / 2
            similarities = np.maximum(1 - np.linalg.norm(offsets, axis=2) / (2 * distance), 0)
        else:
            sizes = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
            shared = np.maximum(sizes, 0).prod(2)
            similarities = shared / np.maximum(objects.areas[:, None] + detections.areas - shared, _EPSILON)
        rows, columns = _match_pairs(similarities, similarities)
        kept = np.delete(np.arange(len(track_ids)), columns[objects.ignored[rows]])
        yield _FramePairs(truth_ids[~objects.ignored], track_ids[kept], similarities[~objects.ignored][:, kept])


def _match_pairs(scores: np.ndarray, similarities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = np.where(similarities >= _MATCH_SIMILARITY - _EPSILON, scores, 0)
    rows, columns = linear_sum_assignment(-scores)
    return rows[is_match := scores[rows, columns] > _EPSILON], columns[is_match]


def _count_appearances(frames: Sequence[_FramePairs]) -> tuple[np.ndarray, np.ndarray]:
    truth_ids, track_ids = (np.concatenate([np.zeros(0, int), *(frame[side] for frame in frames)]) for side in (0, 1))
    return np.bincount(truth_ids), np.bincount(track_ids)


def _count_hota(frames: Sequence[_FramePairs]) -> dict[str, Any]:
    lengths = np.add.outer(*_count_appearances(frames))
    overlaps = np.zeros(lengths.shape)
    for truth_ids, track_ids, similarities in frames:
        unions = similarities.sum(0) + similarities.sum(1, keepdims=True) - similarities
        overlaps[np.ix_(truth_ids, track_ids)] += similarities / np.maximum(unions, _EPSILON)
    alignments, matches = overlaps / np.maximum(lengths - overlaps, _EPSILON), [np.zeros((0, 2))]
    for truth_ids, track_ids, similarities in frames:
        rows, columns = linear_sum_assignment(-alignments[np.ix_(truth_ids, track_ids)] * similarities)
        matches.append(
            np.column_stack([truth_ids[rows] * lengths.shape[1] + track_ids[columns], similarities[rows, columns]])
        )
    pair_indices, match_similarities = np.concatenate(matches).T
    counts = []
    for alpha in _ALPHAS:
        pairs, hits = np.unique(pair_indices[match_similarities >= alpha - _EPSILON].astype(int), return_counts=True)
        counts.append((hits.sum(), (hits**2 / (lengths.flat[pairs] - hits)).sum()))
    return dict(zip(("hota_hits", "association"), np.transpose(counts), strict=True))


def _count_identity(frames: Sequence[_FramePairs]) -> dict[str, Any]:
    truth_lengths, track_lengths = _count_appearances(frames)
    hits = np.zeros((len(truth_lengths), len(track_lengths)), int)
    for truth_ids, track_ids, similarities in frames:
        hits[np.ix_(truth_ids, track_ids)] += similarities >= _MATCH_SIMILARITY
    counts = {
        "objects": truth_lengths,
        "detections": track_lengths,
        "identity_hits": hits[linear_sum_assignment(-hits)],
    }
    return {key: int(values.sum()) for key, values in counts.items()}


def _count_clear(frames: Sequence[_FramePairs]) -> dict[str, Any]:
    latest = np.full(len(_count_appearances(frames)[0]), -1)  # each object's last track
    previous, hit_count, switch_count = latest.copy(), 0, 0  # and its track in the previous frame
    for truth_ids, track_ids, similarities in (frame for frame in frames if frame.similarities.size):
        rows, columns = _match_pairs(1000 * (previous[truth_ids, None] == track_ids) + similarities, similarities)
        objects, tracks = truth_ids[rows], track_ids[columns]
        switch_count += int(((latest[objects] >= 0) & (latest[objects] != tracks)).sum())
        previous[:] = -1
        latest[objects] = previous[objects] = tracks
        hit_count += len(objects)
    return {"hits": hit_count, "switches": switch_count}

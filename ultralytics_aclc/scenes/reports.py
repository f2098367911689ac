"""The files that describe a whole run: result tables, the merged map and counts."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smalltargets.errors import OptionError
from smalltargets.formats.base import Predictions
from smalltargets.formats.registry import FORMATS, RESULT_WRITERS
from smalltargets.io.sinks import write_csv
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.runner import RunReport
from smalltargets.maps.files import write_geojson, write_geopackage
from smalltargets.maps.ground import GroundScene
from smalltargets.objects import Objects

if TYPE_CHECKING:
    from smalltargets.maps.zones import Zones

RUN_FORMAT = 1
MAP_FORMATS = frozenset({"geojson", "gpkg"})
REPORT_NAMES = (
    *("run.json", "counts.csv", "zones.csv", "tracks.csv", "detections.geojson", "detections.gpkg"),
    *(name for each in FORMATS.values() for name in each.output_names),
)
_GENERAL_FORMATS = ("preview", *sorted(MAP_FORMATS))


@dataclass(kw_only=True)
class Run(RunReport):
    """What a run found. Mappings are by the name of a scene or video.

    Attributes:
        folder: The run's directory.
        detections: Each scene's, in its pixels.
        tracks: Each video's class index, mean score, and first and last frame, by track number.
        counts: The distinct objects by class name: a track, or an object in overlapping scenes, counts once.
        unmapped: Why a scene has no ground positions, where it has a part of a georeference or a map was requested.
        skipped: What an earlier run had finished.
    """

    folder: Path
    names: Sequence[str]
    detections: dict[str, Objects] = field(default_factory=dict)
    ground: list[GroundScene] = field(default_factory=list)
    tracks: dict[str, dict[int, tuple[int, float, int, int]]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    unmapped: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outputs:
    formats: set[str]
    is_explicit: bool = False
    zones: Zones | None = None
    image_ids: Mapping[str, int] | None = None

    @property
    def requires_map(self) -> bool:
        return bool(self.zones or (self.is_explicit and self.formats & MAP_FORMATS))


def choose_formats(formats: str | Collection[str] | None, names: Sequence[str], oriented: bool) -> set[str]:
    """By default, every format that suits the model."""
    suitable = {*_GENERAL_FORMATS, *(name for name in RESULT_WRITERS if FORMATS[name].suits_model(names, oriented))}
    if formats is None:
        return suitable
    chosen = {name.strip().lower() for name in (formats.split(",") if isinstance(formats, str) else formats)} - {""}
    if not chosen <= set(known := (*_GENERAL_FORMATS, *RESULT_WRITERS)):
        raise OptionError(f"formats={','.join(sorted(chosen))}: expected some of {','.join(known)}")
    if "visdrone" in chosen - suitable:
        raise OptionError("formats=visdrone needs a model with VisDrone's classes")
    return chosen


def count_objects(run: Run) -> dict[str, Counter[int]]:
    """Remove the repeats from `run.ground`, and fill `run.counts`. Returns each source's counts by class index."""
    if len(run.ground) > 1:
        from smalltargets.maps.repeats import remove_repeats  # scipy is slow to import

        run.ground = remove_repeats(run.ground)
    distinct = run.detections | {scene.name: scene.objects for scene in run.ground}
    counts = {name: Counter(objects.classes.tolist()) for name, objects in distinct.items()}
    counts |= {name: Counter(track[0] for track in tracks.values()) for name, tracks in run.tracks.items()}
    for index, count in (item for each in counts.values() for item in each.items()):
        run.counts[run.names[index]] += count
    return counts


def write_reports(
    transaction: Transaction,
    run: Run,
    counts: Mapping[str, Counter[int]],
    outputs: Outputs,
    is_oriented: bool,
    about: Mapping[str, Any],
) -> None:
    names, directory = run.names, transaction.stage_tree()
    for name in RESULT_WRITERS.keys() & outputs.formats if run.detections else ():
        RESULT_WRITERS[name](directory, Predictions(run.detections, names, is_oriented, outputs.image_ids))
    if "gpkg" in outputs.formats and run.ground:
        write_geopackage(directory / "detections.gpkg", run.ground, names)
    if "geojson" in outputs.formats and len(run.ground) > 1:
        write_geojson(directory / "detections.geojson", run.ground, names)
    if counts:
        rows = ((source, index, names[index], each[index]) for source, each in counts.items() for index in sorted(each))
        write_csv(directory / "counts.csv", ("source", "class", "name", "count"), rows)
    if run.tracks:
        tracks = (
            (source, number, index, names[index], round(score, 4), *frames)
            for source, each in run.tracks.items()
            for number, (index, score, *frames) in each.items()
        )
        write_csv(
            directory / "tracks.csv", ("source", "track", "class", "name", "score", "first_frame", "last_frame"), tracks
        )
    if outputs.zones and run.ground:
        table = zip(outputs.zones.names, outputs.zones.count_objects(run.ground, len(names)).tolist(), strict=True)
        rows = ((zone, index, names[index], count) for zone, row in table for index, count in enumerate(row))
        write_csv(directory / "zones.csv", ("zone", "class", "name", "count"), rows)
    summary = {"format": RUN_FORMAT, **about, "counts": run.counts, "unmapped": run.unmapped, "failed": run.failures}
    transaction.write(
        "run.json", json.dumps(summary | {"positioning": sorted({s.method for s in run.ground})}, indent=1)
    )

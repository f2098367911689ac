"""Targets as rows: in each source's record, in the reports that merge those, and in MOT files."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gidnet.inference.result import Target
from smalltargets.io.frames import Frame
from smalltargets.io.sinks import write_csv, write_json_list
from smalltargets.jobs.output_directory import OutputDirectory

COLUMNS = (
    *("file", "frame", "track", "x", "y", "left", "top", "width", "height", "area"),
    *("confidence", "contrast", "peak", "time", "utc"),
)


def get_record_name(source_name: str) -> str:
    """A record has a JSON list of `COLUMNS` for each target."""
    return f"records/{source_name}.jsonl"


def format_target_row(file: str, frame: Frame, is_timed: bool, track: int | None, target: Target) -> list[Any]:
    left, top, right, bottom = target.box_xyxy
    geometry = [round(target.x, 2), round(target.y, 2), left, top, right - left, bottom - top, target.area]
    strength = [round(target.confidence, 4), round(target.contrast, 2), target.peak]
    return [
        file,
        frame.number + 1,
        track,
        *geometry,
        *strength,
        round(frame.time, 4) if is_timed else None,
        format_utc(frame),
    ]


def format_utc(frame: Frame) -> str | None:
    return (
        datetime.fromtimestamp(frame.received_at, UTC).isoformat(timespec="milliseconds") if frame.received_at else None
    )


def write_reports(output: OutputDirectory, source_names: Sequence[str]) -> int:
    """Write targets.csv and targets.json, and return their row count."""
    records = [output.path / get_record_name(name) for name in source_names if name in output.results]
    with output.open_transaction() as transaction:
        write_csv(transaction.stage("targets.csv"), COLUMNS, _read_rows(records))
        targets = (dict(zip(COLUMNS, row, strict=True)) for row in _read_rows(records))
        return write_json_list(transaction.stage("targets.json"), targets)


def _read_rows(records: Sequence[Path]) -> Iterator[list[Any]]:
    for record in filter(Path.exists, records):
        with record.open(encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))

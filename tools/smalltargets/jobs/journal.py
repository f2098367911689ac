"""The file that marks an output directory: a line that describes the job, then lines of claimed files and results."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from smalltargets.errors import DatasetError

JOURNAL = ".smalltargets.jsonl"
FORMAT = 1

Entry = dict[str, Any]


def read_journal(directory: Path) -> Iterator[Entry]:
    """Nothing if there is no journal. A line that a crash truncated is skipped."""
    if not (directory / JOURNAL).is_file():
        return
    with (directory / JOURNAL).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(entry := json.loads(line), dict):
                    yield entry


def read_result_names(directory: Path) -> list[str]:
    """The entries of `directory` that hold a job's results. A prepared data set has none, since it is input."""
    return next(read_journal(directory), {}).get("outputs") or []


def require_finished_preparation(path: Path) -> None:
    """Refuse a path inside a prepared data set whose splits are not yet written."""
    for directory in (path := path.resolve(), *path.parents):
        header = next(read_journal(directory), {})
        if "source" in header and not (directory / "data.yaml").exists():
            raise DatasetError(f"the preparation of {directory} did not finish: run `smalltargets prepare` again")


def hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str, sort_keys=True).encode()).hexdigest()[:16]

"""Writing result tables and lists a row at a time."""

import csv
import json
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, TextIO

from smalltargets.files import atomic_path


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_path(path) as partial, open_text(partial, "w") as file:
        write_csv_rows(file, [header])
        write_csv_rows(file, rows)


def open_text(path: Path, mode: str) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")  # type: ignore[return-value]


def write_csv_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Text cells stay text in a spreadsheet."""
    csv.writer(file).writerows([_escape_csv_formula(cell) for cell in row] for row in rows)


def _escape_csv_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_json_list(
    path: Path, items: Iterable[Any], key: str | None = None, items_per_line: int = 1, **members: Any
) -> int:
    """Write a list or, with a `key`, an object that has the list there beside other `members`. Returns its length."""
    count = 0
    with atomic_path(path) as partial, open_text(partial, "w") as file:
        file.write(json.dumps(members | {key: []}).removesuffix("]}") if key else "[")
        for batch in batched(items, items_per_line, strict=False):
            file.write((",\n" if count else "\n") + json.dumps(batch)[1:-1])
            count += len(batch)
        file.write("\n]}\n" if key else "\n]\n")
    return count

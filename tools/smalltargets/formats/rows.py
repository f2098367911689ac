"""Rows of label and result files, with errors that name the file and line."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from smalltargets.errors import LabelError
from smalltargets.files import MAX_TEXT_BYTES, read_text

MAX_RESULT_BYTES = 2 << 30
MAX_VALUE = 1e9


def split_fields(line: str) -> list[str]:
    """Split at semicolons, else commas, else white space. Quotes and trailing empty cells are dropped."""
    separator = ";" if ";" in line else "," if "," in line else None
    fields = line.rstrip(' \t,;"').split(separator)
    return [field.strip(' \t"') for field in fields] if separator or '"' in line else fields


class Rows:
    """A text file's data lines. Blank lines, `#` comments and lines that match `header` are passed over."""

    def __init__(self, path: Path, header: str, limit: int = MAX_TEXT_BYTES) -> None:
        self.path = path
        # Some published DOTA files end their lines with CR CR LF.
        text = read_text(path, "", limit).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        skip = re.compile(rf'[\s,;"]*+$|\s*+#(?:\s|\D*+$)|[\s"<]*+(?:sep=.$|{header})', re.IGNORECASE).match
        lines = text.split("\n")
        self.numbers = [number for number, line in enumerate(lines, 1) if line[:1].isdigit() or not skip(line)]
        self.lines = [lines[number - 1] for number in self.numbers]

    def fail(self, row: int, problem: str) -> NoReturn:
        raise LabelError(f"{self.path}:{self.numbers[row]}: {problem}, in {self.lines[row][:100]!r}")

    def require(self, valid: ArrayLike, problem: str) -> None:
        """Fail at the first row that is not valid."""
        valid = np.asarray(valid, bool)
        if not valid.all():
            self.fail(int(valid.argmin()), problem)

    def parse_numbers(self, fields: Sequence[Sequence[str]], width: int) -> np.ndarray:
        """One list of `width` fields for each row, as numbers."""
        try:
            values = np.array(fields, np.float64).reshape(len(fields), width)
        except ValueError:
            for row, cells in enumerate(fields):
                for cell in cells:
                    if not is_number(cell):
                        self.fail(row, f"{cell[:30]!r} is not a number")
            raise
        return self.require_bounded(values)

    def require_bounded(self, values: np.ndarray) -> np.ndarray:
        self.require((np.abs(values) <= MAX_VALUE).all(1), f"a value is not finite or is beyond {MAX_VALUE:,.0f}")
        return values


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True

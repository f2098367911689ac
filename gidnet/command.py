"""What the gidnet commands share."""

import argparse
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

RUNS = Path("runs/gidnet")
OUT_REMEDY = "change --out, or pass --overwrite"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(re.sub(r"(\w+://)\S+", r"\1...", message))  # a URL may hold a password


def create_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gidnet").setLevel(logging.INFO)
    parser = _Parser(description=description, suggest_on_error=True)
    if not parser.prog.endswith(f".{name}"):  # started as `gidnet NAME`, not as `python -m gidnet.NAME`
        parser.prog += f" {name}"
    return parser


def create_number_type[T: (int, float)](kind: type[T], minimum: float, *, strictly: bool = False) -> Callable[[str], T]:
    """An argument type for finite numbers with a lower bound."""

    def parse_number(text: str) -> T:
        value = kind(text)
        if not minimum <= value < math.inf or (strictly and value == minimum):
            raise argparse.ArgumentTypeError(f"must be {'above' if strictly else 'at least'} {minimum}")
        return value

    return parse_number


def add_output_options(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help=description)
    parser.add_argument("--overwrite", action="store_true", help="replace another job's results in --out")


@contextmanager
def reserve_directory(name: str) -> Iterator[Path]:
    """runs/gidnet/NAME, or NAME2 and so on where that exists. Creating it keeps a simultaneous run from it."""
    RUNS.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (directory := RUNS / f"{name}{number if number > 1 else ''}").mkdir()
            break
    try:
        yield directory
    finally:
        with suppress(OSError):  # unless it was used
            directory.rmdir()

"""Atomic writes, and reading users' text files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from smalltargets.errors import InputError

MAX_TEXT_BYTES = 64 << 20

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\udc80-\udcff]")


def get_partial_path(path: Path) -> Path:
    """A hidden name beside `path`. It keeps the suffix, by which encoders choose their format."""
    return path.with_name(f".{path.stem[:100]}.{os.getpid()}{abs(hash(path.name)) % 10**6}.partial{path.suffix}")


@contextmanager
def name_failed_file(path: Path) -> Iterator[None]:
    """A full disk's error names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or ".partial" in str(error.filename)):
            final_name = re.sub(r"\.([^/\\]*?)\.\d+\.partial", r"\1", str(path))
            raise OSError(error.errno, error.strerror, final_name) from error
        raise


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = get_partial_path(path)
    try:
        with name_failed_file(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write atomically. `durable` also survives a power cut, at the cost of waiting for the disk."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def require_size(path: Path, limit: int) -> None:
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the {limit >> 20:,} MB that a file of its kind may have")


def read_text(path: Path, newline: str | None = None, limit: int = MAX_TEXT_BYTES) -> str:
    require_size(path, limit)
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def escape_name(name: str) -> str:
    """Percent-encode a file name's control characters and non-UTF-8 bytes, so that it fits in one row of text."""
    return _UNPRINTABLE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)

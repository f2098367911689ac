"""Unpacking zip files safely, and packing submissions."""

import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath

from smalltargets.errors import InputError
from smalltargets.files import atomic_path, write_text

MAX_EXPANSION = 200  # images hardly shrink in a zip, and label text about five times
_ALWAYS_ALLOWED_BYTES = 64 << 20


def unpack_archive(archive: Path, directory: Path, should_unpack: Callable[[Path, int], bool]) -> None:
    """Unpack the members for which `should_unpack(path, size)` holds. Those left by an earlier call are kept."""
    stamp = archive.stat().st_mtime_ns
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = [(member, _get_target_path(archive, member.filename, directory)) for member in zipped.infolist()]
            members = [
                (each, path) for each, path in members if not each.is_dir() and should_unpack(path, each.file_size)
            ]
            size = sum(member.file_size for member, _ in members)
            if size > max(MAX_EXPANSION * archive.stat().st_size, _ALWAYS_ALLOWED_BYTES):
                raise InputError(f"{archive} would unpack to over {MAX_EXPANSION} times its size, unlike a data set")
            if len({path for _, path in members}) < len(members):
                raise InputError(f"{archive} holds two files of the same name")
            for member, path in members:
                if not path.is_file() or (path.stat().st_size, path.stat().st_mtime_ns) != (member.file_size, stamp):
                    with atomic_path(path) as partial, zipped.open(member) as source, partial.open("wb") as target:
                        shutil.copyfileobj(source, target)
                    os.utime(path, ns=(stamp, stamp))  # so that a re-run sees an unchanged source
    except (zipfile.BadZipFile, zlib.error, EOFError, IndexError, RuntimeError, UnicodeDecodeError) as error:
        raise InputError(f"{archive} cannot be unpacked ({error}): is the download complete?") from error


def _get_target_path(archive: Path, name: str, directory: Path) -> Path:
    """images.zip may or may not wrap its files in images/; either way they land in one directory of that name."""
    parts = _to_safe_path(archive, name).parts
    return directory.joinpath(*(parts[1:] if parts[1:] and parts[0] == directory.name else parts))


def _to_safe_path(archive: Path, name: str) -> Path:
    path = PureWindowsPath(name)  # splits at either slash, and knows drives
    if path.anchor or ".." in path.parts or any(PureWindowsPath(part).drive for part in path.parts):
        raise InputError(f"{archive} holds {name!r}, which points outside the directory it would be unpacked into")
    return Path(*path.parts)


def write_submission(directory: Path, files: Iterable[tuple[str, str]]) -> Path:
    """Write (name, text) pairs into a directory, and into a flat zip beside it as the servers take them."""
    archive = directory.with_name(f"{directory.name}.zip")
    with (
        atomic_path(archive) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped,
    ):
        for name, text in files:
            write_text(directory / _to_safe_path(archive, name), text)
            zipped.writestr(name, text)
    return archive

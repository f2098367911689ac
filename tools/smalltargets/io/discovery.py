"""Finding input files: by directory, glob or list, without the results of earlier jobs."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from smalltargets.errors import InputError
from smalltargets.files import read_text
from smalltargets.jobs.journal import read_result_names

log = logging.getLogger(__name__)

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
RASTER_SUFFIXES = TIFF_SUFFIXES | {".jp2", ".img", ".vrt", ".ntf"}
IMAGE_SUFFIXES = RASTER_SUFFIXES | {
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".bmp", ".webp", ".avif", ".gif", ".pgm", ".ppm", ".pnm")
}
VIDEO_SUFFIXES = frozenset({
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".mxf", ".nut", ".3gp"),
    *(".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
})  # fmt: skip
SIDECAR_SUFFIX_PATTERN = r"prj|ovr|msk|rpb|wld|(tf|tiff?|jp?g|pn?g|bp|gf|j2)w"
_NOT_MEDIA = re.compile(
    rf"|\.(txt|md|pdf|log|ini|db|csv|jsonl?|geojson|xml|ya?ml|srt|cache|py|sh|pt|onnx|safetensors"
    r"|gpkg|shp|shx|dbf|cpg|qmd|qml|qgz"
    rf"|{SIDECAR_SUFFIX_PATTERN})"
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden(path.name)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not is_hidden(path.name)


def get_natural_sort_key(path: Path) -> list[str]:
    """Puts frame2 before frame10."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts]


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Visible files in name order, except a job's results. Links to directories are followed, except in a cycle."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    if (resolved := directory.resolve()) in ancestors:
        return
    result_names = read_result_names(directory)
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_hidden(entry.name) or entry.name in result_names:
            continue
        if entry.is_dir():
            yield from walk_files(directory / entry.name, ancestors | {resolved})
        else:
            yield directory / entry.name


def find_files(patterns: Sequence[str | Path], accepts: Callable[[Path], bool], kind: str) -> list[Path]:
    """The absolute paths that files, directories, globs and .txt lists name, each once and in natural order.

    Raises:
        InputError: A pattern names nothing that `accepts` takes. `kind` describes such a file in the message.
    """
    paths: set[Path] = set()
    resolve_directory = cache(Path.resolve)
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if path.is_dir():
            matches = list(walk_files(path.resolve()))
        elif not path.is_file():
            matches = list(_expand_glob(path))
        else:
            matches = _read_file_list(path) if path.suffix.lower() == ".txt" else [path]
        if not any(map(accepts, matches)):
            cause = f"it holds no {kind}" if path.exists() or matches else "there is no such file or directory"
            raise InputError(f"source {pattern}: {cause}")
        report_unread_files([match for match in matches if not accepts(match)], kind)
        for match in filter(accepts, matches):  # a linked subdirectory keeps its name
            paths.add(match if path.is_dir() else resolve_directory(match.absolute().parent) / match.name)
    return sorted(paths, key=get_natural_sort_key)


def report_unread_files(paths: Sequence[Path], kind: str) -> None:
    if unread := [path for path in paths if not _NOT_MEDIA.fullmatch(path.suffix.lower())]:
        examples = ", ".join(map(str, {path.suffix.lower(): path for path in unread}.values()))
        log.warning("%d files are no %s of a known type, and are not read: %s", len(unread), kind, examples)


def _expand_glob(pattern: Path) -> Iterator[Path]:
    fixed_depth = len(list(takewhile(lambda part: glob.escape(part) == part, pattern.parts)))
    get_result_names = cache(read_result_names)
    for path in map(Path, glob.iglob(str(pattern), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        matched = (path, *path.parents)[: len(path.parts) - fixed_depth]
        if path.is_file() and not any(is_hidden(p.name) or p.name in get_result_names(p.parent) for p in matched):
            yield path


def _read_file_list(path: Path) -> list[Path]:
    rows = (line.strip().strip('"').replace("\\", "/") for line in read_text(path).splitlines())
    listed = [Path(row) for row in rows if row and (not row.startswith("#") or (path.parent / row).exists())]
    return [path.parent / each if (path.parent / each).exists() else each for each in listed]


def find_sidecars(path: Path) -> list[Path]:
    """The other files that decide an image's pixels or map position."""
    if not is_image(path):
        return []
    if path.suffix.lower() == ".vrt":
        from smalltargets.io.rasters import list_raster_files

        return list_raster_files(path)
    name, suffix = str(path), path.suffix
    stem = name.removesuffix(suffix)
    endings = (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld", ".prj", ".rpb", "_rpc.txt")
    candidates = (f"{name}.aux.xml", f"{name}.msk", *(stem + case for e in endings for case in (e.lower(), e.upper())))
    return [Path(candidate) for candidate in candidates if os.path.exists(candidate)]  # noqa: PTH110 (twice as fast)

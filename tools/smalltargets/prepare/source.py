"""The files of a source, which may be a directory, a zip or a directory with zips in it."""

from pathlib import Path

from smalltargets.archives import unpack_archive
from smalltargets.errors import InputError
from smalltargets.formats.layout import SourceFile, list_source_files
from smalltargets.io.discovery import is_hidden, is_image

_MAX_ZIP_DEPTH = 2  # cloud drives wrap a directory of zips in another zip


def gather_files(source: Path, scratch: Path) -> list[SourceFile]:
    """List the source's files, unpacking its zips under `scratch`."""
    if source.is_file() and source.suffix.lower() != ".zip":
        raise InputError(f"{source} is neither a directory nor a zip file")
    files = [SourceFile(source, ())] if source.is_file() else list_source_files(source)
    # A zip often lies beside its unpacked copy.
    loose = {(file.path.name, file.path.stat().st_size) for file in files if is_image(file.path)}
    unpacked_paths: set[Path] = set()

    def should_unpack(path: Path, size: int) -> bool:
        if (path.name, size) in loose or any(map(is_hidden, path.relative_to(scratch).parts)):
            return False
        unpacked_paths.add(path)
        return True

    archives = [file for file in files if _is_zip(file)]
    for depth in range(_MAX_ZIP_DEPTH):
        unpacked_files = []
        for archive in archives:
            target_path = archive.path.relative_to(scratch if depth else source.parent if source.is_file() else source)
            directory = scratch / str(depth) / target_path
            unpack_archive(archive.path, directory, should_unpack)
            above = (*archive.directories, archive.path.stem.lower())
            unpacked_files += [file for file in list_source_files(directory, above) if file.path in unpacked_paths]
        files += unpacked_files
        archives = [file for file in unpacked_files if _is_zip(file)]
    return files


def _is_zip(file: SourceFile) -> bool:
    return file.path.suffix.lower() == ".zip"

"""A TIFF's pages. tifffile lists them and reads the tags that GDAL ignores; GDAL decodes their pixels."""

import logging
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from smalltargets.errors import UnreadableFileError
from smalltargets.io.pixels import ArrayReader, ImageReader
from smalltargets.io.rasters import RasterReader

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters is raised here


def iterate_tiff_pages(path: Path) -> Iterator[Callable[[], ImageReader]]:
    """Overviews, thumbnails and masks are no pages."""
    try:
        with tifffile.TiffFile(path) as file:
            first = file.pages.first
            if (frame_count := _get_declared_frame_count(file)) > 1 and not file.pages.is_multipage:
                yield from _iterate_contiguous_frames(path, first, file.byteorder, frame_count)
                return
            page: Any
            for index, page in enumerate(file.pages):
                is_overview = (
                    2 * page.imagewidth <= first.imagewidth + 1 and 2 * page.imagelength <= first.imagelength + 1
                )
                if not index or not (page.is_reduced or page.is_mask or (is_overview and page.shape != first.shape)):
                    is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
                    yield partial(
                        RasterReader, path, page.offset if index else None, get_orientation(page), is_inverted
                    )
            file.filehandle.seek(file.pages.next_page_offset or 0)
            if any(file.filehandle.read(file.tiff.offsetsize)):
                raise UnreadableFileError(f"{path} is truncated: it refers to a page after its last one")
    except UnreadableFileError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError, struct.error) as error:
        raise UnreadableFileError(f"{path} cannot be read as a TIFF: {error}") from error


def get_orientation(page: Any) -> int:
    orientation = page.tags.valueof("Orientation")
    return int(orientation) if orientation in range(1, 9) else 1


def _get_declared_frame_count(file: tifffile.TiffFile) -> int:
    if file.is_imagej:
        return int((file.imagej_metadata or {}).get("images", 1))
    is_truncated = file.is_shaped and '"truncated"' in file.pages.first.description
    return file.series[0].size // file.pages.first.size if is_truncated else 1


def _iterate_contiguous_frames(
    path: Path, page: Any, byte_order: str, frame_count: int
) -> Iterator[Callable[[], ImageReader]]:
    """Over 4 GB, ImageJ writes one directory and then every frame's uncompressed pixels."""

    def open_frame(index: int) -> ImageReader:
        offset = page.dataoffsets[0] + index * page.nbytes
        values = np.fromfile(path, page.dtype.newbyteorder(byte_order), page.size, offset=offset)
        if values.size < page.size or not page.is_final:
            raise UnreadableFileError(f"{path} is truncated: it ends after {index} of its {frame_count} frames")
        frame = np.atleast_3d(values.astype(page.dtype).reshape(page.shape))
        return ArrayReader(frame[..., ::-1])

    return (partial(open_frame, index) for index in range(frame_count))

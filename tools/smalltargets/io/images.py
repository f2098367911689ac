"""Opening any still image: OpenCV decodes photographs, and GDAL reads TIFFs, other rasters and huge files by window."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin

from smalltargets.errors import UnreadableFileError
from smalltargets.files import require_size, write_bytes
from smalltargets.io.discovery import RASTER_SUFFIXES, TIFF_SUFFIXES
from smalltargets.io.pixels import ArrayReader, ImageReader, apply_orientation, is_transparency, require_frame_size

MAX_DECODED_PIXELS = 250_000_000  # a larger PNG or JPEG is read by window
_MAX_FILE_BYTES = 2 << 30  # OpenCV decodes no more


class Header(NamedTuple):
    stored_size: tuple[int, int]
    orientation: int = 1


def open_image(path: Path, channels: int = 3) -> ImageReader:
    """The first page of a file; or, as in Ultralytics, a TIFF's `channels` grey pages as the bands of one image.

    Raises:
        UnreadableFileError: The file is damaged, too large or of an unsupported kind.
    """
    if channels in (1, 3) or len(pages := list(islice(iterate_pages(path), channels + 1))) != channels:
        return next(iterate_pages(path))()
    return ArrayReader(np.dstack([np.asarray(read_pixels(open_page(), path)) for open_page in pages]))


def iterate_pages(path: Path) -> Iterator[Callable[[], ImageReader]]:
    """A function that opens each page. Only a TIFF has several."""
    path.stat()  # a missing file gets the same message whatever would have read it
    if path.suffix.lower() in TIFF_SUFFIXES:
        from smalltargets.io.tiff import iterate_tiff_pages

        yield from iterate_tiff_pages(path)
    else:
        yield partial(_open_single_page, path)


def read_image(path: Path) -> np.ndarray:
    """HxW grey or HxWx3 BGR pixels at the file's depth, upright. They are a masked array if any is no-data."""
    if header := read_header(path):  # a small file can hold a huge image
        require_frame_size(*header.stored_size, str(path))
    return read_pixels(open_image(path), path)


def read_pixels(reader: ImageReader, path: Path) -> np.ndarray:
    """`read_image` for an opened page, which is then closed."""
    with closing(reader):
        require_frame_size(*reader.size, str(path))
        if reader.band_count > 4 and reader.rgb_bands is ImageReader.rgb_bands:
            raise UnreadableFileError(f"{path} has {reader.band_count} unnamed bands: save the one to use by itself")
        values, valid = reader.read(reader.get_default_bands())
    if valid is not None and not valid.all():
        values = np.ma.array(values, mask=np.broadcast_to(~valid[..., None], values.shape))
    return values[..., 0] if values.shape[2] == 1 else values


def read_image_size(path: Path) -> tuple[int, int]:
    """Upright width and height, from the header alone where possible."""
    if header := read_header(path):
        return header.stored_size[::-1] if header.orientation > 4 else header.stored_size
    with closing(open_image(path)) as reader:
        return reader.size


def verify_image(path: Path) -> None:
    """Raise if a file is damaged, at the least cost: a JPEG can be decoded at an eighth of its size."""
    if path.suffix.lower() in (".jpg", ".jpeg"):
        _decode_file(path, cv2.IMREAD_REDUCED_GRAYSCALE_8)
    else:
        read_image(path)


def encode_image(suffix: str, image: np.ndarray, jpeg_quality: int | None = None) -> bytes:
    parameters = (cv2.IMWRITE_JPEG_QUALITY, jpeg_quality) if jpeg_quality else ()
    return cv2.imencode(suffix, image, parameters)[1].tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    """Write atomically, in the format that the suffix names."""
    write_bytes(path, encode_image(path.suffix, image))


def read_header(path: Path) -> Header | None:
    # Not Image.open: it refuses DOTA's largest scenes, and Ultralytics patches it to run pip when it fails.
    parsers: list[Any] = [JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile, BmpImagePlugin.BmpImageFile]
    with path.open("rb") as file:
        for parse in parsers:
            file.seek(0)
            with suppress(OSError, SyntaxError, ValueError):
                image = parse(file)
                return Header(image.size, _parse_orientation(image.info.get("exif", b"")))
    return None


def _parse_orientation(exif_bytes: bytes) -> int:
    with suppress(OSError, SyntaxError, ValueError):
        (exif := Image.Exif()).load(exif_bytes)  # Image.getexif() would decode a whole PNG
        if (orientation := exif.get(ExifTags.Base.Orientation)) in range(1, 9):
            return int(orientation or 1)
    return 1


def _open_single_page(path: Path) -> ImageReader:
    header = read_header(path)
    is_huge = header and math.prod(header.stored_size) > MAX_DECODED_PIXELS
    if is_huge or path.suffix.lower() in RASTER_SUFFIXES or path.with_name(f"{path.name}.aux.xml").exists():
        from smalltargets.io.rasters import RasterReader

        return RasterReader(path, orientation=header.orientation if header else 1)
    values, exif_bytes = _decode_file(path, cv2.IMREAD_UNCHANGED)
    values = apply_orientation(values, header.orientation if header else _parse_orientation(exif_bytes))
    if values.shape[2:] not in ((2,), (4,)) or not is_transparency(values[::4, ::4, -1]):
        return ArrayReader(values)
    return ArrayReader(values, values[..., -1] > (32767 if values.dtype == np.uint16 else 127))


def _decode_file(path: Path, flags: int) -> tuple[np.ndarray, bytes]:
    """The pixels and the EXIF block."""
    require_size(path, _MAX_FILE_BYTES)
    data = np.frombuffer(path.read_bytes(), np.uint8)
    try:
        image, kinds, blocks = cv2.imdecodeWithMetadata(data, flags) if data.size else (None, (), ())
    except cv2.error as error:
        raise UnreadableFileError(f"{path} cannot be decoded: {error.err}") from error
    if image is None:
        raise UnreadableFileError(f"{path} is not a readable image: it is empty, truncated or of another format")
    exif_blocks = [block for kind, block in zip(kinds, blocks, strict=True) if kind == cv2.IMAGE_METADATA_EXIF]
    return image, exif_blocks[0].tobytes() if exif_blocks else b""

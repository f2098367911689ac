"""GeoTIFF and other rasters, read through GDAL by window in bounded memory."""

import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from smalltargets.errors import UnreadableFileError
from smalltargets.files import escape_name
from smalltargets.io.pixels import (
    SAMPLE_PIXELS,
    ImageReader,
    Pixels,
    Window,
    apply_orientation,
    is_transparency,
    to_stored_points,
)

MAX_SIDE = 1_000_000
CACHE_BYTES = 128 << 20  # GDAL's default is a twentieth of the machine's memory, and it fills it
_SAMPLE_BLOCK_COUNT, _ALPHA_BLOCK_COUNT = 256, 16

# By name, so that a file posing as an image cannot be a virtual raster that fetches from elsewhere.
_DRIVERS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".gif": "GIF", ".webp": "WEBP"}
_DRIVERS |= {".jp2": "JP2OpenJPEG", ".img": "HFA", ".vrt": "VRT", ".ntf": "NITF", ".pgm": "PNM", ".ppm": "PNM"}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # catch_warnings is not thread-safe


@contextmanager
def enter_gdal(path: Path) -> Iterator[None]:
    try:
        # Listing a directory for each of its files would take quadratic time.
        with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
            yield
    except (RasterioError, CPLE_BaseError) as error:
        raise UnreadableFileError(f"{path} cannot be read as a raster: {error.__cause__ or error}") from error


@contextmanager
def open_dataset(path: Path, page_offset: int | None = None) -> Iterator[Any]:
    with ExitStack() as resources:
        name = path.absolute()
        if escape_name(str(name)) != str(name):  # GDAL takes only UTF-8 names
            name = Path(resources.enter_context(tempfile.TemporaryDirectory()), f"link{path.suffix}")
            name.symlink_to(path.absolute())
        with enter_gdal(path):
            page = f"GTIFF_DIR:off:{page_offset}:{name}" if page_offset else name
            dataset = resources.enter_context(rasterio.open(page, driver=_DRIVERS.get(path.suffix.lower(), "GTiff")))
        yield dataset


def list_raster_files(path: Path) -> list[Path]:
    with open_dataset(path) as dataset:
        return [file for file in map(Path, dataset.files) if file.exists()]


class RasterReader(ImageReader):
    """`is_inverted` is TIFF's min-is-white. A colour palette counts as three bands."""

    def __init__(
        self, path: Path, page_offset: int | None = None, orientation: int = 1, is_inverted: bool = False
    ) -> None:
        self._path, self._orientation, self._is_inverted = path, orientation, is_inverted
        with ExitStack() as resources:
            self._file = file = resources.enter_context(open_dataset(path, page_offset))
            if max(file.shape) > MAX_SIDE:
                raise UnreadableFileError(f"{path} is {file.width}x{file.height}; the limit is {MAX_SIDE:,} a side")
            if not file.count or any("complex" in dtype for dtype in file.dtypes):
                raise UnreadableFileError(f"{path} has no bands of real numbers: convert it with gdal_translate")
            self.size = file.shape if orientation > 4 else file.shape[::-1]
            self.band_count, self.dtype = file.count, np.result_type(*file.dtypes)
            self._rows: tuple[list[int], int, np.ndarray] | None = None  # bands, top row and planes
            with enter_gdal(path):
                self._read_colour_tags()
            self._resources = resources.pop_all()

    def _read_colour_tags(self) -> None:
        file, self._palette, self._has_mask = self._file, None, False
        colours = [colour.name for colour in file.colorinterp]
        if {"red", "green", "blue"} <= set(colours):
            self.rgb_bands = [colours.index(name) for name in ("red", "green", "blue")]
        if colours[0] == "palette" and not self._is_inverted:
            table = file.colormap(1)
            palette = np.array([table.get(index, (0, 0, 0))[:3] for index in range(max(256, len(table)))], np.uint8)
            self._palette, self.dtype = palette, palette.dtype
            self.band_count = 3 if np.ptp(palette, axis=1).any() else 1
        if MaskFlags.per_dataset in file.mask_flag_enums[0]:
            alpha = self._sample_blocks([colours.index("alpha")], _ALPHA_BLOCK_COUNT) if "alpha" in colours else ()
            self._has_mask = not len(alpha) or is_transparency(np.asarray(alpha))

    def read(self, bands: Sequence[int], window: Window | None = None) -> Pixels:
        corners = np.reshape((0, 0, *self.size) if window is None else window, (2, 2))
        stored = np.sort(to_stored_points(corners, self._orientation, self.size), axis=0).ravel().tolist()
        is_striped = window is not None and self._file.block_shapes[0][1] >= self._file.width
        with enter_gdal(self._path):
            planes = (self._read_from_strips if is_striped else self._read_planes)(list(bands), *stored)
        values, valid = self._decode_planes(planes, bands)
        upright_valid = None if valid is None else apply_orientation(valid, self._orientation)
        return Pixels(apply_orientation(values, self._orientation), upright_valid)

    def sample_pixels(self, bands: Sequence[int]) -> np.ndarray:
        with enter_gdal(self._path):
            return self._sample_blocks(list(bands), _SAMPLE_BLOCK_COUNT)

    def close(self) -> None:
        self._resources.close()
        self._rows = None

    def _read_planes(self, bands: list[int], left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """The bands, followed by the file's own mask if it has one."""
        file, window = self._file, ((top, bottom), (left, right))
        indexes = [1] if self._palette is not None else [band + 1 for band in bands]
        if len(set(file.dtypes)) == 1:
            planes = file.read(indexes, window=window)
        else:
            planes = np.stack([file.read(index, window=window) for index in indexes], dtype=self.dtype)
        return np.concatenate([planes, file.read_masks([1], window=window) > 127]) if self._has_mask else planes

    def _read_from_strips(self, bands: list[int], left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """A strip decodes only as a whole, so the rows of one line of windows are cached."""
        cached_bands, cached_top, rows = self._rows or ([], 0, np.empty((0, 0, 0)))
        cached_bottom = cached_top + rows.shape[1] if cached_bands == bands else 0
        if top < cached_top or bottom > cached_bottom:
            kept = [rows[:, top - cached_top :].copy()] if cached_top <= top < cached_bottom else []
            self._rows = rows = None  # type: ignore[assignment]  # frees them before the next are read
            rows = self._read_planes(bands, 0, cached_bottom if kept else top, self._file.width, bottom)
            self._rows = _, cached_top, rows = bands, top, np.concatenate([*kept, rows], 1) if kept else rows
        return rows[:, top - cached_top : bottom - cached_top, left:right]

    def _decode_planes(self, planes: np.ndarray, bands: Sequence[int]) -> Pixels:
        values, valid = (planes[:-1], planes[-1] > 0) if self._has_mask else (planes, None)
        nodata = self._file.nodata
        if nodata is not None and not math.isnan(nodata):
            with np.errstate(over="ignore"):
                has_data = (
                    values != (int(nodata) if nodata.is_integer() and values.dtype.kind != "f" else nodata)
                ).any(0)
            valid = has_data if valid is None else valid & has_data
        if self._palette is not None:
            return Pixels(self._palette[:, list(bands)][values[0]], valid)
        if self._is_inverted:
            bit_count = int(self._file.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * values.itemsize))
            values = 2**bit_count - 1 - values if values.dtype.kind == "u" else -values
        return Pixels(np.dstack(list(values)), valid)

    def _sample_blocks(self, bands: list[int], block_count: int) -> np.ndarray:
        """Empty blocks do not count, so a small island of data is found."""
        (height, width), (block_height, block_width) = self._file.shape, self._file.block_shapes[0]
        block_height = min(block_height, 512)
        column_count = math.ceil(width / block_width)
        blocks = np.random.default_rng(0).permutation(column_count * math.ceil(height / block_height))
        samples = [np.zeros((0, len(bands)), self.dtype)]
        for block in blocks:
            top, left = block // column_count * block_height, block % column_count * block_width
            planes = self._read_planes(
                bands, left, top, min(left + block_width, width), min(top + block_height, height)
            )
            values, valid = self._decode_planes(planes, bands)
            pixels = values.reshape(-1, len(bands)) if valid is None else values[valid]
            if np.nan_to_num(pixels).any():
                samples.append(pixels[:: (len(pixels) * min(len(blocks), block_count) // SAMPLE_PIXELS) | 1])
            if len(samples) > block_count:
                break
        return np.concatenate(samples)

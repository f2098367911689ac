"""Every way of storing the same pixels must read back as those pixels."""

import os

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image, ImageOps

from smalltargets.errors import UnreadableFileError
from smalltargets.io.contrast import BandChoice, EightBitReader
from smalltargets.io.images import open_image, read_image, read_image_size
from smalltargets.io.palettes import convert_to_intensity
from smalltargets.io.sources import find_sources

RGB = np.random.default_rng(0).integers(1, 256, (48, 80, 3), np.uint8)


def write_raster(path, pixels, overviews=(), **profile):
    height, width, band_count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, band_count, dtype=pixels.dtype, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
        file.build_overviews(list(overviews))
    return path


def read_all_frames(path):
    [source] = find_sources([str(path)])
    return [frame.pixels for frame in source.read_frames()]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "uint32", "float32", "float64"])
@pytest.mark.parametrize(
    "profile",
    [
        {},
        {"photometric": "rgb", "interleave": "band", "compress": "lzw"},
        {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "zstd", "bigtiff": "yes"},
        {"endianness": "big", "compress": "deflate", "overviews": [2, 4]},
    ],
)
def test_tiff_encodings_give_the_same_array(tmp_path, dtype, profile):
    [pixels] = read_all_frames(write_raster(tmp_path / "a.tif", RGB.astype(dtype), **profile))
    assert pixels.dtype == dtype and (pixels == RGB[..., ::-1]).all()


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_equals_pillows(tmp_path, suffix, orientation):
    stored = Image.fromarray(RGB)
    stored.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(stored))[..., ::-1]
    stored.save(path := tmp_path / f"a{suffix}", exif=stored.getexif(), lossless=True)
    assert (read_image(path) == expected).all() and read_image_size(path) == expected.shape[1::-1]
    assert (EightBitReader(open_image(path)).read((3, 5, 20, 40)) == expected[5:40, 3:20]).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_min_is_white_is_inverted(tmp_path, dtype):
    grey = RGB[..., 0].astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", ~grey, photometric="miniswhite")
    assert (read_image(tmp_path / "a.tif") == grey).all()


def test_a_fourth_band_tagged_as_alpha_is_data_unless_it_is_binary(tmp_path):
    infrared = np.where(RGB[..., :1] > 240, 0, RGB[..., :1] // 2)
    path = write_raster(tmp_path / "a.tif", np.dstack([RGB, infrared]))
    assert not np.ma.isMaskedArray(read_image(path))
    expected = cv2.imread(
        str(write_raster(tmp_path / "b.tif", np.dstack([RGB, infrared]), photometric="rgb", alpha="unspecified")), -1
    )
    assert (EightBitReader(open_image(path, 4), BandChoice(4)).read() == expected).all()
    transparent = RGB[..., 0] > 200
    write_raster(path, np.dstack([RGB, ~transparent * np.uint8(255)]))
    assert (read_image(path).mask[..., 0] == transparent).all()


def test_pages_are_the_bands_of_a_multispectral_model(tmp_path):
    pages = np.dstack([RGB, RGB[::-1]])[..., :5]
    cv2.imwritemulti(str(tmp_path / "a.tif"), list(pages.transpose(2, 0, 1)))
    assert (EightBitReader(open_image(tmp_path / "a.tif", 5), BandChoice(5)).read() == pages).all()


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"imagej": True, "truncate": True}, {"truncate": True}]
)
def test_stacks_give_every_frame_and_a_truncated_one_is_reported(tmp_path, options):
    stack = np.random.default_rng(0).integers(7000, 8000, (6, 32, 40), np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", stack, **options)
    assert (np.array(read_all_frames(path)) == stack).all()
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UnreadableFileError, match=r"a\.tif"):
        read_all_frames(path)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_name_that_is_not_utf_8_is_read(write_file, suffix):
    path = write_file(os.fsdecode(b"caf\xe9") + suffix, RGB)
    assert (read_image(path) == RGB).all() and find_sources([str(path)])[0].name == "caf%E9"


@pytest.mark.parametrize("fill", [0, 65535])
def test_a_border_does_not_move_the_stretch(tmp_path, fill):
    clean = RGB.astype(np.uint16) + 7000
    bordered = np.pad(clean, ((0, 2), (0, 0), (0, 0)), constant_values=fill)
    expected, actual = (
        EightBitReader(open_image(write_raster(tmp_path / "a.tif", p))).read() for p in (clean, bordered)
    )
    assert (actual[:48] == expected).all()


@pytest.mark.parametrize("colormap", [cv2.COLORMAP_JET, cv2.COLORMAP_TURBO])
def test_a_rainbow_palette_is_undone(colormap):
    grey = RGB[..., 0]
    assert np.abs(convert_to_intensity(cv2.applyColorMap(grey, colormap)).astype(int) - grey).max() <= 3
    ironbow = cv2.applyColorMap(grey, cv2.COLORMAP_INFERNO)
    assert (convert_to_intensity(ironbow) == cv2.cvtColor(ironbow, cv2.COLOR_BGR2GRAY)).all()

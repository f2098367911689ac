"""The frames on which an INT8 export is calibrated."""

from collections.abc import Sequence

import numpy as np

from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from gidnet.frames import as_grey, find_valid_pixels, preprocess_frame
from gidnet.stretch import Stretch
from smalltargets.errors import InputError
from smalltargets.io.sources import Source, find_sources

_MAX_FRAME_COUNT, _MAX_SIDE = 48, 1024


def sample_calibration_frames(patterns: Sequence[str]) -> list[np.ndarray]:
    """Frames spread evenly over the sources. A large one is cropped at its centre."""
    sources = find_sources(patterns)
    if live := [source.label for source in sources if source.kind == "live"]:
        raise InputError(f"{live[0]} is a live source: calibrate on a recording")
    sources = _select_evenly(sources, _MAX_FRAME_COUNT)
    frames = [frame for source in sources for frame in _sample_source(source, _MAX_FRAME_COUNT // len(sources))]
    if not frames:
        raise InputError(f"{', '.join(patterns)}: no frame could be read for calibration")
    return frames


def _sample_source(source: Source, frame_count: int) -> list[np.ndarray]:
    return _select_evenly([_crop_centre(as_grey(frame)) for frame in source.sample_frames()], frame_count)


def _select_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    return items[:: -(-len(items) // max_count) or 1]


def _crop_centre(frame: np.ndarray) -> np.ndarray:
    top, left = (max(length - _MAX_SIDE, 0) // 2 for length in frame.shape)
    return frame[top : top + _MAX_SIDE, left : left + _MAX_SIDE].copy()


def prepare_calibration_inputs(frames: Sequence[np.ndarray], stretch: Stretch) -> list[np.ndarray]:
    """Batches of both polarities, and of generated targets in case `frames` show none."""
    images = [preprocess_frame(frame, stretch, find_valid_pixels(frame)) for frame in frames]
    images += [-image for image in images]
    rng = np.random.default_rng(0)
    for sigma in (0.8, 1.5, 3, 6):
        add_target(scene := generate_clouds(rng, 128, 128), 64, 64, sigma, peak=140)
        images.append(stretch(add_sensor_noise(scene, rng)))
    return [image[None, None] for image in images]

"""Frames with generated targets from 1 to 64 px, singly and in swarms, on training frames and generated backgrounds."""

import math

import cv2
import numpy as np

from gidnet.stretch import Stretch
from gidnet.training.frame_store import Frame, FrameStore, create_frame
from gidnet.training.label_maps import BACKGROUND, BODY, IGNORED, TARGET

_FRAME_SIZE = 224
_MAX_TARGET_SIZE = 72
_MIN_SIGNAL_TO_CLUTTER = 11  # of a matched filter
_MIN_PEAK_TO_CLUTTER = 4.5
_SUPERSAMPLING = 4


def generate_frame(backgrounds: FrameStore, index: int | None, stretch: Stretch, rng: np.random.Generator) -> Frame:
    """Targets on a crop of `backgrounds[index]`, or on a generated background if `index` is None."""
    if index is None:
        image = _generate_background(rng)
        labels = np.zeros(image.shape, np.uint8)
        if rng.random() < 0.85:
            _add_targets(image, labels, rng, amplitude_range=(8, 220))
        # A deep sensor's stretch has no minimum spread, so it amplifies a flat scene's noise.
        image = stretch(image if rng.random() < 0.45 else image.round().clip(0, 255).astype(np.uint8))
    else:
        image, labels = backgrounds.read_frame(index)
        top, left = (rng.integers(max(side - _FRAME_SIZE, 0) + 1) for side in image.shape)
        image, labels = (part[top : top + _FRAME_SIZE, left : left + _FRAME_SIZE].copy() for part in (image, labels))
        _add_targets(image, labels, rng, amplitude_range=(0.07, 2.5))
    return create_frame(image.clip(-stretch.limit, stretch.limit), labels)


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _generate_background(rng: np.random.Generator) -> np.ndarray:
    """Grey levels: a gradient and clouds, each at random strength or absent, with pixel and line noise."""
    size = _FRAME_SIZE
    image = np.full((size, size), rng.uniform(20, 140), np.float32)
    if rng.random() < 0.6:
        ramp = np.linspace(-1, 1, size)
        image += rng.normal(0, 15) * ramp[:, None] + rng.normal(0, 6) * ramp
    if rng.random() < 0.7:
        cloud_gain = _draw_log_uniform(rng, 0.03, 0.35)
        for cell_size in (rng.integers(48, 100), rng.integers(20, 40), rng.integers(9, 16)):
            cells = rng.normal(0, cloud_gain * cell_size, (size // cell_size + 2,) * 2)
            image += cv2.resize(cells, (size, size), interpolation=cv2.INTER_CUBIC)
    noise_std = _draw_log_uniform(rng, 0.5, 7) * (rng.random() < 0.95)
    noise: np.ndarray = rng.standard_normal(image.shape, np.float32)
    if rng.random() < 0.25:
        noise = cv2.GaussianBlur(noise, (0, 0), rng.uniform(0.4, 0.9))
    for line_shape in ((1, size), (size, 1)):
        noise += rng.normal(0, rng.random() * (rng.random() < 0.25), line_shape)
    return image + noise_std * noise


def _add_targets(
    image: np.ndarray, labels: np.ndarray, rng: np.random.Generator, amplitude_range: tuple[float, float]
) -> None:
    height, width = image.shape
    if rng.random() < 0.2:  # a swarm, in formation or scattered
        spacing = _draw_log_uniform(rng, 12, 64)
        x, y = np.meshgrid(*(np.arange(rng.uniform(0, spacing), side, spacing) for side in (width, height)))
        centres = np.stack((x.ravel(), y.ravel()), axis=1)
        centres += rng.uniform(-0.5, 0.5, centres.shape) * spacing * rng.choice((0, 0.3, 1))
        size, amplitude = _draw_log_uniform(rng, 1.5, spacing / 3), _draw_log_uniform(rng, *amplitude_range)
        profiles = [_draw_profile(size * rng.uniform(0.85, 1.15), rng) for _ in range(rng.choice((1, 4)))]
        for centre in centres:
            _add_target(image, labels, profiles[rng.integers(len(profiles))], centre, amplitude * rng.uniform(0.8, 1.2))
        return
    for _ in range(rng.integers(1, 6)):
        profile = _draw_profile(_draw_log_uniform(rng, 0.9, _MAX_TARGET_SIZE), rng)
        for _attempt in range(4):
            centre, amplitude = rng.random(2) * (width, height), _draw_log_uniform(rng, *amplitude_range)
            if _add_target(image, labels, profile, centre, amplitude):
                break


def _draw_profile(size: float, rng: np.random.Generator) -> np.ndarray:
    """A square patch with a peak of 1, holding a target about `size` pixels across and a margin."""
    radius = math.ceil(size * 1.1) + 5
    side = 2 * radius + 1
    kind = rng.choice(
        ("spot", "box", "ellipse", "aircraft"), p=(0.45, 0.15, 0.25, 0.15) if size < 7 else (0.2, 0.15, 0.3, 0.35)
    )
    if kind == "spot":
        x, y = (np.arange(-radius, radius + 1) - rng.uniform(-0.5, 0.5) for _ in range(2))
        sigma_x, sigma_y = size / 2.6 * np.array((1, rng.choice((1, rng.uniform(0.6, 1)))))
        profile = np.exp(-(x**2) / (2 * sigma_x**2) - y[:, None] ** 2 / (2 * sigma_y**2))
    elif kind == "box":
        profile = np.zeros((side, side))
        width, height = max(round(size), 1), max(round(size * rng.choice((1, rng.uniform(0.3, 1)))), 1)
        profile[radius - height // 2 :, radius - width // 2 :][:height, :width] = 1
    else:
        profile = _draw_ellipses(side, size, rng, is_aircraft=kind == "aircraft")
    if kind != "spot" and rng.random() < 0.6:
        profile = cv2.GaussianBlur(profile, (0, 0), rng.uniform(0.4, 1.3))
    return (profile / profile.max()).astype(np.float32)


def _draw_ellipses(side: int, size: float, rng: np.random.Generator, is_aircraft: bool) -> np.ndarray:
    """One ellipse, or a fuselage with wings, a tail and engines that are hotter than the rest."""
    parts = [(0.0, 0.0, 1.0, rng.choice((1, rng.uniform(0.3, 1))), 0.0, 1.0)]  # x, y, length, width, degrees, level
    if is_aircraft:
        level, span = _draw_log_uniform(rng, 0.25, 1), rng.uniform(0.3, 1)
        parts = [
            (0, 0, 1, rng.uniform(0.12, 0.3), 0, level),
            (
                rng.uniform(-0.1, 0.1),
                0,
                span,
                rng.uniform(0.08, 0.2),
                rng.uniform(50, 130),
                level * rng.uniform(0.6, 1),
            ),
            (-0.4, 0, span * 0.4, 0.08, rng.uniform(60, 120), level),
        ]
        engine_x, engine_y, engine_size = rng.uniform(-0.35, 0.35), rng.uniform(0, 0.3) * span, rng.uniform(0.08, 0.2)
        parts += [(engine_x * rng.choice((1, -1)), sign * engine_y, engine_size, engine_size, 0, 1) for sign in (1, -1)]
    canvas, scale = np.zeros((side * _SUPERSAMPLING,) * 2, np.float32), size * _SUPERSAMPLING
    heading = rng.uniform(0, 360)
    for x, y, length, width, degrees, level in parts:
        centre = complex(x, y) * np.exp(1j * math.radians(heading)) * scale + (1 + 1j) * len(canvas) / 2
        cv2.ellipse(canvas, ((centre.real, centre.imag), (length * scale, width * scale), heading + degrees), level, -1)
    return cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA)


def _add_target(
    image: np.ndarray, labels: np.ndarray, profile: np.ndarray, centre_xy: np.ndarray, amplitude: float
) -> bool:
    """Add the target only where it stands clear of the clutter and of other objects. Returns whether it did."""
    radius, (x, y) = len(profile) // 2, centre_xy.astype(int)
    if not (0 <= x < image.shape[1] and 0 <= y < image.shape[0]):
        return False
    top, left = max(y - radius, 0), max(x - radius, 0)
    window = np.s_[top : y + radius + 1, left : x + radius + 1]
    patch, patch_labels = image[window], labels[window]
    profile = profile[top - y + radius :, left - x + radius :][: patch.shape[0], : patch.shape[1]]
    footprint = cv2.dilate((profile > 0.08).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    if profile.max() < 0.9 or (patch_labels[footprint] != BACKGROUND).any():
        return False
    background = patch[patch_labels == BACKGROUND]
    clutter_std = float(background.std())
    is_clear = (
        amplitude > _MIN_PEAK_TO_CLUTTER * clutter_std
        and amplitude * np.linalg.norm(profile) > _MIN_SIGNAL_TO_CLUTTER * clutter_std
        and background.max() - background.mean() < 0.8 * amplitude
    )
    if not is_clear:
        return False
    patch += amplitude * profile
    hull = np.zeros(profile.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero((profile > 0.24).view(np.uint8))), 1)
    patch_labels[footprint] = IGNORED
    patch_labels[hull > 0] = BODY
    patch_labels[profile > 0.4] = TARGET
    return True

"""The Python interface: a model that takes scenes of any size."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from smalltargets.errors import OptionError
from smalltargets.io.contrast import BandChoice
from smalltargets.objects import Objects
from ultralytics_aclc.scenes.model_info import ModelInfo
from ultralytics_aclc.scenes.models import load_model
from ultralytics_aclc.scenes.settings import MIN_SIDE, SceneOptions, Settings
from ultralytics_aclc.scenes.slicer import Progress, slice_scene
from ultralytics_aclc.scenes.sources import SceneInput, Source, open_source
from ultralytics_aclc.scenes.tiles import TileDetector

if TYPE_CHECKING:
    from ultralytics.engine.results import Results

_MAX_FIT_FACTOR, _MAX_FIT_IMGSZ = 2.25, 1536  # they bound a window's memory, and attention's quadratic cost


class SceneDetector:
    """Tiled detection with a `.pt` file, an export or a `YOLO` object.

    Args:
        model: A detect or obb model.
        **options: Those of `aclc predict`; see `SceneOptions`.

    Raises:
        InputError: An option is invalid, or the model is missing, damaged or not a detect or obb model.

    >>> result = SceneDetector("best.pt", conf=0.3)("harbour.tif")
    >>> result.boxes.xyxy, result.plot()
    """

    def __init__(self, model: Any, **options: Unpack[SceneOptions]) -> None:
        self.settings = settings = Settings.from_options(options)
        loaded = load_model(model, settings)
        runtime, self._digest = loaded.runtime, loaded.digest
        self._tiles = TileDetector(loaded, settings)
        self._pool = ThreadPoolExecutor(runtime.worker_count + 1)  # one decodes while the others are in the network
        self._batch = settings.batch if settings.batch and runtime.label.startswith("torch") else runtime.batch_size
        self.names, self.oriented, self.backend = loaded.info.names, loaded.info.oriented, runtime.label
        self.has_nms, self.imgsz, trained_tile = loaded.info.has_nms, max(self._tiles.imgsz), loaded.info.tile
        if trained_tile:  # another imgsz keeps the scale at which the model was trained
            trained_tile = max(round(trained_tile * self.imgsz / loaded.info.trained_imgsz), MIN_SIDE)
        self.tile = (trained_tile or min(self._tiles.imgsz)) if settings.tile is None else settings.tile
        self.max_side = self._choose_max_side(loaded.info)

    def __call__(self, scene: SceneInput) -> Results:
        """Detect in one scene.

        Args:
            scene: A file, a BGR array or a PIL image.

        Returns:
            Ultralytics' `Results`, in the scene's pixels.

        Raises:
            InputError: The scene is unreadable, or lacks a band that the model needs.
        """
        from ultralytics_aclc.scenes.results import to_results

        start = perf_counter()
        with closing(self.open(scene)) as source:
            detections = self.detect(source)
        result = to_results(
            detections, source, self.names, str(scene) if isinstance(scene, str | Path) else "image0.jpg"
        )
        result.speed = {"preprocess": 0.0, "inference": (perf_counter() - start) * 1000, "postprocess": 0.0}
        return result

    def with_conf(self, conf: float) -> Self:
        """A detector with another threshold, which shares this one's model."""
        other, tiles = copy(self), copy(self._tiles)
        other.settings = tiles.settings = replace(self.settings, conf=conf)
        other._tiles = tiles
        return other

    def open(self, scene: SceneInput) -> Source:
        return open_source(scene, BandChoice(self._tiles.info.channels, self.settings.bands, self.settings.stretch))

    def detect(self, source: Source, progress: Progress | None = None, windows: np.ndarray | None = None) -> Objects:
        """Detections in scene pixels, best first; in `windows` only, if given. Unlike a call, this needs no torch."""
        detections = slice_scene(
            source,
            self._tiles,
            self.tile,
            self.settings.overlap,
            coarse=self.settings.coarse,
            max_side=self.max_side,
            only_windows=windows,
            batch=self._batch,
            pool=self._pool,
            read_ahead=2 * self._tiles.runtime.worker_count,
            progress=progress,
        )
        return detections if len(detections) else Objects.empty(self.oriented)

    def describe(self) -> dict[str, Any]:
        """The weights and options that decide the detections, whatever hardware runs them."""
        options = asdict(self.settings) | {"tile": self.tile, "imgsz": self.imgsz, "fit": self.max_side}
        hardware_keys = ("threads", "batch", "device", "half", "backend")
        return {"weights": self._digest} | {key: value for key, value in options.items() if key not in hardware_keys}

    def _choose_max_side(self, info: ModelInfo) -> int | None:
        """The limit of a window that is fitted to the scene, in scene pixels. None if windows are exactly tiles."""
        can_fit = self.tile > 0 and info.dynamic and not info.final_rows
        if self.settings.fit and not can_fit:
            raise OptionError("fit=True needs tiles, and a checkpoint or a dynamic export with no cap on its boxes")
        if not (can_fit and self.settings.fits_windows):
            return None
        return max(int(self.tile * min(_MAX_FIT_FACTOR, _MAX_FIT_IMGSZ / self.imgsz)), self.tile)

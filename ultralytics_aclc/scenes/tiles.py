"""From a tile's pixels to its detections: letterbox, network, decoding and suppression."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from smalltargets.errors import InputError, OptionError
from smalltargets.objects import Objects, to_corners
from smalltargets.windows import compute_window_grid
from ultralytics_aclc.scenes.geometry import apply_nms, compute_areas
from ultralytics_aclc.scenes.merge import merge_windows
from ultralytics_aclc.scenes.models import LoadedModel
from ultralytics_aclc.scenes.settings import DEFAULT_CONF, DEFAULT_IOU, Settings
from ultralytics_aclc.scenes.slicer import Tile

PADDING = 114  # Ultralytics' grey
SMALLEST_PART = 128
_MIN_PROBABILITY, _LOGIT_MARGIN = 1e-45, 0.1  # the least in float32, and more than bf16 rounds by


class TileDetector:
    """The slicer's callback for a network."""

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        self.runtime, self.info, self.settings = model.runtime, model.info, settings
        self.imgsz = self.info.get_tile_shape(settings.imgsz)
        if not self.info.dynamic and settings.imgsz not in (None, max(self.imgsz)):
            raise InputError(f"imgsz={settings.imgsz}: this export takes only {max(self.imgsz)}")
        if self.info.has_nms and (settings.conf < DEFAULT_CONF or settings.iou != DEFAULT_IOU):
            raise OptionError(
                f"conf={settings.conf}, iou={settings.iou}: an nms=True export has its own thresholds built in, "
                f"so conf under {DEFAULT_CONF} and iou cannot take effect: export without nms=True"
            )
        if settings.classes and max(settings.classes) >= len(self.info.names):
            raise InputError(f"classes={max(settings.classes)}: the model has 0 to {len(self.info.names) - 1}")

    def __call__(self, tiles: Sequence[Tile]) -> list[Objects]:
        height, width = tiles[0].pixels.shape[:2]
        gain = min(self.imgsz[0] / (tiles[0].side or height), self.imgsz[1] / (tiles[0].side or width))
        size = max(1, round(width * gain)), max(1, round(height * gain))
        images = [self._preprocess_tile(tile.pixels, size) for tile in tiles]
        placed = []
        for detections in self._detect_images(images):
            if self.settings.classes:
                detections = detections[np.isin(detections.classes, self.settings.classes)]
            scale = np.resize([width / size[0], height / size[1]], detections.coords.shape[1])
            placed.append(detections.with_coords(detections.coords * scale))
        return placed

    def _preprocess_tile(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if pixels.shape[1::-1] != size:
            pixels = np.atleast_3d(cv2.resize(pixels, size))
        conversion = {(3, 3): cv2.COLOR_BGR2RGB, (1, 3): cv2.COLOR_GRAY2RGB, (3, 1): cv2.COLOR_BGR2GRAY}
        channels = pixels.shape[2], self.info.channels
        if channels in conversion:
            return np.atleast_3d(cv2.cvtColor(pixels, conversion[channels]))
        if channels[0] != channels[1]:
            raise InputError(f"the model takes {channels[1]} bands, not {channels[0]}: choose them with bands=")
        return pixels

    def _detect_images(self, images: Sequence[np.ndarray]) -> list[Objects]:
        """Detect in images of one shape that fit the network, centred as Ultralytics centres them."""
        height, width, channels = images[0].shape
        stride, shape = self.info.stride, self.imgsz
        if self.info.nms_free:  # an input below the export size may have fewer anchors than TopK's k
            shape = max(shape[0], self.info.imgsz[0]), max(shape[1], self.info.imgsz[1])
        elif self.info.dynamic and not self.info.detr:
            shape = -(-height // stride) * stride, -(-width // stride) * stride
        top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
        batch = np.full((len(images), *shape, channels), PADDING, np.uint8)
        for slot, image in zip(batch, images, strict=True):
            slot[top : top + height, left : left + width] = image
        outputs = self._run_network(batch.transpose(0, 3, 1, 2))
        decode = self._decode_final_rows if self.info.final_rows else self._decode_anchors
        results = []
        for image, detections in zip(images, [decode(output) for output in outputs], strict=True):
            capped = self.info.final_rows and len(detections) == outputs.shape[1]
            if capped and max(height, width) > SMALLEST_PART:
                results.append(self._detect_in_parts(image))
                continue
            results.append(_remove_padding(detections, left, top, width, height))
        return results

    def _run_network(self, batch: np.ndarray) -> np.ndarray:
        """The output in Ultralytics' layout. That of a sparse head lacks anchors that are clearly below `conf`."""
        if not self.info.sparse:
            return self.runtime(batch)[0]
        conf = min(max(self.settings.conf, _MIN_PROBABILITY), 1 - 1e-6)
        columns, anchors = self.runtime(batch, np.array([math.log(conf / (1 - conf)) - _LOGIT_MARGIN], np.float32))
        columns[:, :2] += anchors[:, :2] + 0.5
        columns[:, :4] *= anchors[:, 2:]
        return columns

    def _detect_in_parts(self, image: np.ndarray) -> Objects:
        """An export with a cap on its boxes has filled it, so show it less at a time, at the same scale."""
        height, width = image.shape[:2]
        side = max(height, width) * 3 // 5 + 1
        windows = compute_window_grid(width, height, side, side // 4)
        parts = []
        for left, top, right, bottom in windows:
            [detections] = self._detect_images([image[top:bottom, left:right]])
            parts.append(detections.with_coords(detections.coords + np.resize([left, top], detections.coords.shape[1])))
        return merge_windows(parts, windows, (width, height))

    def _decode_anchors(self, output: np.ndarray) -> Objects:
        """`output` has a column for each anchor: xywh, a score for each class and, if oriented, the angle."""
        scores = output[4 : 4 + len(self.info.names)]
        best = scores.max(0)
        anchors = np.flatnonzero(best > self.settings.conf)
        boxes = output[[0, 1, 2, 3, -1]][:, anchors].T.astype(float)
        detections = Objects(self._to_coords(boxes), scores[:, anchors].argmax(0), best[anchors])
        return apply_nms(detections[np.isfinite(boxes).all(1)], self.settings.iou)

    def _decode_final_rows(self, output: np.ndarray) -> Objects:
        """`output` has a row for each box: four numbers, score, class and, if oriented, the angle."""
        rows = output[output[:, 4] > self.settings.conf].astype(float)
        if self.info.detr:
            rows[:, :4] *= self.imgsz[::-1] * 2
        centred = self.info.oriented or self.info.detr
        return Objects(self._to_coords(rows[:, [0, 1, 2, 3, -1]]) if centred else rows[:, :4], rows[:, 5], rows[:, 4])

    def _to_coords(self, xywhr: np.ndarray) -> np.ndarray:
        if self.info.oriented:
            return to_corners(xywhr)
        return np.hstack([xywhr[:, :2] - xywhr[:, 2:4] / 2, xywhr[:, :2] + xywhr[:, 2:4] / 2])


def _remove_padding(detections: Objects, left: int, top: int, width: int, height: int) -> Objects:
    """Undo the padding. Upright boxes are clipped; oriented ones would stop being rectangles, so may overhang."""
    detections = detections.with_coords(detections.coords - np.resize([left, top], detections.coords.shape[1]))
    clipped = detections.xyxy.clip(0, [width, height, width, height])
    return (detections if detections.oriented else detections.with_coords(clipped))[compute_areas(clipped) > 0]

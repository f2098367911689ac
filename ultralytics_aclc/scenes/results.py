"""Detections as Ultralytics' `Results`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ultralytics.engine.results import Results

from smalltargets.objects import Objects
from ultralytics_aclc.scenes.geometry import to_xywhr
from ultralytics_aclc.scenes.sources import Source, as_bgr


class OverviewResults(Results):
    """For a scene too large to hold. Boxes are in its full pixels, and `plot` draws on a reduced overview."""

    overview: np.ndarray
    reduction: int

    def new(self) -> Results:
        result = OverviewResults(self.orig_img, path=self.path, names=self.names)
        result.overview, result.reduction, result.speed = self.overview, self.reduction, self.speed
        return result

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        key = "boxes" if self.obb is None else "obb"
        rows = torch.as_tensor(getattr(self, key).data).clone()
        rows[:, :4] /= self.reduction
        boxes: dict[str, Any] = {key: rows}
        return Results(self.overview, path=self.path, names=self.names, **boxes).plot(*args, **kwargs)


def to_results(detections: Objects, source: Source, names: Sequence[str], path: str) -> Results:
    boxes = to_xywhr(detections.corners) if detections.oriented else detections.coords
    rows = torch.from_numpy(np.column_stack([boxes, detections.scores, detections.classes])).float()
    fields: dict[str, Any] = {
        "path": path,
        "names": dict(enumerate(names)),
        "obb" if detections.oriented else "boxes": rows,
    }
    if source.reduction == 1:
        return Results(as_bgr(source.overview), **fields)
    # A view of one black pixel gives the scene's shape without its memory.
    result = OverviewResults(np.broadcast_to(np.uint8(0), (*source.size[::-1], 3)), **fields)
    result.overview, result.reduction = as_bgr(source.overview), source.reduction
    return result

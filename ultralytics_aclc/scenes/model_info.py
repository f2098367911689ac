"""What decoding needs to know about a model."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from smalltargets.errors import InputError
from smalltargets.objects import to_name_tuple
from ultralytics_aclc.constants import TILING_ATTRIBUTE


@dataclass(frozen=True)
class ModelInfo:
    names: tuple[str, ...]
    oriented: bool
    imgsz: tuple[int, int]  # height and width
    stride: int
    channels: int
    dynamic: bool  # takes other sizes too
    final_rows: bool  # answers with a fixed number of finished boxes, not with every anchor's
    nms_free: bool  # selects those boxes with a TopK whose k is fixed at export
    has_nms: bool  # has NMS built in, with the thresholds of its export
    detr: bool
    sparse: bool  # is a `SparseDetector`
    tile: int | None = None  # the side in the scene of what it was trained on, at `trained_imgsz`
    trained_imgsz: int = 640

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Read the metadata that Ultralytics puts in its exports. ONNX holds every value as text."""
        if "names" not in metadata:
            raise InputError("the model has no class names in it: export it with `yolo export`")
        if metadata.get("task") not in ("detect", "obb"):
            raise InputError(f"the model's task is {metadata.get('task')}; scenes need a detect or obb model")

        def get_value(key: str, default: Any = None) -> Any:
            entry = metadata.get(key, default)
            return ast.literal_eval(entry) if isinstance(entry, str) else entry

        args = get_value("args", {})
        detr = "RTDETR" in metadata.get("head", "")
        height, width = np.broadcast_to(get_value("imgsz"), 2).tolist()
        return cls(
            names=to_name_tuple(get_value("names")),
            oriented=metadata["task"] == "obb",
            imgsz=(height, width),
            stride=max(int(get_value("stride", 32)), 32),
            channels=int(get_value("channels", 3)),
            dynamic=bool(args.get("dynamic")),
            final_rows=bool(get_value("end2end") or args.get("nms") or detr),
            nms_free=bool(get_value("end2end")) and not detr,
            has_nms=bool(args.get("nms")) and not get_value("end2end") and not detr,
            detr=detr,
            sparse=bool(get_value("sparse")),
            **get_value(TILING_ATTRIBUTE, {}),
        )

    def get_tile_shape(self, imgsz: int | None) -> tuple[int, int]:
        """The height and width of the network's input for a whole tile, given the `imgsz` option."""
        side = -(-(imgsz or max(self.imgsz)) // self.stride) * self.stride
        return (side, side) if self.dynamic else self.imgsz

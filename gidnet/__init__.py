"""GIDNet: infrared small target segmentation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gidnet.inference.detector import Detector
    from gidnet.inference.video_detector import VideoDetector
    from gidnet.nn.network import GIDNet
    from smalltargets.tracking.tracker import Tracker

__all__ = ["Detector", "GIDNet", "Tracker", "VideoDetector"]

# Loaded on first use, so that a Detector with a compiled model never waits for torch.
_LAZY_IMPORTS = {
    "Detector": "gidnet.inference.detector",
    "GIDNet": "gidnet.nn.network",
    "Tracker": "smalltargets.tracking.tracker",
    "VideoDetector": "gidnet.inference.video_detector",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'gidnet' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)

"""ACLC-Detection for Ultralytics.

A .pth or .start file imports this package whenever Python starts, so it loads nothing heavy until a name is used.
"""

from importlib import import_module

from ultralytics_aclc import hook

TYPE_CHECKING = False  # importing typing would take most of the start-up budget
if TYPE_CHECKING:
    from ultralytics_aclc.adapt.command import adapt_model
    from ultralytics_aclc.box_loss import inner_ciou
    from ultralytics_aclc.layers import CAFGM, CEM, LCM, SimAM
    from ultralytics_aclc.scenes import SceneDetector, predict_scenes, val_scenes

__all__ = ["CAFGM", "CEM", "LCM", "SceneDetector", "SimAM", "adapt_model", "inner_ciou", "predict_scenes", "val_scenes"]

_LAZY_IMPORTS = {
    "layers": ("CAFGM", "CEM", "LCM", "SimAM"),
    "adapt.command": ("adapt_model",),
    "box_loss": ("inner_ciou",),
    "scenes": ("SceneDetector", "predict_scenes", "val_scenes"),
}


def __getattr__(name: str) -> object:
    for module, names in _LAZY_IMPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


hook.install()

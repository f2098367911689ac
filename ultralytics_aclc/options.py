"""What a model YAML asks of this package."""

import math
from dataclasses import dataclass
from typing import Any

from smalltargets.errors import InputError

LAYER_NAMES = ("LCM", "CEM", "CAFGM", "SimAM")
OPTION_NAMES = ("inner_ciou", "box_loss", "assigner", "fast_cpu")


def get_rows(model: dict[str, Any]) -> list[list[Any]]:
    return [*model.get("backbone", ()), *model.get("head", ())]


def has_aclc_layers(model: dict[str, Any]) -> bool:
    return any(row[2] in LAYER_NAMES for row in get_rows(model))


def has_light_head(model: dict[str, Any]) -> bool:
    """Whether a model is of YOLO11's family or a later one, whose class branch is depthwise."""
    return "end2end" in model or any(row[2] in ("C3k2", "A2C2f", "C2fCIB", "C2PSA", "PSA") for row in get_rows(model))


def uses_aclc_features(model: object) -> bool:
    """Whether a model YAML uses any of our layers or options. All others are left exactly as they are."""
    return isinstance(model, dict) and (has_aclc_layers(model) or any(name in model for name in OPTION_NAMES))


@dataclass(frozen=True)
class Options:
    box_loss: str = "ciou"
    ratio: float = 1.0
    sparse: bool = False
    fast_cpu: bool = False
    adapt_steps: int | None = None

    @classmethod
    def from_yaml(cls, model: dict[str, Any]) -> Options:
        def get_choice(key: str, default: object, allowed: tuple[object, ...]) -> Any:
            value = model.get(key, default)
            value = value.lower() if isinstance(value, str) else value
            if value not in allowed:
                raise InputError(f"`{key}: {value}` in the model YAML must be one of {', '.join(map(str, allowed))}")
            return value

        by_default = has_aclc_layers(model)
        sparse = get_choice("assigner", "sparse" if by_default else "dense", ("sparse", "dense")) == "sparse"
        fast_cpu = get_choice("fast_cpu", by_default, (True, False))
        if (steps := model.get("adapt_steps")) is not None and (type(steps) is not int or steps < 0):
            raise InputError(f"`adapt_steps: {steps}` in the model YAML must be a whole number, or 0 for none")
        ratio = model.get("inner_ciou")
        if ratio is None or ratio is False:
            return cls(get_choice("box_loss", "ciou", ("ciou", "diou", "siou")), 1.0, sparse, fast_cpu, steps)
        if type(ratio) not in (int, float) or not 0 < ratio < math.inf:
            raise InputError(f"`inner_ciou: {ratio}` in the model YAML must be a positive ratio, such as 1.15")
        if "box_loss" in model:
            raise InputError("the model YAML sets both `inner_ciou` and `box_loss`: remove one of them")
        return cls("inner-ciou", float(ratio), sparse, fast_cpu, steps)

"""The models that a comparison can hold, by name."""

from pathlib import Path
from typing import Any

from ultralytics.nn import tasks

from smalltargets.errors import InputError

_BASE = "yolo11n"
_PARTS = ("lcm", "cem", "cafgm", "inner", "siou", "diou")

TABLES = {
    "models": ("yolo11n", "yolo26n", "aclc", "aclc-p2"),
    "ablation": (  # the paper's Tables 5 and 6
        "yolo11n",
        "yolo11n+lcm",
        "yolo11n+cem",
        "yolo11n+cafgm",
        "yolo11n+inner",
        "yolo11n+lcm+cem",
        "yolo11n+cem+cafgm",
        "yolo11n+cafgm+inner",
        "yolo11n+lcm+cem+cafgm",
        "yolo11n+cem+cafgm+inner",
        "yolo11n+lcm+cem+cafgm+inner",
    ),
    "losses": ("yolo11n", "yolo11n+inner", "yolo11n+siou", "yolo11n+diou"),  # its Table 7, and CIoU
}


def get_row_label(row: str) -> str:
    return Path(row).stem if row.endswith((".yaml", ".yml")) else row


def build_model_yaml(row: str) -> dict[str, Any]:
    """The YAML for a model's name, a file, or YOLO11n with parts of ACLC, as in `yolo11n+lcm+inner`."""
    if row.endswith((".yaml", ".yml")):
        model = tasks.yaml_model_load(row)
    else:
        model = _apply_parts(*row.split("+")) if "+" in row else tasks.yaml_model_load(f"{row}.yaml")
    scale = model.pop("scale")
    if scales := model.get("scales"):  # the scale must not depend on the name of the file that this is saved as
        scale = scale or next(iter(scales))
        model["scales"] = {scale: scales[scale]}
    del model["yaml_file"]
    # Every row trains the same way, so the table shows differences of design alone.
    return {"assigner": "sparse", "fast_cpu": True, **model}


def _apply_parts(base: str, *parts: str) -> dict[str, Any]:
    if base != _BASE or not set(parts) <= set(_PARTS):
        raise InputError(f"{'+'.join((base, *parts))} is not {_BASE} followed by some of +{' +'.join(_PARTS)}")
    if len({"inner", "siou", "diou"}.intersection(parts)) > 1:
        raise InputError("a row can have only one of +inner, +siou and +diou")
    model, aclc = tasks.yaml_model_load(f"{_BASE}.yaml"), tasks.yaml_model_load("aclc.yaml")
    for index, (source, repeats, layer, args) in enumerate(aclc["backbone"]):
        if layer == "LCM" and ("lcm" in parts or "cem" in parts):
            model["backbone"][index] = [source, repeats, layer, [*args, "lcm" in parts, "cem" in parts]]
    if "cafgm" in parts:
        model["head"] = aclc["head"]
    if "inner" in parts:
        model["inner_ciou"] = aclc["inner_ciou"]
    for loss in {"siou", "diou"}.intersection(parts):
        model["box_loss"] = loss
    return model

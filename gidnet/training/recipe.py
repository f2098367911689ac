"""Training recipes: YAML files that change some keys of cfg/gidnet/default.yaml, which explains them all."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from annotated_types import Ge, Interval, Len, MinLen

from gidnet.architecture import MODELS, Architecture
from gidnet.nn.losses import LOSSES
from smalltargets.config import CFG_DIR, validate_settings
from smalltargets.errors import OptionError
from smalltargets.files import read_text

_RECIPE_DIR = CFG_DIR / "gidnet"

Fraction = Annotated[float, Interval(ge=0, le=1)]
Weight = Annotated[float, Interval(gt=0, lt=math.inf)]
Amount = Annotated[float, Interval(ge=0, lt=math.inf)]
Count = Annotated[int, Ge(0)]
PositiveCount = Annotated[int, Ge(1)]


@dataclass(frozen=True)
class Recipe:
    model: str
    architecture: dict[str, Any]
    epochs: PositiveCount
    val_share: Fraction
    optimizer: Literal["muon", "adamw", "adagrad"]
    lr: Weight
    weight_decay: Amount
    warmup: Fraction
    loss: Annotated[dict[str, Weight], MinLen(1)]
    plain_iou_epochs: Count
    size: Count
    crops: Annotated[list[PositiveCount], MinLen(1)]
    batch: PositiveCount
    target_share: Fraction
    clutter_share: Fraction
    zoom: Annotated[list[Weight], Len(2, 2)]
    zoom_share: Fraction
    rotate: Amount
    contrast: Weight
    noise: Amount
    restretch: Fraction
    # A stored run may lack these.
    settle: Fraction = 0.0
    data_weights: dict[str, Weight] = field(default_factory=dict)
    ignore_boxes: list[str] = field(default_factory=list)
    polarity: Literal["auto", "white-hot", "black-hot"] = "auto"
    video_stride: PositiveCount = 3
    synthetic_share: Fraction = 0.0
    synthetic_frames: PositiveCount = 1000
    blur: Fraction = 0.0
    tone: Fraction = 0.0
    invert: Fraction = 0.0
    confidence_loss: Amount = 0.3
    clip: Amount = 0.0
    freeze_norms: bool = False
    validations: PositiveCount = 10

    def get_stage(self, fraction: float) -> tuple[int, bool]:
        """The crop size, and whether the settled stage has begun, once this fraction of the run is over."""
        size = self.crops[min(int(fraction * len(self.crops)), len(self.crops) - 1)]
        return size, self.settle > 0 and fraction >= 1 - self.settle

    def get_architecture(self) -> Architecture:
        return MODELS[self.model].with_values(self.architecture)


def load_recipe(name_or_file: str, changes: Sequence[str] = ()) -> Recipe:
    """`changes` are `key=value` strings, with the value in YAML."""
    names = {path.stem: path for path in sorted(_RECIPE_DIR.glob("*.yaml"))}
    path = names.get(name_or_file, Path(name_or_file))
    if not path.is_file():
        raise OptionError(f"the recipe {name_or_file} is neither a file nor one of {', '.join(names)}")
    values = _parse_yaml(read_text(names["default"]), "default") | _parse_yaml(read_text(path), str(path))
    for change in changes:
        values |= _parse_yaml(change.replace("=", ": ", 1), change)
    recipe = validate_settings(Recipe, values, "recipe key")
    if recipe.model not in MODELS:
        raise OptionError(f"model={recipe.model}: expected one of {', '.join(MODELS)}")
    if not recipe.loss.keys() <= LOSSES.keys():
        raise OptionError(f"loss={recipe.loss}: expected weights for some of {', '.join(LOSSES)}")
    if recipe.zoom[0] > recipe.zoom[1]:
        raise OptionError(f"zoom={recipe.zoom}: expected [minimum, maximum]")
    if "in_channels" in recipe.architecture:
        raise OptionError("architecture: in_channels cannot be set, since frames are read as grey")
    architecture = validate_settings(
        Architecture, asdict(MODELS[recipe.model]) | recipe.architecture, "architecture key"
    )
    changes = json.loads(
        json.dumps({key: getattr(architecture, key) for key in recipe.architecture})
    )  # as it is stored
    return replace(recipe, architecture=changes)


def _parse_yaml(text: str, source: str) -> dict[str, Any]:
    try:
        values = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise OptionError(f"{source} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise OptionError(f"{source} must give keys and their values")
    return values

"""Checkpoints: safetensors files, so opening one runs no code, with a versioned JSON header."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gidnet.architecture import Architecture
from gidnet.stretch import Stretch
from smalltargets.errors import InputError
from smalltargets.files import write_bytes

FORMAT = 2
HEADER_KEY = "gidnet"
SHIPPED_MODELS = ("gidnet-n", "gidnet-t", "gidnet-lite")
SHIPPED_WEIGHTS = Path(__file__).parent / "weights" / "gidnet-n.safetensors"
POLARITIES = ("auto", "white-hot", "black-hot")


def resolve_weights(weights: str | Path | None) -> Path:
    """A path as it is, a shipped model's file by its name, or the default model's."""
    if str(weights) in SHIPPED_MODELS:
        return SHIPPED_WEIGHTS.with_stem(str(weights))
    return Path(weights or SHIPPED_WEIGHTS)


def is_shipped(weights: str | Path | None) -> bool:
    return resolve_weights(weights).resolve().parent == SHIPPED_WEIGHTS.resolve().parent


@dataclass(frozen=True)
class Calibration:
    """The affine map from a target's mean confidence logit to the logit of its probability (Platt scaling)."""

    scale: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class Header:
    """All that is needed, beside the weights, to run a model. Exported files carry it too."""

    architecture: Architecture
    stretch: Stretch = field(default_factory=Stretch)
    threshold: float = 0.5
    training: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)
    polarity: str = "white-hot"  # of the footage that it was trained on; the network itself always sees white-hot
    clip_digests: list[str] | None = None  # of the user's clips that it was trained on; None if unknown

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | None, source: Path) -> Header:
        try:
            values = json.loads(text or "")
            newer = values["format"] > FORMAT
            if not newer:
                return cls(
                    Architecture().with_values(values["architecture"]),
                    Stretch(**values["stretch"]),
                    values["threshold"],
                    values["training"],
                    Calibration(**values.get("calibration", {})),  # format 1 has neither
                    values.get("polarity", "white-hot"),
                    values.get("clip_digests"),
                )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{source} was not written by gidnet: its header is missing or damaged") from error
        raise InputError(f"{source} has format {values['format']} and this release reads up to {FORMAT}: upgrade")


def save_checkpoint(path: Path, header: Header, arrays: dict[str, np.ndarray]) -> None:
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(f"{broken[0]} is not finite, so {path} is left as it was")
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(path, save(arrays, {HEADER_KEY: header.to_json()}), durable=True)


def load_checkpoint(path: Path) -> tuple[Header, dict[str, np.ndarray]]:
    """Arrays are named `model.*` and, in a file that can be resumed, `optimizer.*`."""
    if not path.is_file():
        raise InputError(f"no weights at {path}")
    try:
        with safe_open(path, "np") as file:
            header = Header.from_json((file.metadata() or {}).get(HEADER_KEY), path)
            return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or not a safetensors checkpoint ({error})") from error

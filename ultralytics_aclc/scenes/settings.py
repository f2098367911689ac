"""The options of whole-scene detection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypedDict

from annotated_types import Ge, Interval, Len

from smalltargets.config import validate_settings
from smalltargets.runtimes.selection import BACKENDS

MIN_SIDE, MAX_IMGSZ = 32, 8192
DEFAULT_CONF, DEFAULT_IOU = 0.25, 0.5
DEFAULT_REFRESH = 0.16  # seconds

Probability = Annotated[float, Interval(ge=0, le=1)]
Count = Annotated[int, Interval(ge=1, le=1024)]


class SceneOptions(TypedDict, total=False):
    """The keyword arguments of the Python interface. `aclc --help` describes each."""

    tile: int | None
    overlap: float
    coarse: bool
    fit: bool | None
    imgsz: int | None
    conf: float
    iou: float
    classes: int | Sequence[int] | None
    bands: int | Sequence[int] | None
    stretch: Sequence[float] | None
    backend: str
    device: str | int | None
    half: bool | None
    threads: int | None
    batch: int | None


@dataclass(frozen=True)
class Settings:
    tile: Annotated[int, Interval(ge=0, le=10**9)] | None = None
    overlap: Annotated[float, Interval(ge=0, le=0.9)] = 0.2
    coarse: bool = True
    fit: bool | None = None
    imgsz: Annotated[int, Interval(ge=MIN_SIDE, le=MAX_IMGSZ)] | None = None
    conf: Probability = DEFAULT_CONF
    iou: Probability = DEFAULT_IOU
    classes: tuple[Annotated[int, Ge(0)], ...] | None = None
    bands: tuple[Annotated[int, Ge(1)], ...] | None = None
    stretch: Annotated[tuple[float, ...], Len(2, 2)] | None = None
    backend: str = "auto"
    device: str | int | None = None
    half: bool | None = None
    threads: Count | None = None
    batch: Count | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in options.items() if value is not None}
        for key in given.keys() & {"classes", "bands", "stretch"}:
            given[key] = given[key] if isinstance(given[key], list | tuple) else (given[key],)
        return validate_settings(cls, given, "option") if given else cls()

    @property
    def fits_windows(self) -> bool:
        return self.tile is None if self.fit is None else self.fit

    def __post_init__(self) -> None:
        if self.tile and self.tile < MIN_SIDE:
            raise ValueError(f"tile={self.tile}: expected 0 (no tiles) or at least {MIN_SIDE}")
        if self.backend not in BACKENDS:
            raise ValueError(f"backend={self.backend}: expected one of {', '.join(BACKENDS)}")
        if self.stretch and not -1e300 < self.stretch[0] < self.stretch[1] < 1e300:
            raise ValueError(f"stretch={self.stretch}: expected low,high")


@dataclass(frozen=True)
class VideoOptions:
    vid_stride: Annotated[int, Ge(1)] = 1
    refresh: Annotated[float, Interval(ge=0, le=1)] = DEFAULT_REFRESH
    max_frames: Annotated[int, Ge(1)] | None = None
    reconnect: Annotated[float, Ge(0)] = float("inf")

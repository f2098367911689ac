"""Images, image sequences, multi-page TIFFs, videos, streams and cameras as named sources of frames."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from smalltargets.errors import InputError, OptionError
from smalltargets.files import escape_name
from smalltargets.io.discovery import TIFF_SUFFIXES, find_files, is_image, is_video
from smalltargets.io.frames import DEFAULT_FRAME_RATE, Frame
from smalltargets.io.images import iterate_pages, read_image, read_pixels

if TYPE_CHECKING:
    from smalltargets.io.streams import StreamReader

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 6, 24
_URL, _CAMERA_DEVICE = re.compile(r"[A-Za-z][\w+]+://"), re.compile(r"/dev/video\d+")
_SECRET_PARAMETER = re.compile(r"((?:pas\w*|pw\w*|token|key|secret|auth\w*|sig\w*|\bp)=)[^&]*", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """`name` names its outputs. A sequence is several image files; a live source has none."""

    name: str
    kind: Literal["image", "pages", "sequence", "video", "live"]
    files: tuple[Path, ...] = ()
    address: str | int = field(default=0, repr=False)  # a live source's URL, with any password, or its camera's number

    @property
    def label(self) -> str:
        if self.files:
            return str(self.files[0] if len(self.files) == 1 else self.files[0].parent)
        return redact_url(self.address) if isinstance(self.address, str) else f"camera{self.address}"

    @property
    def is_video(self) -> bool:
        return self.kind in ("video", "live")

    def read_frames(self, video_stride: int = 1) -> Iterator[Frame]:
        """Frames at their own bit depth, one at a time. Of a video file, every `video_stride`-th and the last."""
        if self.kind == "video":
            from smalltargets.io.video import read_video

            return read_video(self.files[0], video_stride)
        if self.kind == "live":
            raise OptionError(f"{self.label} is a live source, and only files can be used here")
        return (Frame(read(), index, index / DEFAULT_FRAME_RATE) for index, read in enumerate(self._iterate_stills()))

    def open_stream(self, reconnect_seconds: float, max_frames: int | None) -> StreamReader:
        from smalltargets.io.streams import StreamReader

        return StreamReader(self.address, self.label, reconnect_seconds, max_frames)

    def sample_frames(self) -> Iterator[np.ndarray]:
        """About one frame in eight, evenly spaced: at least 6 where there are as many, and at most 24."""
        if self.kind == "video":
            from smalltargets.io.video import sample_video

            yield from sample_video(self.files[0], _choose_sample_fractions)
            return
        stills = list(self._iterate_stills())
        for fraction in _choose_sample_fractions(len(stills)):
            with suppress(InputError):  # the other files are still evidence
                yield stills[int(fraction * len(stills))]()

    def _iterate_stills(self) -> Iterator[Callable[[], np.ndarray]]:
        if self.kind != "pages":
            return (partial(read_image, path) for path in self.files)
        path = self.files[0]
        return (partial(lambda open_page: read_pixels(open_page(), path), page) for page in iterate_pages(path))


def find_sources(patterns: Sequence[str], as_sequences: bool = False) -> list[Source]:
    """Everything that the patterns name. `as_sequences` joins each directory's images into one source."""
    return create_sources(find_media_files(patterns), patterns, as_sequences)


def find_media_files(patterns: Sequence[str]) -> list[Path]:
    file_patterns = [pattern for pattern in patterns if not is_live(pattern)]
    return find_files(file_patterns, lambda path: is_image(path) or is_video(path), "image or video")


def create_sources(files: Sequence[Path], patterns: Sequence[str], as_sequences: bool = False) -> list[Source]:
    """The sources of `files`, and the live ones among `patterns`."""
    root = Path(commonpath([path.parent for path in files])) if files else Path()
    sources, directories = [], dict[Path, list[Path]]()
    for path in files:
        kind = _get_source_kind(path)
        if as_sequences and kind == "image":
            directories.setdefault(path.parent, []).append(path)
        else:
            sources.append(Source(escape_name(path.relative_to(root).with_suffix("").as_posix()), kind, (path,)))
    for directory, images in directories.items():
        sources.append(Source(escape_name(directory.relative_to(root.parent).as_posix()), "sequence", tuple(images)))
    sources += map(_create_live_source, filter(is_live, dict.fromkeys(patterns)))
    name_counts = Counter(source.name.casefold() for source in sources)
    return [
        replace(each, name=each.name + (each.files[0].suffix if each.files else f"-{index + 1}"))
        if name_counts[each.name.casefold()] > 1
        else each
        for index, each in enumerate(sources)
    ]


def is_live(pattern: str) -> bool:
    """Whether it is a URL, or a camera's number or device."""
    return bool(
        _URL.match(pattern) or _CAMERA_DEVICE.fullmatch(pattern) or (pattern.isdecimal() and not Path(pattern).exists())
    )


def redact_url(text: str) -> str:
    """Remove the user, the password, and the values of parameters that may be secrets."""
    return re.sub(r"://.*@", "://", _SECRET_PARAMETER.sub(r"\1***", text), flags=re.DOTALL)


def _create_live_source(pattern: str) -> Source:
    if not _URL.match(pattern):
        return Source(f"camera{(number := int(pattern.removeprefix('/dev/video')))}", "live", address=number)
    return Source(
        re.sub(r"\W+", "-", redact_url(pattern).partition("://")[2]).strip("-")[:80] or "stream",
        "live",
        address=pattern,
    )


def _choose_sample_fractions(frame_count: int) -> list[float]:
    sample_count = min(max(frame_count // 8, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT, frame_count)
    return [(index + 0.5) / sample_count for index in range(sample_count)]


def _get_source_kind(path: Path) -> Literal["image", "pages", "video"]:
    if is_video(path):
        return "video"
    try:
        return "pages" if path.suffix.lower() in TIFF_SUFFIXES and list(islice(iterate_pages(path), 1, 2)) else "image"
    except InputError, OSError:  # reading its pages reports the cause
        return "pages"

"""The polarity of each source, for `--polarity auto`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gidnet.inference.detector import Detector
from smalltargets.errors import InputError
from smalltargets.io.sources import Source

log = logging.getLogger(__name__)

_MAX_SAMPLE_PIXELS = 1 << 25  # so that very large frames are sampled less
_STREAM_PROBE_INTERVAL = 10  # frames
_STREAM_PROBE_COUNT = 3  # probes for each choice


def choose_source_polarities(detector: Detector, sources: Sequence[Source]) -> dict[Source, str]:
    """One choice for each video, TIFF stack and sequence, and one for the still images of each directory.

    Live sources are left out, since they cannot be sampled ahead: see `StreamPolarity`.
    """
    sources = [source for source in sources if source.kind != "live"]
    if detector.polarity != "auto":
        return dict.fromkeys(sources, detector.polarity)
    groups: dict[Path | Source, list[Source]] = defaultdict(list)
    for source in sources:
        groups[source.files[0].parent if source.kind == "image" else source].append(source)
    polarities: dict[Source, str] = {}
    for group in groups.values():
        footage = group[0] if len(group) == 1 else Source("", "sequence", tuple(each.files[0] for each in group))
        polarities |= dict.fromkeys(group, detector.choose_polarity(list(_sample_frames(footage))))
    return polarities


def _sample_frames(source: Source) -> Iterator[np.ndarray]:
    pixel_count = 0
    with suppress(InputError):  # prediction reports a damaged file
        for frame in source.sample_frames():
            yield frame
            if (pixel_count := pixel_count + frame.size) > _MAX_SAMPLE_PIXELS:
                return


class StreamPolarity:
    """Follows a camera's polarity, which its operator may switch. Call it with each frame, in order."""

    def __init__(self, detector: Detector, label: str) -> None:
        self._detector, self._label = detector, label
        self._frames: list[np.ndarray] = []
        self._frame_count = 0
        self._polarity: str | None = None

    def __call__(self, frame: np.ndarray) -> str:
        if self._detector.polarity != "auto":
            return self._detector.polarity
        if self._frame_count % _STREAM_PROBE_INTERVAL == 0:
            self._frames.append(frame.copy())  # the caller may reuse its buffer
        self._frame_count += 1
        if self._polarity is None or len(self._frames) == _STREAM_PROBE_COUNT:
            polarity, self._frames = self._detector.choose_polarity(self._frames, self._polarity), []
            if polarity != self._polarity:
                log.info("polarity %s: %s from frame %d", polarity, self._label, self._frame_count)
            self._polarity = polarity
        return self._polarity

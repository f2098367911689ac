"""Track events as JSON lines on standard output."""

import json
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from gidnet.inference.records import format_utc
from gidnet.inference.video_detector import TrackEvent
from smalltargets.io.frames import Frame

_LATENCY_WINDOW = 10_000  # frames
_output_lock = threading.Lock()  # streams run side by side


class EventSink:
    """Also measures, for a live source, the time from a frame's arrival to its events."""

    def __init__(self, source_name: str, prints_events: bool) -> None:
        self._source_name, self._prints_events = source_name, prints_events
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW)

    def write_events(self, frame: Frame, events: Sequence[TrackEvent]) -> None:
        if self._prints_events and events:
            lines = "".join(json.dumps(self._format_event(frame, event)) + "\n" for event in events)
            with _output_lock:
                sys.stdout.write(lines)
                sys.stdout.flush()
        if frame.received_at:
            self._latencies.append(time.time() - frame.received_at)

    def describe_latency(self) -> str:
        median, high = 1000 * np.quantile(self._latencies or [0], (0.5, 0.95))
        return f"frame-to-event latency {median:.0f} ms, 95th percentile {high:.0f} ms"

    def _format_event(self, frame: Frame, event: TrackEvent) -> dict[str, object]:
        target = event.target
        return {
            **{"event": event.kind, "track": event.track, "frame": frame.number + 1, "time": round(frame.time, 4)},
            **{"x": round(target.x, 2), "y": round(target.y, 2), "confidence": round(target.confidence, 4)},
            **{"peak": target.peak, "utc": format_utc(frame), "source": self._source_name},
        }

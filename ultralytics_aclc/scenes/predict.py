"""`aclc predict`: scenes and videos in, files out."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from smalltargets.config import validate_settings
from smalltargets.errors import InputError, OptionError
from smalltargets.io.discovery import is_image, is_video
from smalltargets.io.sources import create_sources, find_media_files, is_live, redact_url
from smalltargets.jobs.runner import Task
from smalltargets.jobs.video import name_recordings
from smalltargets.names import name_images
from ultralytics_aclc.scenes.detector import SceneDetector
from ultralytics_aclc.scenes.reports import Outputs, Run, choose_formats
from ultralytics_aclc.scenes.runs import open_run_directory, run_scenes
from ultralytics_aclc.scenes.settings import DEFAULT_REFRESH, SceneOptions, VideoOptions

if TYPE_CHECKING:
    from smalltargets.maps.zones import Zones


def predict_scenes(
    model: Any,
    source: str | Path | Sequence[str | Path],
    *,
    project: str | Path = "runs/scenes",
    name: str | None = None,
    formats: str | Collection[str] | None = None,
    zones: str | Path | None = None,
    vid_stride: int = 1,
    refresh: float = DEFAULT_REFRESH,
    max_frames: int | None = None,
    reconnect: float = math.inf,
    progress: bool = True,
    overwrite: bool = False,
    **options: Unpack[SceneOptions],
) -> Run:
    """Detect in scenes, track in videos, and write the results.

    Args:
        model: A `.pt` file, an export or a `YOLO` object.
        source: Files, directories, globs or .txt lists of images and videos, or stream URLs.
        project: The parent of the run's directory.
        name: The run's directory; by default it is derived from the inputs, so that the same call resumes.
        formats: The outputs to write; by default all that suit the model.
        zones: A vector file of polygons to count objects in.
        vid_stride: Of a video file, only every such frame is processed.
        refresh: The most seconds for which a tile that has not changed is skipped; 0 searches all in every frame.
        max_frames: The most frames to process of each video or stream.
        reconnect: Seconds to wait for a stream that has stopped.
        progress: Whether to show a progress bar.
        overwrite: Whether to replace the results of another job in the directory `name`.
        **options: As for `SceneDetector`.

    Returns:
        The run. A scene that fails is in its `failures`, and the others are still processed.

    Raises:
        OutputConflictError: The directory is in use, or holds other results.
        InputError: An option, the model or a source is invalid.
    """
    patterns = [str(each) for each in ([source] if isinstance(source, str | Path | int) else source)]
    files = find_media_files(patterns)
    scenes, videos = name_images(list(filter(is_image, files))), create_sources(list(filter(is_video, files)), patterns)
    videos = [replace(each, name=f"{each.name}-video") if each.name in scenes else each for each in videos]
    if not (scenes or videos):
        raise InputError("source names no images or videos")
    given = {"vid_stride": vid_stride, "refresh": refresh, "max_frames": max_frames}
    video_options = (
        validate_settings(VideoOptions, given | {"reconnect": reconnect}, "option") if videos else VideoOptions()
    )
    if zones and videos:
        raise OptionError("zones= needs georeferenced images: a video's objects have no ground positions")
    polygons = _read_zones(Path(zones).expanduser()) if zones else None
    detector = SceneDetector(model, **options)
    outputs = Outputs(choose_formats(formats, detector.names, detector.oriented), formats is not None, polygons)
    labels = [redact_url(each) if is_live(each) else Path(each).expanduser().resolve() for each in patterns]
    job = {"command": "predict", "sources": labels, **detector.describe()}
    job |= given if videos else {}
    with open_run_directory(project, name, job, overwrite) as output:
        tasks = []
        recordings, live = name_recordings(videos, output.results)
        for video in (*(each for each in videos if each.files), *live):
            from ultralytics_aclc.scenes.video import process_video  # scipy would slow the start for still images

            run = partial(process_video, detector, video, video_options, outputs.formats & {"preview"}, progress)
            tasks.append(
                Task(video.name, video.files, run, (detector.backend, video.label, "preview" in outputs.formats))
            )
        return run_scenes(detector, scenes, output, outputs, progress, video_tasks=tasks, recordings=recordings)


def _read_zones(path: Path) -> Zones:
    from smalltargets.maps.zones import Zones

    return Zones(path)

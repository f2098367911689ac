"""One source's record, masks, overlays, annotated video and MOT tracks."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from gidnet.inference.records import format_target_row, get_record_name
from gidnet.inference.result import Result, Target
from gidnet.visualization import draw_overlay
from smalltargets.distributed import get_rank
from smalltargets.files import name_failed_file
from smalltargets.formats import mot
from smalltargets.io.frames import Frame
from smalltargets.io.images import encode_image
from smalltargets.io.sinks import open_text, write_csv_rows
from smalltargets.io.sources import Source
from smalltargets.jobs.output_directory import Transaction
from smalltargets.jobs.video import SourceFiles


class FrameDetections(NamedTuple):
    frame: Frame
    result: Result
    targets: Sequence[tuple[int | None, Target]]  # with track numbers, when tracking

    @classmethod
    def from_result(cls, frame: Frame, result: Result) -> Self:
        return cls(frame, result, [(None, target) for target in result.targets])


class SourceWriter(SourceFiles):
    def __init__(self, transaction: Transaction, source: Source, save: Collection[str], is_tracked: bool) -> None:
        super().__init__(transaction, source)
        self._save, self._is_tracked = save, is_tracked

    def write_frame(self, detections: FrameDetections) -> None:
        (frame, result, targets), source = detections, self._source
        number = frame.number + 1
        file = str(source.files[frame.number]) if source.kind == "sequence" else source.label
        rows = [format_target_row(file, frame, source.is_video, track, target) for track, target in targets]
        self.append_lines(get_record_name(source.name), [json.dumps(row) + "\n" for row in rows])
        if self._is_tracked:
            lines = [mot.format_row(number, track, each.box_xyxy, each.confidence) for track, each in targets if track]
            self.append_lines(f"tracks/{source.name}.txt", lines)
        if source.kind == "live" and rows and get_rank() == 0:
            with name_failed_file(path := self._transaction.directory / "targets.csv"), open_text(path, "a") as table:
                write_csv_rows(table, rows)
        name = source.name if source.kind == "image" else f"{source.name}/{number:06}"
        if "masks" in self._save:
            self._transaction.write(f"masks/{name}.png", encode_image(".png", result.mask.view(np.uint8) * 255))
        if "overlays" in self._save:
            labels = [f"{target.confidence:.2f}" if track is None else f"#{track}" for track, target in targets]
            assert result.frame is not None
            image = draw_overlay(result.frame, [target for _, target in targets], labels)
            if source.is_video or self._is_tracked:
                self.append_to_video("overlays", image, frame)
            else:
                self._transaction.write(f"overlays/{name}.jpg", encode_image(".jpg", image))

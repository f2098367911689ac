"""The steps of every preparation: claim the destination, convert each image, and describe the result."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from smalltargets.errors import InputError, OptionError, OutputConflictError
from smalltargets.hardware import get_core_count
from smalltargets.io.sinks import write_csv
from smalltargets.jobs.journal import FORMAT, Entry
from smalltargets.jobs.output_directory import OutputDirectory, Transaction
from smalltargets.jobs.runner import Task, run_tasks
from smalltargets.jobs.signals import defer_signals
from smalltargets.prepare.sheet import draw_contact_sheet
from smalltargets.prepare.summary import Summary

_MAX_WORKER_COUNT = 16


class Destination(OutputDirectory):
    """A task's key is SPLIT/NAME. data.yaml is written last, so its absence marks an unfinished preparation."""

    def __init__(self, directory: Path, source: Path, settings: Mapping[str, object], overwrite: bool) -> None:
        if not source.exists():
            raise InputError(f"{source} does not exist")
        if directory.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(directory.resolve()):
            raise OptionError(f"one of {source} and {directory} is inside the other: choose a separate destination")
        super().__init__(directory, {"source": source.resolve(), **settings}, overwrite=overwrite)
        self.scratch_directory = directory / ".unpacked"

    def get_previous_splits(self) -> dict[str, str]:
        """The split that an earlier run gave each name."""
        return {name: split for split, _, name in (key.partition("/") for key in self.results)}

    def convert_images(self, tasks: Sequence[Task], summary: Summary, worker_count: int | None) -> list[Entry]:
        """Each task's record, in order. Image codecs release the GIL, so threads use every core."""
        if worker_count is not None and worker_count < 1:
            raise OptionError(f"--workers must be at least 1, not {worker_count}")
        keys = {task.key for task in tasks}
        if stale_keys := [key for key in self.results if key and key not in keys]:
            self._require_sources(stale_keys, tasks, summary)
        if stale_keys or (self._overwrite and not self.results):  # an image must never be in two splits
            (self.path / "data.yaml").unlink(missing_ok=True)
        with defer_signals():
            report = run_tasks(self, tasks, worker_count or min(get_core_count(), _MAX_WORKER_COUNT), "images")
        report.raise_on_failure("images")
        self.remove_stale_files(keys)
        return [self.results[task.key]["record"] for task in tasks]

    def _require_sources(self, stale_keys: Sequence[str], tasks: Sequence[Task], summary: Summary) -> None:
        """Refuse to remove the copy of an image that the source no longer has."""
        signatures = {task.compute_signature() for task in tasks}
        unused = {name for _, name, reason, _ in summary.left_out if reason.startswith("image")}
        orphans = [
            key
            for key in stale_keys
            if self.is_complete(key)
            and self.results[key]["signature"] not in signatures
            and key.partition("/")[2] not in unused
        ]
        if orphans and not self._overwrite:
            raise OutputConflictError(
                f"{self.path} holds {len(orphans)} images that the source no longer has, such as {orphans[0]}: "
                "restore them, choose another directory, or pass --overwrite to delete them"
            )

    @contextmanager
    def describe_dataset(
        self,
        summary: Summary,
        images: Sequence[Path],
        splits: Iterable[str],
        about: Mapping[str, object],
        root: str = "",
    ) -> Iterator[Transaction]:
        """Write the files of the whole data set, together with those that the block stages."""
        # Ultralytics needs both keys. Pointing a missing one at another split would leak it.
        directories = dict.fromkeys(("train", "val")) | {name: f"{root}images/{name}" for name in splits}
        if missing := [split for split, directory in directories.items() if directory is None]:
            summary.notes.append(
                f"there is no {' or '.join(missing)} split; to train, make one with --ratio or --lists"
            )
        content = directories | {"names": dict(enumerate(summary.names)), "smalltargets": {"format": FORMAT, **about}}
        with self.open_transaction() as transaction:
            yield transaction
            if images:
                transaction.write("contact-sheet.jpg", draw_contact_sheet(images, summary.names))
            transaction.write("summary.json", json.dumps(summary.as_dict(), indent=2) + "\n")
            write_csv(transaction.stage("left-out.csv"), ("split", "image", "reason", "detail"), summary.left_out)
            transaction.write("data.yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
        self.remove_stale_files(self.results)
        shutil.rmtree(self.scratch_directory, ignore_errors=True)

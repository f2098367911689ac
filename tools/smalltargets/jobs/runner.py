"""Running a job's tasks on threads and ranks, with progress, skipping of finished tasks and isolated failures."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from smalltargets.concurrency import map_concurrently
from smalltargets.distributed import gather_objects, get_rank, get_world_size
from smalltargets.errors import InputError, describe_error
from smalltargets.io.discovery import find_sidecars
from smalltargets.jobs.journal import hash_values
from smalltargets.jobs.output_directory import OutputDirectory, Transaction
from smalltargets.jobs.signals import stop_requested

tqdm.set_lock(threading.RLock())  # its default, a lock between processes, starts another Python process

STOPPED = "stopped by a signal"
_MAX_LISTED_FAILURES = 20

ProgressCallback = Callable[[float], None]  # takes a further fraction of one task; raises if the job is stopping


@dataclass(frozen=True)
class Task:
    """It runs again only if its `inputs`, their sidecars or its `settings` change, or one of its files is missing."""

    key: str
    inputs: Sequence[Path]
    run: Callable[[Transaction, ProgressCallback], None]
    settings: object = None

    def compute_signature(self) -> str:
        paths = [*self.inputs, *(find_sidecars(self.inputs[0]) if self.inputs else ())]
        states = [(path.name, (state := path.stat()).st_size, state.st_mtime_ns) for path in paths]
        return hash_values(states, self.settings)


@dataclass
class RunReport:
    task_count: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # finished by an earlier run

    def raise_on_failure(self, unit: str = "scenes") -> None:
        if self.failures:
            lines = [f"\n  {key}: {reason}" for key, reason in self.failures.items()][:_MAX_LISTED_FAILURES]
            raise InputError(f"{len(self.failures)} of {self.task_count} {unit} failed:{''.join(lines)}")


def run_tasks(
    output: OutputDirectory, tasks: Sequence[Task], worker_count: int, unit: str, show_progress: bool = True
) -> RunReport:
    """Run the unfinished tasks until `stop_requested`. Every rank gets the whole report and all of `output.results`."""
    own_tasks = tasks[get_rank() :: get_world_size()]
    layout = "{percentage:3.0f}%|{bar}| {n:.1f}/{total} " + unit + " [{elapsed}<{remaining}]"
    is_hidden = not (show_progress and own_tasks) or get_rank() > 0
    with tqdm(total=len(own_tasks), disable=is_hidden, bar_format=layout, mininterval=0.5, delay=1) as bar:
        run_task = partial(_run_task, output, bar, threading.Lock())
        is_serial = min(worker_count, len(own_tasks)) <= 1
        outcomes = list(
            map(run_task, own_tasks)
            if is_serial
            else map_concurrently(run_task, own_tasks, worker_count, len(own_tasks))
        )
    rows = [
        (task.key, *outcome, output.results.get(task.key)) for task, outcome in zip(own_tasks, outcomes, strict=True)
    ]
    by_key = {row[0]: row[1:] for part in gather_objects(rows) for row in part}
    if any(gather_objects(stop_requested.is_set())):
        stop_requested.set()
    report = RunReport(len(tasks))
    for task in tasks:
        was_skipped, failure, result = by_key[task.key]
        report.skipped += [task.key] * was_skipped
        if failure and failure != STOPPED:
            report.failures[task.key] = failure
        if result:
            output.results[task.key] = result
    return report


def _run_task(output: OutputDirectory, bar: Any, bar_lock: threading.Lock, task: Task) -> tuple[bool, str | None]:
    """Whether the task was skipped, and why it failed if it did."""
    remaining = 1.0

    def advance_bar(fraction: float) -> None:
        nonlocal remaining
        remaining -= (fraction := min(fraction, remaining))
        with bar_lock:
            bar.update(min(fraction, bar.total - bar.n))

    def report_progress(fraction: float) -> None:
        if stop_requested.is_set():
            raise CancelledError
        advance_bar(fraction)

    try:
        report_progress(0)
        if output.is_complete(task.key, signature := task.compute_signature()):
            return True, None
        with output.open_transaction(task.key, signature) as transaction:
            task.run(transaction, report_progress)
        failure = transaction.incomplete_reason
    except CancelledError:
        failure = STOPPED
    except Exception as error:  # whatever is wrong with one input, the others are still processed
        failure = describe_error(error) or f"{type(error).__name__}: {error}"
    finally:
        advance_bar(1)
    if failure and failure != STOPPED:
        if task.inputs and not any(path.name in failure for path in task.inputs):
            failure = f"{task.inputs[0]}: {failure}"
        failure += " (its earlier results are kept)" * output.is_complete(task.key)
        if bar.total > 1 and not bar.disable and bar.format_dict["elapsed"] > 1:  # a long job reports at once
            tqdm.write(f"{task.key} failed: {failure}", sys.stderr)
    return False, failure

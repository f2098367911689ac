import itertools
import os
import signal
from pathlib import Path

import pytest

from smalltargets.errors import OutputConflictError
from smalltargets.jobs.output_directory import OutputDirectory, Transaction
from smalltargets.jobs.runner import Task, run_tasks
from smalltargets.jobs.signals import Interrupted, defer_signals


def run_job(directory, inputs, job=None, **options):
    """Copy each input twice, and list them."""

    def create_task(path):
        def copy_input(transaction, _):
            transaction.write(f"first/{path.name}", path.read_bytes())
            transaction.write(f"second/{path.name}", path.read_bytes())
            if path.read_bytes() == b"bad":
                raise ValueError("bad input")
            if path.read_bytes() == b"signal":
                signal.raise_signal(signal.SIGTERM)

        return Task(path.name, [path], copy_input)

    with OutputDirectory(directory, job or {}, ("first", "second", "list"), **options) as output, defer_signals():
        report = run_tasks(output, list(map(create_task, inputs)), 1, "files", show_progress=False)
        with output.open_transaction() as transaction:
            transaction.write("list", " ".join(path.name for path in inputs))
        output.remove_stale_files([path.name for path in inputs])
    return report


class Killed(BaseException):
    pass


def kill_at_write(patch, write_index):
    """From that write on, nothing reaches the disk, not even clean-up. An appended line is cut in half."""
    counter = itertools.count()

    def guard(owner, name):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            if (index := next(counter)) < write_index:
                return original(*args, **kwargs)
            if index == write_index and name == "_append_entry":
                original(*args)
                journal = args[0].path / ".smalltargets.jsonl"
                os.truncate(journal, journal.stat().st_size - 9)
            raise Killed

        patch.setattr(owner, name, call)

    for target in ((Path, "replace"), (Path, "unlink"), (Transaction, "write"), (OutputDirectory, "_append_entry")):
        guard(*target)


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_after_a_kill_at_any_write_files_are_whole_and_a_rerun_gives_the_clean_result(
    tmp_path, write_file, read_contents, monkeypatch, has_earlier_run
):
    run_job(tmp_path / "clean", [write_file("in/a", "new a"), write_file("in/c", "new c")])
    for write_index in itertools.count():
        directory = tmp_path / str(write_index)
        if has_earlier_run:
            run_job(directory, [write_file("in/a", "old"), write_file("in/b", "old")])
        write_file(f"{write_index}/notes", "the user's")
        inputs = [write_file("in/a", "new a"), write_file("in/c", "new c")]
        try:
            with monkeypatch.context() as patch:
                kill_at_write(patch, write_index)
                run_job(directory, inputs)
            break
        except Killed:
            visible = {name: data for name, data in read_contents(directory).items() if ".partial" not in name}
            assert set(visible.values()) <= {b"old", b"new a", b"new c", b"a b", b"a c", b"the user's"}
            assert not has_earlier_run or visible.keys() >= {"first/a", "second/a", "list"}
        run_job(directory, inputs)
        assert read_contents(directory) == read_contents(tmp_path / "clean") | {"notes": b"the user's"}
    assert write_index > 15


def test_a_failure_keeps_the_earlier_result(tmp_path, write_file):
    run_job(out := tmp_path / "out", [write_file("a", "earlier")])
    report = run_job(out, [write_file("a", "bad"), write_file("b", "fine")])
    assert "earlier results are kept" in report.failures["a"] and report.failures.keys() == {"a"}
    assert (out / "first/a").read_text() == "earlier" and (out / "first/b").exists()


def test_a_changed_sidecar_redoes_its_image(tmp_path, write_file):
    inputs = [write_file("a.png", "a"), write_file("b.png", "b")]
    run_job(tmp_path / "out", inputs)
    write_file("a.pgw", "1")
    assert run_job(tmp_path / "out", inputs).skipped == ["b.png"]


def test_another_jobs_files_and_the_users_are_replaced_only_on_request(tmp_path, write_file, read_contents):
    run_job(out := tmp_path / "out", [write_file("a", "a")], {"sources": ["day1"]})
    before = read_contents(out)
    with pytest.raises(OutputConflictError, match="day1"):
        run_job(out, [write_file("b", "b")], {"sources": ["day2"]})
    write_file("out/first/b", "the user's")
    assert (
        "not this job's file"
        in run_job(out, [tmp_path / "a", tmp_path / "b"], {"sources": ["day1", "day2"]}).failures["b"]
    )
    assert read_contents(out) == before | {"first/b": b"the user's", "list": b"a b"}
    run_job(out, [tmp_path / "b"], {"sources": ["day2"]}, overwrite=True)
    assert read_contents(out) == {"first/b": b"b", "second/b": b"b", "list": b"b"}


def test_a_second_process_is_refused(tmp_path, write_file):
    with OutputDirectory(tmp_path / "out", {}), pytest.raises(OutputConflictError, match="another process"):
        run_job(tmp_path / "out", [write_file("a", "a")])
    assert not (tmp_path / "out").exists()


def test_sigterm_finishes_the_running_task_and_starts_no_other(tmp_path, write_file, read_contents):
    with pytest.raises(Interrupted) as interrupt:
        run_job(tmp_path / "out", [write_file("a", "signal"), write_file("b", "b")])
    assert interrupt.value.signal_number == signal.SIGTERM
    assert read_contents(tmp_path / "out").keys() == {"first/a", "second/a", "list"}

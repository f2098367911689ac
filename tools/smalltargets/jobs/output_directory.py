"""An output directory that belongs to one job and one process, and can be resumed after a kill at any write."""

import json
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from smalltargets.distributed import broadcast_object, get_rank
from smalltargets.errors import InputError, OutputConflictError
from smalltargets.files import get_partial_path, name_failed_file, write_text
from smalltargets.jobs.journal import FORMAT, JOURNAL, Entry, read_journal

_LOCK = ".smalltargets.lock"
_SUMMARY = ""  # the key of the files that describe the whole job


class Transaction:
    """Files under temporary names, which replace their targets together when the transaction is committed."""

    def __init__(self, directory: Path, claim_file: Callable[[str], None]) -> None:
        self.directory, self._claim_file = directory, claim_file
        self.is_direct = False  # set to write under the final names, for results that a kill must not lose
        self._tree: Path | None = None
        self.paths: dict[str, Path] = {}
        self.record: dict[str, Any] = {}
        self.incomplete_reason: str | None = None  # set to keep a partial result, which a later run replaces

    def stage(self, name: str) -> Path:
        """The temporary path for the file `name`, with the same suffix."""
        path = self.directory / name
        if self.is_direct:
            self._claim_file(name)
        else:
            path = self.paths[name] = get_partial_path(path)
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, content: bytes | str) -> None:
        with name_failed_file(self.directory / name):
            self.stage(name).write_bytes(content.encode() if isinstance(content, str) else content)

    def stage_tree(self) -> Path:
        """A temporary directory whose files are committed under their relative paths."""
        self._tree = self._tree or get_partial_path(self.directory / f"tree{id(self)}")
        return self._tree

    def collect_paths(self) -> dict[str, Path]:
        if self._tree is None:
            return self.paths
        files = sorted(filter(Path.is_file, self._tree.rglob("*")))
        return self.paths | {path.relative_to(self._tree).as_posix(): path for path in files}

    def discard(self) -> None:
        for path in self.paths.values():
            path.unlink(missing_ok=True)
        if self._tree:
            shutil.rmtree(self._tree, ignore_errors=True)


class OutputDirectory:
    """A context manager. The journal lists each file before it is written, and each result once its files are whole.

    Args:
        path: Created if it does not exist.
        job: What identifies the job, as JSON values. Its `sources`, if any, may grow from run to run.
        outputs: The top-level names that the job writes; None if it needs the whole directory.
        overwrite: Whether the user allows replacing other files of those names.
        remedy: The end of a refusal's message, in the caller's option syntax.

    Raises:
        OutputConflictError: Another process holds the directory, or its files are the user's or another job's.
    """

    def __init__(
        self,
        path: Path,
        job: Mapping[str, object],
        outputs: Sequence[str] | None = None,
        *,
        overwrite: bool = False,
        remedy: str = "choose another directory, or pass --overwrite",
    ) -> None:
        self.path, self._outputs, self._overwrite, self._remedy = path, outputs, overwrite, remedy
        self._header = json.loads(json.dumps({"format": FORMAT, **job, "outputs": outputs}, default=str))
        self._claimed: set[str] = set()
        self.results: dict[str, Entry] = {}
        self._journal_lock = threading.Lock()

    def __enter__(self) -> Self:
        refusal = None
        with ExitStack() as resources:
            try:
                if get_rank() == 0:
                    self._acquire_directory(resources)
            except (InputError, OSError) as error:
                refusal = error
            if refusal := broadcast_object(refusal):
                raise refusal
            if get_rank():
                self._load_journal()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _acquire_directory(self, resources: ExitStack) -> None:
        from filelock import FileLock, Timeout

        if not (self.path / _LOCK).exists():
            self._load_journal()  # a refusal then leaves no lock file
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            resources.enter_context(FileLock(self.path / _LOCK, blocking=False))
        except Timeout:
            raise OutputConflictError(f"another process is writing to {self.path}: wait, or choose another") from None
        self._load_journal()
        patterns = ["**/"] if self._outputs is None else ["", *(f"{name}/**/" for name in self._outputs)]
        for partial in [path for pattern in patterns for path in self.path.glob(f"{pattern}.*.[0-9]*.partial*")]:
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink(missing_ok=True)
        resources.callback(self._remove_if_unused, is_new)
        self._rewrite_journal()

    def _remove_if_unused(self, is_new: bool) -> None:
        """A job that failed before its first file leaves nothing."""
        with suppress(OSError):
            if {path.name for path in self.path.iterdir()} <= {JOURNAL, _LOCK}:
                for name in (JOURNAL, _LOCK):
                    (self.path / name).unlink(missing_ok=True)
                if is_new:
                    self.path.rmdir()

    def _load_journal(self) -> None:
        header, *entries = list(read_journal(self.path)) or [{}]
        if header.get("format", FORMAT) != FORMAT:
            raise OutputConflictError(f"{self.path} was written by a later release: upgrade smalltargets")
        self._claimed = {name for entry in entries for name in entry.get("files", ()) if self._contains_file(name)}
        self.results = {}
        for entry in entries:
            if "job" in entry:
                self.results[entry["job"]] = entry
            elif entry.get("extends") in self.results:
                self.results[entry["extends"]]["files"] += entry["files"]
        if changed_keys := [key for key in self._header if not self._is_same_setting(key, header.get(key))]:
            if self._claimed and header.get("outputs") != self._header["outputs"]:
                raise OutputConflictError(f"{self.path} holds another command's results: choose another directory")
            if self._claimed and not self._overwrite:
                settings = ", ".join(f"{key}={header.get(key)}"[:120] for key in changed_keys[:3])
                raise OutputConflictError(
                    f"{self.path} holds the results of another job, with {settings}: {self._remedy}"
                )
            self.results = {}
        if self._claimed or self._overwrite or not self.path.exists():
            return
        for path in self.path.iterdir():
            is_internal = path.name.lstrip(".").startswith("smalltargets.") or (header and path.name.startswith("."))
            if not is_internal and (self._outputs is None or path.name in self._outputs) and _holds_files(path):
                raise OutputConflictError(f"{self.path} already holds other files, such as {path.name}: {self._remedy}")

    def _is_same_setting(self, key: str, stored: Any) -> bool:
        if key == "sources":
            return set(stored or ()) <= set(self._header[key])
        return stored == self._header[key]

    def _contains_file(self, name: str) -> bool:
        return not Path(name).is_absolute() and ".." not in Path(name).parts and os.path.lexists(self.path / name)

    def _rewrite_journal(self) -> None:
        unlisted = self._claimed.difference(*(result["files"] for result in self.results.values()))
        entries = [self._header, {"files": sorted(unlisted)}, *self.results.values()]
        write_text(self.path / JOURNAL, "\n".join(map(json.dumps, entries)))

    def _append_entry(self, entry: Entry) -> None:
        with self._journal_lock, name_failed_file(self.path / JOURNAL), (self.path / JOURNAL).open("ab") as file:
            file.write(b"\n" + json.dumps(entry).encode())  # starts its own line, whatever a crash left before it

    def claim(self, names: Iterable[str], key: str | None = None, extends: bool = False) -> None:
        """Register files before writing them. With a `key`, they become or extend that task's incomplete result."""
        names = list(names)
        for name in names:
            if name not in self._claimed and not self._overwrite and os.path.lexists(self.path / name):
                raise OutputConflictError(f"{self.path / name} is not this job's file: {self._remedy}")
        self._claimed.update(names)
        if key is None:
            self._append_entry({"files": names})
        elif extends and key in self.results:
            self._append_entry({"files": names, "extends": key})
            self.results[key]["files"] += names
        else:
            self._store_result({"job": key, "signature": None, "files": names, "record": {}})

    def _store_result(self, result: Entry) -> None:
        self._append_entry(result)
        self.results[result["job"]] = result

    def is_complete(self, key: str = _SUMMARY, signature: str | None = None) -> bool:
        """Whether a task finished, with this signature if one is given, and all its files exist."""
        result = self.results.get(key)
        if not result or not result["signature"] or signature not in (None, result["signature"]):
            return False
        return all((self.path / name).is_file() for name in result["files"])

    @contextmanager
    def open_transaction(self, key: str = _SUMMARY, signature: str = "-") -> Iterator[Transaction]:
        """Commit unless the block raises. An incomplete result never replaces a complete one."""
        transaction = Transaction(self.path, lambda name: self.claim([name], key, extends=True))
        try:
            yield transaction
            paths = transaction.collect_paths()
            if transaction.is_direct or (transaction.incomplete_reason and (not paths or self.is_complete(key))):
                return
            self.claim(paths, key)
            for name, partial in paths.items():
                if name not in transaction.paths:
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                partial.replace(self.path / name)
            transaction.paths = {}
            if not transaction.incomplete_reason:
                self._store_result(self.results[key] | {"signature": signature, "record": transaction.record})
        finally:
            transaction.discard()

    def remove_stale_files(self, keys: Collection[str]) -> None:
        """Remove this job's files that are neither its summary nor the result of one of `keys`."""
        kept_keys, root = {*keys, _SUMMARY}, self.path.resolve()
        self.results = {key: result for key, result in self.results.items() if key in kept_keys}
        current = {name for result in self.results.values() for name in result["files"]}
        for name in self._claimed - current:
            if (path := self.path / name).parent.resolve().is_relative_to(root):
                path.unlink(missing_ok=True)
                with suppress(OSError):  # it holds other files
                    path.parent.rmdir()
        self._claimed = current
        self._rewrite_journal()


def _holds_files(path: Path) -> bool:
    """Temporary files and empty directories are all that a job leaves before its first commit."""
    return ".partial" not in path.name and (not path.is_dir() or any(map(_holds_files, path.iterdir())))

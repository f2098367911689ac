"""The errors that a user can correct, and how commands report them."""

import atexit
import gc
import importlib
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from smalltargets.jobs.signals import Interrupted, handle_signals, raise_interrupted

# torch, OpenCV, OpenVINO and ONNX Runtime each raise an error of their own.
_OUT_OF_MEMORY = re.compile(r"(can't|cannot|failed to) allocate|out of memory|bad_alloc", re.IGNORECASE)


class InputError(ValueError):
    """Invalid input. The message names the cause and, where there is one, the remedy."""


class OptionError(InputError):
    """An option or recipe key is unknown, out of range or in conflict with another. Change the named option."""


class UnreadableFileError(InputError):
    """An image, raster or video is damaged, too large or of an unsupported kind. Replace or convert the named file."""


class LabelError(InputError):
    """A label, mask or result file is malformed or ambiguous. Correct the named file and line."""


class DatasetError(InputError):
    """A data set's layout or splits are missing or inconsistent. Add, move or remove the named files."""


class OutputConflictError(InputError):
    """An output directory is in use, or holds files of another job. Choose another directory, or overwrite it."""


class MissingPositionError(InputError):
    """An image has only a part of a georeference. Add the tags or the file that the message names."""


class MissingDependencyError(InputError):
    """An optional library is not installed. The message gives the command that installs it."""


def describe_error(error: Exception) -> str | None:
    """The message for an error that the user can correct, or None for a bug."""
    if isinstance(error, InputError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return "out of memory: use smaller inputs, tiles or batches, or more memory"
    return None


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn invalid input, I/O errors, lack of memory and signals into one line on stderr and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not be UTF-8
    try:
        with handle_signals(raise_interrupted):
            yield
        atexit.register(_skip_final_collections)
    except Exception as error:
        if (reason := describe_error(error)) is None:
            raise
        sys.exit(f"error: {reason}")
    except KeyboardInterrupt as interrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(128 + (interrupt if isinstance(interrupt, Interrupted) else Interrupted()).signal_number)


def _skip_final_collections() -> None:
    """They take a fifth of a short command's time. torch's extensions would report their objects as leaked."""
    if "torch" not in sys.modules:
        gc.freeze()


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependencyError(
            f'{module} is not installed: run  pip install ".[{extra}]"  in a clone of this project'
        ) from error

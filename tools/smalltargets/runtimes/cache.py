"""The caches of checkpoints converted to ONNX, and of graphs compiled for one processor and shape."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from smalltargets.files import write_bytes

log = logging.getLogger(__name__)

_MAX_COMPILED_COUNT = 16
_DIGEST_SIZE = hashlib.sha256().digest_size


def load_converted[Loaded](name: str, convert: Callable[[], bytes], load: Callable[[bytes], Loaded]) -> Loaded:
    """Load the model that the cache holds under `name`, converting it first on a miss."""
    cached = user_cache_path("smalltargets") / name
    with suppress(Exception):  # missing or damaged, it is converted again
        return load(cached.read_bytes())
    converted = convert()
    loaded = load(converted)
    try:
        write_bytes(cached, converted)
    except OSError as error:
        log.warning("the converted model cannot be cached: %s", error)
    return loaded


def read_compiled(key: str) -> bytes | None:
    """None if it is missing or damaged. A runtime would take damaged weights for good ones."""
    with suppress(OSError):
        content = (path := _get_compiled_path(key)).read_bytes()
        if hashlib.sha256(compiled := content[_DIGEST_SIZE:]).digest() == content[:_DIGEST_SIZE]:
            with suppress(OSError):  # a read-only cache still serves
                path.touch()
            return compiled
    return None


def write_compiled(key: str, compiled: bytes) -> None:
    """Store it if possible, and remove the least recently used past a limit: every frame size has its own."""
    with suppress(OSError):
        write_bytes(path := _get_compiled_path(key), hashlib.sha256(compiled).digest() + compiled)
        for old in sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime)[_MAX_COMPILED_COUNT:]:
            old.unlink()


def _get_compiled_path(key: str) -> Path:
    return user_cache_path("smalltargets") / "compiled" / hashlib.sha256(key.encode()).hexdigest()[:24]


def hash_model_files(model: Path) -> str:
    """A digest of a model file, of a model directory, or of an OpenVINO .xml file with its companions."""
    if model.is_dir():
        paths = sorted(filter(Path.is_file, model.rglob("*")))
    else:
        companions = (
            (model.with_suffix(".bin"), model.with_name("metadata.yaml")) if model.suffix.lower() == ".xml" else ()
        )
        paths = [model, *filter(Path.is_file, companions)]
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]

"""The bundled YAML files, and validation of recipes and settings."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smalltargets.errors import OptionError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_PACKAGE_DIR = Path(__file__).resolve().parent

# A wheel carries the repository's cfg/ inside this package; a checkout has it at the top.
CFG_DIR = _PACKAGE_DIR / "cfg" if (_PACKAGE_DIR / "cfg").is_dir() else _PACKAGE_DIR.parents[1] / "cfg"


def validate_settings[Settings: DataclassInstance](
    schema: type[Settings], values: Mapping[str, Any], key_kind: str
) -> Settings:
    """Build a dataclass from users' values, converted to its annotations and checked against their constraints."""
    from pydantic import TypeAdapter, ValidationError

    known_keys = [field.name for field in fields(schema)]
    for key in values.keys() - known_keys:
        suggestion = "".join(f"; did you mean {name}?" for name in get_close_matches(str(key), known_keys, 1))
        raise OptionError(f"there is no {key_kind} {key}{suggestion}")
    try:
        return TypeAdapter(schema).validate_python(dict(values))
    except ValidationError as error:
        first = error.errors()[0]
        setting = "".join(f"{key}={values.get(str(key))}: " for key in first["loc"][:1])
        raise OptionError(setting + first["msg"].removeprefix("Value error, ")) from None

"""Reading users' JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from smalltargets.errors import LabelError
from smalltargets.files import read_text
from smalltargets.formats.rows import MAX_RESULT_BYTES

MALFORMED_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)  # from content of another shape


def read_json(path: Path) -> Any:
    text = read_text(path, limit=MAX_RESULT_BYTES)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise LabelError(f"{path}:{error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise LabelError(f"{path} is not valid JSON: {error}") from error

"""Makes an editable install expose the two top-level packages and nothing else in the checkout."""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Putting the checkout on sys.path would also expose tools, cfg and tests, and the ready-made finders of
# setuptools and editables take longer to import than the 5 ms that we may add to Python's start.
FINDER = """\
import sys
from importlib.machinery import PathFinder


class Checkout:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("gidnet", "ultralytics_aclc"):
            return PathFinder.find_spec(name, [*sys.path, {root!a}])


def install():
    sys.meta_path.insert(0, Checkout)
"""


class EditableHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        self.scratch = tempfile.TemporaryDirectory()
        files = {
            "_smalltargets_checkout.py": FINDER.format(root=self.root),
            "ultralytics_aclc.pth": "import _smalltargets_checkout as c; c.install(); import ultralytics_aclc\n",
            "ultralytics_aclc.start": "_smalltargets_checkout:install\nultralytics_aclc.hook:install\n",
        }
        for name, text in files.items():
            path = Path(self.scratch.name, name)
            path.write_text(text)
            build_data["force_include_editable"][str(path)] = name

"""The import hook that runs `plugin.patch` as Ultralytics loads. Python imports it at every start: keep it light."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from ultralytics_aclc.constants import CHECKPOINT_MODULE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

PATCHED_MODULES = (
    "ultralytics.utils.checks",
    "ultralytics.nn.tasks",
    "ultralytics.engine.trainer",
    "ultralytics.engine.exporter",
    "ultralytics.utils.export.openvino",
)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == CHECKPOINT_MODULE:
            source = os.path.join(os.path.dirname(__file__), "checkpoint_names.py")  # noqa: PTH118, PTH120
            return ModuleSpec(name, SourceFileLoader(name, source), origin=source)
        if name not in PATCHED_MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch_module(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch_module(module: ModuleType) -> None:
    from ultralytics_aclc import plugin

    plugin.patch(module)


def install() -> None:
    """Patch what is already imported, and the rest when it arrives. A second call does nothing."""
    if _Finder in sys.meta_path:
        return
    sys.meta_path.insert(0, _Finder)
    for name in PATCHED_MODULES:
        if name in sys.modules:
            _patch_module(sys.modules[name])

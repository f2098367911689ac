"""One training run of a comparison, which can be killed at any moment and taken up again."""

from pathlib import Path
from typing import Any

import yaml
from ultralytics import YOLO
from ultralytics.utils.torch_utils import strip_optimizer

from smalltargets.files import atomic_path, write_bytes, write_text


def train_or_resume(model_yaml: dict[str, Any], directory: Path, settings: dict[str, Any]) -> Path:
    """Train, resume or do nothing, and return the last epoch's weights: nothing is chosen on the scored split."""
    final, safe_copy, last = directory / "final.pt", directory / "resume.pt", directory / "weights" / "last.pt"
    if final.exists():
        return final
    if safe_copy.exists():
        write_bytes(last, safe_copy.read_bytes())  # at the end of a run, Ultralytics rewrites last.pt in place
        model = YOLO(last)
        finished = model.ckpt["epoch"] + 1 >= model.ckpt["train_args"]["epochs"]
        settings = {"resume": True, "device": settings.get("device")}
    else:
        write_text(directory / "model.yaml", yaml.safe_dump(model_yaml, sort_keys=False, default_flow_style=None))
        model, finished = YOLO(directory / "model.yaml"), False
        settings = {**settings, "project": str(directory.parent), "name": directory.name, "exist_ok": True}
    if not finished:
        model.add_callback("on_model_save", lambda _: write_bytes(safe_copy, last.read_bytes()))
        model.train(**{**settings, "save_dir": str(directory)})
    with atomic_path(final) as partial:
        strip_optimizer(last, str(partial))
    safe_copy.unlink(missing_ok=True)
    return final

"""Checkpoints of earlier releases must keep opening. Add a file for each change of format, and never replace one."""

import shutil
from pathlib import Path

import pytest
import torch
from ultralytics import YOLO


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("checkpoints").iterdir()), ids=lambda file: file.stem)
def test_it_gives_the_outputs_that_it_gave_when_saved(file, tmp_path):
    yolo = YOLO(shutil.copy(file, tmp_path / "old.pt"))
    images = yolo.ckpt["images"].float()
    with torch.no_grad():
        torch.testing.assert_close(yolo.model(images)[0], yolo.ckpt["outputs"], rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(yolo.model.fuse()(images)[0], yolo.ckpt["outputs"], rtol=1e-3, atol=1e-3)

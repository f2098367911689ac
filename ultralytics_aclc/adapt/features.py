"""Teaching a network of another layout, such as aclc-p2.yaml, a pretrained one's features at each stride."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ultralytics_aclc.adapt.crops import generate_batches
from ultralytics_aclc.adapt.distillation import (
    BATCH_SIZE,
    Budget,
    compute_relative_error,
    create_optimizer,
    run_layers,
    take_step,
)
from ultralytics_aclc.adapt.replacement import get_shapes

_LR = 0.006


def distil_features(student: Any, teacher: Any, images: Sequence[Path], imgsz: int, budget: Budget, seed: int) -> None:
    """Train `student` in place, but for its head and for its first layers, which are already `teacher`'s.

    A temporary 1x1 convolution maps each stage's output and each head input to the teacher's width.
    """
    pairs = enumerate(zip(student.model, teacher.model, strict=False))
    first = next((index for index, (new, old) in pairs if get_shapes(new) != get_shapes(old)), len(teacher.model))
    if first >= len(student.model) - 1:  # only the head differs
        return
    device, channels = next(student.parameters()).device, teacher.yaml.get("channels", 3)
    for model in (student, teacher):
        model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    probe = torch.zeros(1, channels, 64, 64, device=device)
    own, other = (run_layers(model, [probe], len(model.model) - 1)[1:] for model in (student, teacher))
    targets = {  # by the student's layer, the teacher's whose stride is nearest
        index: min(candidates, key=lambda candidate: abs(other[candidate].shape[-1] - own[index].shape[-1]))
        for indices, candidates in zip(_list_levels(student, own), _list_levels(teacher, other), strict=True)
        for index in indices
        if index >= first
    }
    projections = {
        index: nn.Conv2d(own[index].shape[1], other[targets[index]].shape[1], 1).to(device) for index in targets
    }
    trained = nn.ModuleList([*student.model[first:-1], *projections.values()]).train().requires_grad_(True)
    optimizer = create_optimizer([trained], {})
    with closing(generate_batches(images, imgsz, channels, BATCH_SIZE, seed)) as batches:
        for rate, batch in zip(budget.iterate_rates("features"), batches, strict=False):
            expected = run_layers(teacher, [batch.to(device)], len(teacher.model) - 1)
            actual = run_layers(student, expected[: first + 1], len(student.model) - 1)
            errors = [
                compute_relative_error(_project(projection, actual[index + 1], target), target)
                for index, projection in projections.items()
                for target in [expected[targets[index] + 1]]
            ]
            torch.stack(errors).sum().backward()
            take_step(optimizer, _LR * rate)
    student.requires_grad_(True).to(memory_format=torch.contiguous_format)


def _list_levels(model: Any, outputs: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    """The backbone's last layer at each stride, and the layers that the head reads."""
    stages = {output.shape[-1]: index for index, output in enumerate(outputs[: len(model.yaml["backbone"])])}
    return list(stages.values()), [index % len(outputs) for index in model.model[-1].f]


def _project(projection: nn.Conv2d, features: Tensor, target: Tensor) -> Tensor:
    if features.shape[2:] != target.shape[2:]:
        features = F.interpolate(features, target.shape[2:], mode="bilinear")
    return projection(features)

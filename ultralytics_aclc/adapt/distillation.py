"""Teaching a model with our layers to answer as a stock one does: each new layer alone, then end to end."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from smalltargets.errors import InputError
from ultralytics_aclc.adapt.crops import generate_batches
from ultralytics_aclc.adapt.gains import fold_gains
from ultralytics_aclc.adapt.replacement import initialise_layer, measure_norms

BATCH_SIZE = 4
_CACHE_BYTES, _MAX_CACHED_BATCHES, _CALIBRATION_BATCHES = 1 << 30, 32, 6
_LAYER_FRACTION = 0.2  # of the time
_LAYER_LR, _NETWORK_LR, _WARMUP = 0.006, 0.001, 0.03


@dataclass(frozen=True)
class Budget:
    """Each phase ends after `steps`, or with its part of `seconds` if that comes first."""

    steps: int
    seconds: float = math.inf

    def iterate_rates(self, description: str) -> Iterator[float]:
        """The learning rate's factor for each step."""
        start = time.monotonic()
        with tqdm(
            desc=description, total=1, bar_format="{desc} {percentage:3.0f}% {elapsed}<{remaining}", disable=None
        ) as bar:
            for step in count():
                if (fraction := max(step / self.steps, (time.monotonic() - start) / self.seconds)) >= 1:
                    return
                bar.update(fraction - bar.n)
                yield min((fraction + 0.003) / _WARMUP, 1) * (1 + math.cos(math.pi * fraction)) / 2


def distil_model(
    student: Any,
    teacher: Any,
    indices: Sequence[int],
    images: Sequence[Path],
    imgsz: int,
    budget: Budget,
    seed: int = 0,
) -> None:
    """Train `student`, whose layers at `indices` replace `teacher`'s and whose others are its copies, in place."""
    deadline, device = time.monotonic() + budget.seconds, next(student.parameters()).device
    for model in (student, teacher):
        model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    with closing(generate_batches(images, imgsz, teacher.yaml.get("channels", 3), BATCH_SIZE, seed)) as host_batches:
        batches = (batch.to(device) for batch in host_batches)
        layer_budget = Budget(budget.steps, budget.seconds * _LAYER_FRACTION)
        gains = _fit_layers(student, teacher, indices, batches, layer_budget)
        _fit_network(student, teacher, gains, batches, Budget(budget.steps, max(deadline - time.monotonic(), 1e-9)))
        sample = torch.cat(list(islice(batches, _CALIBRATION_BATCHES)))
    if not all(parameter.isfinite().all() for parameter in student.parameters()):
        raise InputError("the distillation diverged: check that the images suit the model")
    fold_gains(student, gains, sample[:1])
    # Fine-tuning normalises by each batch, so stale statistics would change the function at its first step.
    norms = [module for module in student.model[indices[0] : -1].modules() if isinstance(module, nn.BatchNorm2d)]
    measure_norms(student, norms, sample, keeps_function=True)
    student.requires_grad_(True).to(memory_format=torch.contiguous_format)


def run_layers(model: Any, outputs: list[Any], stop: int, gains: dict[int, Tensor] | None = None) -> list[Any]:
    """Extend `outputs`, the image and then each layer's output, up to the layer `stop`."""
    outputs = list(outputs)
    for layer in model.model[len(outputs) - 1 : stop]:
        sources = [layer.f] if isinstance(layer.f, int) else layer.f
        inputs = [outputs[source if source < 0 else source + 1] for source in sources]
        output = layer(inputs[0] if isinstance(layer.f, int) else inputs)
        outputs.append(output * gains[layer.i] if gains and layer.i in gains else output)
    return outputs


def _fit_layers(
    student: Any, teacher: Any, indices: Sequence[int], batches: Iterator[Tensor], budget: Budget
) -> dict[int, Tensor]:
    """Fit each new layer to the teacher's cached input and output. Returns the gains that their outputs need."""
    cache: list[dict[int, tuple[Tensor, Tensor]]] = []
    for batch in islice(batches, min(_MAX_CACHED_BATCHES, budget.steps)):
        outputs = run_layers(teacher, [batch], indices[-1] + 1)
        sources = {index: teacher.model[index].f for index in indices}
        cache.append(
            {i: (outputs[i + 1 + f if f < 0 else f + 1].half(), outputs[i + 1].half()) for i, f in sources.items()}
        )
        if len(cache) * sum(tensor.nbytes for pair in cache[0].values() for tensor in pair) > _CACHE_BYTES:
            break
    gains = {}
    for index in indices:
        inputs, targets = (
            torch.cat([each[index][side] for each in cache[:_CALIBRATION_BATCHES]]).float() for side in (0, 1)
        )
        initialise_layer(layer := student.model[index], teacher.model[index], inputs)
        output = layer(inputs)
        gain = ((output * targets).sum() / output.square().sum().clamp(min=1e-12)).item()
        gains[index] = torch.full((1, targets.shape[1], 1, 1), gain, device=inputs.device, requires_grad=True)
        layer.requires_grad_(True)
    optimizer = create_optimizer([student.model[index] for index in indices], gains)
    for step, rate in enumerate(budget.iterate_rates("each new layer")):
        for index, (inputs, targets) in cache[step % len(cache)].items():
            compute_relative_error(student.model[index](inputs.float()) * gains[index], targets.float()).backward()
        take_step(optimizer, _LAYER_LR * rate)
    return gains


def _fit_network(
    student: Any, teacher: Any, gains: dict[int, Tensor], batches: Iterator[Tensor], budget: Budget
) -> None:
    first, layer_count = min(gains), len(student.model)
    compared = [index for index in student.save if first < index < layer_count - 1]  # what later layers read again
    optimizer = create_optimizer([student.model[first:-1].requires_grad_(True)], gains)
    for rate, batch in zip(budget.iterate_rates("end to end"), batches, strict=False):
        expected = run_layers(teacher, [batch], layer_count)
        actual = run_layers(student, expected[: first + 1], layer_count, gains)
        loss = sum(compute_relative_error(actual[index + 1], expected[index + 1]) for index in compared)
        (loss + _compute_head_loss(actual[-1][1], expected[-1][1], teacher.model[-1].reg_max)).backward()
        take_step(optimizer, _NETWORK_LR * rate)


def create_optimizer(modules: Sequence[nn.Module], gains: dict[int, Tensor]) -> torch.optim.Optimizer:
    parameters = [*(parameter for module in modules for parameter in module.parameters()), *gains.values()]
    return torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)


def take_step(optimizer: torch.optim.Optimizer, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


def compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    return F.mse_loss(actual, expected) / expected.var().clamp(min=1e-6)


def _compute_head_loss(actual: dict[str, Any], expected: dict[str, Any], bin_count: int) -> Tensor:
    """Class probabilities everywhere, and boxes where the teacher is confident."""
    if "one2many" in expected:
        return torch.stack([_compute_head_loss(actual[key], expected[key], bin_count) for key in expected]).mean()
    probabilities = expected["scores"].sigmoid()
    weights = probabilities.amax(1, keepdim=True)
    total = F.binary_cross_entropy_with_logits(actual["scores"], probabilities, reduction="sum")
    if bin_count > 1:
        logs = [each["boxes"].unflatten(1, (4, bin_count)).log_softmax(2) for each in (actual, expected)]
        total += (F.kl_div(logs[0], logs[1], reduction="none", log_target=True).sum(2) * weights).sum() / 4
    else:
        total += (F.smooth_l1_loss(actual["boxes"], expected["boxes"], reduction="none", beta=0.2) * weights).sum() / 4
    if "angle" in expected:
        total += ((actual["angle"] - expected["angle"]).abs() * weights).sum()
    return total / weights.sum().clamp(min=BATCH_SIZE)

"""Which layers ACLC replaces, and their first weights."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import C2f, Conv

from smalltargets.errors import InputError
from ultralytics_aclc.constants import TILING_ATTRIBUTE
from ultralytics_aclc.layers import CAFGM, CEM, LCM
from ultralytics_aclc.options import get_rows, has_aclc_layers

_LCM_INDICES = (3, 5)  # the convolutions that lead to strides 8 and 16
_INNER_CIOU_RATIO = 1.15
_LINEAR_BIAS = 2.0  # SiLU is nearly linear around it
_RIDGE = 1e-4


def convert_config(config: dict[str, Any], is_oriented: bool) -> dict[str, Any]:
    """A stock model YAML with LCM in its backbone and CAF-GM in its neck, where aclc.yaml has them."""
    config = deepcopy(config)
    blocks = [row for row in config["head"] if row[2] in ("C2f", "C3k2")]
    if has_aclc_layers(config) or not blocks or any(get_rows(config)[index][2] != "Conv" for index in _LCM_INDICES):
        raise InputError("the model must be a stock YOLOv8, YOLO11 or YOLO26, without ACLC's layers")
    config["light_head"] = any(row[2] == "C3k2" for row in get_rows(config))
    for index in _LCM_INDICES:
        config["backbone"][index][2:] = "LCM", config["backbone"][index][3][:3]
    for row in blocks:
        row[2:] = "CAFGM", row[3][:1]
    return config if is_oriented else config | {"inner_ciou": _INNER_CIOU_RATIO}


def create_student(teacher: Any, config: dict[str, Any]) -> Any:
    """A model of `config` with the teacher's classes, and its weights wherever their shapes agree."""
    config = config | {"nc": teacher.model[-1].nc}
    student = type(teacher)(config, ch=teacher.yaml.get("channels", 3), verbose=False)
    shapes = get_shapes(student)
    student.load_state_dict({k: v for k, v in teacher.state_dict().items() if shapes.get(k) == v.shape}, strict=False)
    vars(student).update({key: value for key, value in vars(teacher).items() if key in ("names", TILING_ATTRIBUTE)})
    return student.to(next(teacher.parameters()).device)


def find_replaced_layers(student: Any, teacher: Any) -> list[int]:
    """The indices where `student` has one of our layers for a stock one; none if the models differ in any other way."""
    if len(student.model) != len(teacher.model):
        return []
    indices = []
    for index, (new, old) in enumerate(zip(student.model, teacher.model, strict=True)):
        if isinstance(new, LCM) and type(old) is Conv:
            indices.append(index)
            convs = [module for module in new.conv.modules() if isinstance(module, nn.Conv2d)]
            fits = (convs[-1].out_channels, convs[0].in_channels, *convs[0].kernel_size) == old.conv.weight.shape
        elif isinstance(new, CAFGM) and isinstance(old, C2f):
            indices.append(index)
            fits = get_shapes(new.cv1) == get_shapes(old.cv1) and new.cv2.conv.out_channels == old.cv2.conv.out_channels
        else:
            fits = type(new) is type(old) and get_shapes(new) == get_shapes(old)
        if not fits or new.f != old.f:
            return []
    return indices


@torch.no_grad()
def initialise_layer(new: Any, old: Any, inputs: Tensor) -> None:
    """Copy what fits, and solve the last convolution by least squares. Every gate starts as a constant."""
    for module in new.modules():
        if isinstance(module, CEM):
            for last in (module.shared[-1], module.excite[-1], module.spatial):
                nn.init.zeros_(last.get_parameter("weight"))
    if type(getattr(new, "conv", None)) is Conv:
        new.conv.load_state_dict(old.state_dict())
        return
    if not hasattr(new, "cv2"):
        depthwise, projection, old_projection = new.conv[0], new.conv[1], old
        # The best single kernel for each input channel: the first singular vector of all its kernels.
        kernels = old.conv.weight * (old.bn.weight / (old.bn.running_var + old.bn.eps).sqrt())[:, None, None, None]
        directions = torch.linalg.svd(kernels.transpose(0, 1).flatten(2), full_matrices=False).Vh[:, 0]
        depthwise.conv.weight.copy_(directions.view(depthwise.conv.weight.shape))
        depthwise.bn.bias.fill_(_LINEAR_BIAS)
        fresh = depthwise
    else:
        projection, old_projection, fresh = new.cv2, old.cv2, new.m
        new.cv1.load_state_dict(old.cv1.state_dict())
    measure_norms(new, [norm for norm in fresh.modules() if isinstance(norm, nn.BatchNorm2d)], inputs, False)
    features, targets = _capture(new, projection.conv, inputs)[0], _capture(old, old_projection.bn, inputs)[1]
    _solve_projection(projection, features, targets)
    measure_norms(new, [projection.bn], inputs, True)


@torch.no_grad()
def measure_norms(model: nn.Module, norms: list[nn.BatchNorm2d], inputs: Tensor, keeps_function: bool) -> None:
    """Set the norms' statistics to those of `inputs`, which is what training will normalise by."""

    def update_statistics(norm: Any, arguments: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(arguments[0], (0, 2, 3))
        if keeps_function:
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias += gain * (mean - norm.running_mean)
            norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    hooks = [norm.register_forward_pre_hook(update_statistics) for norm in norms]
    model(inputs)
    for hook in hooks:
        hook.remove()


def get_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in module.state_dict().items()}


def _capture(layer: nn.Module, part: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The input and output of `part` while `layer` runs. An in-place activation follows, so the output is copied."""
    captured = []
    with part.register_forward_hook(lambda _, arguments, output: captured.append((arguments[0], output.clone()))):
        layer(inputs)
    return captured[0]


def _solve_projection(projection: Conv, features: Tensor, targets: Tensor) -> None:
    x, y = (each.movedim(1, -1).flatten(0, 2) for each in (features, targets))
    centred = x - x.mean(0)
    gram = (centred.T @ centred).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
    weight = torch.linalg.solve(gram, (centred.T @ y).double()).T.float()
    scales = weight.norm(dim=1).clamp(min=1e-6)  # rows of unit norm suit one learning rate
    norm: Any = projection.bn
    projection.conv.weight.copy_((weight / scales[:, None])[..., None, None])
    norm.reset_running_stats()
    norm.weight.copy_(scales * (1 + norm.eps) ** 0.5)
    norm.bias.copy_(y.mean(0) - weight @ x.mean(0))

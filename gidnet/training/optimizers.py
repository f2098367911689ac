"""The optimisers that a recipe can name, and their state as arrays."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gidnet.training.recipe import Recipe

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class ConvMuon(Optimizer):
    """Muon (Jordan et al., 2024): momentum, orthogonalised per layer.

    torch's own takes only matrices and cannot run inside a CUDA graph.
    """

    def __init__(self, weights: list[nn.Parameter], lr: Tensor, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in group["params"]:
            by_shape.setdefault(weight.shape, []).append(weight)
        for weights in by_shape.values():
            gradients = torch.stack([weight.grad for weight in weights if weight.grad is not None])
            state = self.state[weights[0]]  # layers of one shape are stacked and share an entry
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - group["momentum"])
            update = self._orthogonalise(gradients.lerp_(momentum, group["momentum"]).flatten(2))
            # Scaled to the size of an AdamW step, so that one rate serves both.
            update = update.float() * (group["lr"] * 0.2 * max(update.shape[1:]) ** 0.5)
            decay = 1 - group["lr"] * group["weight_decay"]
            for weight, change in zip(weights, update, strict=True):
                weight.mul_(decay).sub_(change.view(weight.shape))

    def _orthogonalise(self, matrices: Tensor) -> Tensor:
        a, b, c = _NEWTON_SCHULZ
        x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(self.dtype)
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x


def build_optimizers(model: nn.Module, recipe: Recipe, lr: Tensor, dtype: torch.dtype) -> list[Optimizer]:
    """All share the tensor `lr`, so that a captured CUDA graph follows the schedule."""
    parameters = list(model.parameters())
    if recipe.optimizer == "adagrad":
        return [torch.optim.Adagrad(parameters, lr, weight_decay=recipe.weight_decay, foreach=True)]
    dense = [p for p in parameters if p.ndim == 4 and min(p.shape[:2]) >= 16]
    others = [p for p in parameters if all(p is not weight for weight in dense)]
    groups = [{"params": others, "weight_decay": 0.0}]
    muon: list[Optimizer] = []
    if recipe.optimizer == "muon" and dense:
        muon = [ConvMuon(dense, lr, recipe.weight_decay, torch.float32 if dtype == torch.float16 else dtype)]
    else:
        groups.append({"params": dense, "weight_decay": recipe.weight_decay})
    return [torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), fused=True, capturable=lr.is_cuda), *muon]


def get_optimizer_arrays(optimizers: list[Optimizer]) -> dict[str, np.ndarray]:
    return {
        f"optimizer.{number}.{index}.{key}": value.cpu().numpy()
        for number, optimizer in enumerate(optimizers)
        for index, state in optimizer.state_dict()["state"].items()
        for key, value in state.items()
    }


def restore_optimizers(optimizers: list[Optimizer], arrays: dict[str, np.ndarray]) -> None:
    for number, optimizer in enumerate(optimizers):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for name, array in arrays.items():
            if name.startswith(f"optimizer.{number}."):
                index, key = name.split(".")[2:]
                parameter, value = parameters[int(index)], torch.from_numpy(array)
                if value.shape == parameter.shape:  # fused kernels need the parameter's own memory layout
                    value = torch.empty_like(parameter).copy_(value)
                elif not isinstance(optimizer, torch.optim.Adagrad):  # whose step count stays on the host
                    value = value.to(parameter.device)
                optimizer.state[parameter][key] = value

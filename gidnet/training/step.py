"""One optimisation step on the tuned path: channels-last, reduced precision and, on a GPU, a CUDA graph."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gidnet.training.crops import Batch
from gidnet.training.objective import compute_loss
from gidnet.training.optimizers import build_optimizers
from gidnet.training.recipe import Recipe
from smalltargets.runtimes.cuda_graph import capture_graph

_EAGER_STEPS = 3  # these tune kernels and create optimiser state, which a graph cannot


class Step:
    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        compiled: bool = False,
        source_count: int = 1,
    ) -> None:
        self.recipe, self.device, self.dtype, self.source_count = recipe, device, dtype, source_count
        self.network = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        distributed = torch.distributed.is_initialized()
        if distributed:
            self.network = DistributedDataParallel(model)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        # torch.compile compiles again inside a capture, which aborts it.
        self.graphed = device.type == "cuda" and not (distributed or compiled or self.scaler.is_enabled())
        # Adagrad reads its rate on the host, so it steps after the graph and not inside it.
        self.capturable = self.graphed and recipe.optimizer != "adagrad"
        self.lr = torch.tensor(float(recipe.lr), device="cpu" if recipe.optimizer == "adagrad" else device)
        self.optimizers = build_optimizers(model, recipe, self.lr, dtype)
        self.loss = torch.compile(self._compute_loss, dynamic=False) if compiled else self._compute_loss
        self._seen: Counter[object] = Counter()
        self._graph: tuple[object, Callable[..., Tensor]] | None = None
        torch.backends.cudnn.benchmark = True

    def __call__(self, batch: Batch, lr: float, plain_iou: bool = False) -> Tensor:
        """Train on a batch. The loss stays on the device, since reading it would stall a GPU."""
        self.lr.fill_(lr)
        kind = (batch.images.shape, plain_iou)
        self._seen[kind] += 1
        if self.graphed and self._seen[kind] > _EAGER_STEPS:
            if self._graph is None or self._graph[0] != kind:
                self._graph = (
                    kind,
                    capture_graph(lambda *parts: self._run_step(Batch(*parts), plain_iou), *self._upload_batch(batch)),
                )
            loss = self._graph[1](*batch)
        else:
            self._graph = None  # an eager step replaces the gradient tensors that a graph writes to
            loss = self._run_step(self._upload_batch(batch), plain_iou)
        if not self.capturable:
            self._update_weights()
        return loss

    def _upload_batch(self, batch: Batch) -> Batch:
        return Batch(*(part.to(self.device, non_blocking=True) for part in batch))

    def _compute_loss(self, batch: Batch, plain_iou: bool) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            logits = self.network(batch.images)
        weights = {"image_iou": 1.0} if plain_iou else self.recipe.loss
        return compute_loss(logits, batch, weights, self.recipe.confidence_loss, self.source_count)

    def _run_step(self, batch: Batch, plain_iou: bool) -> Tensor:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss = self.loss(batch, plain_iou)
        self.scaler.scale(loss).backward()
        if self.capturable:
            self._update_weights()
        return loss.detach()

    def _update_weights(self) -> None:
        if self.recipe.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.clip)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

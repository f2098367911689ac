"""The stream of training batches: sampled on the GPU where the frames fit there, and otherwise by a data loader."""

import multiprocessing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from gidnet.training.augment_file import AlbumentationsFile
from gidnet.training.crops import Batch, CropSampler
from gidnet.training.data import TrainingData
from gidnet.training.run import Machine, Run
from smalltargets.runtimes.cuda_graph import capture_graph

_BYTES_PER_PIXEL = 3


class BatchRequest(NamedTuple):
    step: int
    size: int
    settled: bool


@dataclass
class CropBatches:
    """On a CPU a batch depends only on the seed, the rank and the request, so a resumed run sees the same data."""

    data: TrainingData
    run: Run
    rank: int = 0

    def __getitem__(self, request: BatchRequest) -> Batch:
        torch.default_generator.manual_seed(seed := self.derive_seed(request.step))
        batch = self._sampler.sample_batch(request.size, request.settled)
        if self._augment:
            for index, (image, labels) in enumerate(zip(batch.images.numpy(), batch.labels.numpy(), strict=True)):
                image[0], labels[0] = self._augment(image[0], labels[0], (seed + index) % 2**31)
        return batch

    def derive_seed(self, step: int) -> int:
        return int(np.random.SeedSequence((self.run.seed, self.rank, step)).generate_state(1)[0])

    def create_sampler(self, device: torch.device) -> CropSampler:
        data = self.data
        return CropSampler(data.train, data.source_weights, data.source_has_masks, self.run.recipe, device)

    # Both are created on first use, so that a worker maps the frames itself and is sent no copy.
    @cached_property
    def _sampler(self) -> CropSampler:
        return self.create_sampler(torch.device("cpu"))

    @cached_property
    def _augment(self) -> AlbumentationsFile | None:
        return AlbumentationsFile(Path(self.run.augment)) if self.run.augment else None


def iterate_batches(batches: CropBatches, requests: Iterable[BatchRequest], machine: Machine) -> Iterable[Batch]:
    on_gpu = machine.device.type == "cuda"
    if on_gpu and not batches.run.augment:
        free_bytes, _ = torch.cuda.mem_get_info(machine.device)
        if batches.data.train.pixel_count * _BYTES_PER_PIXEL < free_bytes / 2:
            return _sample_on_gpu(batches, requests, machine.device)
    dataset: Any = batches
    context = multiprocessing.get_context("forkserver") if machine.workers else None
    return DataLoader(
        dataset, None, sampler=requests, num_workers=machine.workers, pin_memory=on_gpu, multiprocessing_context=context
    )


def _sample_on_gpu(batches: CropBatches, requests: Iterable[BatchRequest], device: torch.device) -> Iterator[Batch]:
    sampler = batches.create_sampler(device)
    stage = None
    for request in requests:
        if stage != (stage := (request.size, request.settled)):
            torch.cuda.manual_seed(batches.derive_seed(request.step))
            sampler.sample_batch(*stage)  # a capture needs an earlier call
            sample_batch = capture_graph(partial(sampler.sample_batch, *stage))
        yield sample_batch()

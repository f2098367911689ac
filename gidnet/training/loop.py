"""The training loop."""

import itertools
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import torch
from tqdm import tqdm

from gidnet.checkpoint import Header, is_shipped, load_checkpoint, save_checkpoint
from gidnet.nn.network import GIDNet
from gidnet.nn.state import get_model_arrays, load_model
from gidnet.scoring.metrics import format_metrics
from gidnet.training.batches import BatchRequest, CropBatches, iterate_batches
from gidnet.training.crops import Batch
from gidnet.training.data import load_training_data
from gidnet.training.optimizers import get_optimizer_arrays, restore_optimizers
from gidnet.training.progress import Progress, Schedule
from gidnet.training.report import HEADLINE_METRICS, write_history, write_plots
from gidnet.training.run import LAST, MODEL, Machine, Run
from gidnet.training.step import Step
from gidnet.training.validation import validate_model
from smalltargets.distributed import broadcast_object, gather_objects, get_rank, get_world_size
from smalltargets.errors import InputError
from smalltargets.jobs.signals import defer_signals, stop_requested

log = logging.getLogger(__name__)

_SAVE_SECONDS = 30


class Trainer:
    def __init__(self, run: Run, out: Path, machine: Machine, resume: bool = False) -> None:
        self.run, self.out, self.machine = run, out, machine
        self.started = time.monotonic()
        recipe = run.recipe
        torch.manual_seed(run.seed)
        if start := out / LAST if resume else run.weights:
            self.model, self.header = load_model(start)
        else:
            self.model, self.header = GIDNet(recipe.get_architecture()), Header(recipe.get_architecture())
        for module in self.model.modules():
            module.training = not (recipe.freeze_norms and isinstance(module, torch.nn.BatchNorm2d))

        cv2.setNumThreads(0)  # frames are read in parallel already, and idle threads would spin against torch's
        memory_bytes = 0 if machine.workers else machine.memory_gb * 2**30  # workers share a mapped file
        self.data = load_training_data(run, self.header.stretch, memory_bytes)
        self.header = replace(self.header, polarity="black-hot" if self.data.is_black_hot else "white-hot")
        earlier_digests = [] if not start or is_shipped(start) else self.header.clip_digests
        if earlier_digests is not None:
            self.header = replace(self.header, clip_digests=sorted(self.data.clip_digests.union(earlier_digests)))
        source_count = len(self.data.source_weights)
        self.step = Step(self.model, recipe, machine.device, machine.dtype, machine.compiled, source_count)
        self.progress = Progress(**self.header.training["progress"]) if resume else Progress()
        if resume:
            restore_optimizers(self.step.optimizers, load_checkpoint(out / LAST)[1])
        self.started -= self.progress.seconds

        step_pixels = recipe.batch * recipe.crops[-1] ** 2 * get_world_size()
        self.schedule = Schedule(run, self.progress, math.ceil(self.data.epoch_pixel_count / step_pixels))
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        log.info(
            "%.2f M parameters, %d validation frames, %s in %s, %d steps an epoch",
            *(parameter_count / 1e6, sum(gather_objects(len(self.data.val)))),
            *(machine.device, machine.dtype, self.schedule.epoch_steps),
        )

    def train(self) -> None:
        recipe, progress, schedule = self.run.recipe, self.progress, self.schedule
        if not progress.step:
            progress.seconds = progress.setup_seconds = broadcast_object(time.monotonic() - self.started)
        fraction = schedule.get_fraction(progress.step)
        if fraction >= 1:
            if not progress.step:
                raise InputError(
                    f"data loading took {progress.seconds:.0f} s, exceeding --minutes {self.run.minutes:g}; "
                    "no training step ran"
                )
            self._save_checkpoint()  # an I/O error may have cut the last save short
            return
        loss_sum = torch.tensor(progress.loss_sum, dtype=torch.float64, device=self.machine.device)
        saved_at, validation_count = progress.seconds, int(fraction * recipe.validations)
        layout = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}"
        with (
            defer_signals(),
            tqdm(total=1, initial=fraction, bar_format=layout, mininterval=1, disable=get_rank() > 0) as bar,
        ):
            for batch in self._iterate_batches():
                lr = schedule.get_learning_rate(fraction)
                loss_sum += self.step(batch, lr, progress.step < recipe.plain_iou_epochs * schedule.epoch_steps)
                progress.step += 1
                progress.loss_steps += 1
                states = gather_objects((time.monotonic() - self.started, stop_requested.is_set()))
                progress.seconds, stops = states[0][0], any(is_set for _, is_set in states)
                if progress.step == 1:
                    progress.setup_seconds = progress.seconds
                fraction = schedule.get_fraction(progress.step)
                bar.update(min(fraction, 1) - bar.n)
                epoch_ends = progress.step % schedule.epoch_steps == 0 or fraction >= 1
                validates = epoch_ends and int(fraction * recipe.validations) > validation_count
                saves = stops or validates or progress.seconds - saved_at > _SAVE_SECONDS
                if epoch_ends or saves:
                    progress.loss_sum = self._reduce_finite_loss(loss_sum.item())
                if epoch_ends:
                    bar.set_description_str(self._end_epoch(lr, validates, is_last=fraction >= 1), refresh=False)
                    loss_sum.zero_()
                if validates:
                    validation_count = int(fraction * recipe.validations)
                if saves:
                    self._save_checkpoint()
                    saved_at = progress.seconds
                if stops:
                    stop_requested.set()
                if stops or fraction >= 1:
                    break

    def _iterate_batches(self) -> Iterable[Batch]:
        requests = (
            BatchRequest(step, *self.run.recipe.get_stage(self.schedule.get_fraction(step)))
            for step in itertools.count(self.progress.step)
        )
        return iterate_batches(CropBatches(self.data, self.run, get_rank()), requests, self.machine)

    def _reduce_finite_loss(self, loss_sum: float) -> float:
        mean = sum(gather_objects(loss_sum)) / get_world_size()
        if not math.isfinite(mean):
            raise InputError(f"the loss is not finite at step {self.progress.step} and was not saved: lower the lr")
        return mean

    def _end_epoch(self, lr: float, validates: bool, is_last: bool) -> str:
        progress = self.progress
        epoch, loss = math.ceil(progress.step / self.schedule.epoch_steps), progress.loss_sum / progress.loss_steps
        progress.history.append(
            {"epoch": epoch, "step": progress.step, "seconds": progress.seconds, "lr": lr, "loss": loss}
        )
        progress.loss_sum, progress.loss_steps = 0.0, 0
        if validates:
            validation = validate_model(self.model, self.header, self.data)
            progress.history[-1] |= validation.metrics
            if is_last:
                self.header = replace(self.header, calibration=validation.calibration)
            if get_rank() == 0:
                write_plots(self.out, progress.history, validation.samples)
        metrics = {key: row[key] for row in progress.history for key in HEADLINE_METRICS if key in row}
        return f"epoch {epoch}  loss {loss:.3f}  {format_metrics(metrics)}"

    def _save_checkpoint(self) -> None:
        """The checkpoint goes first, so that whatever an I/O error leaves in the directory can be resumed."""
        if get_rank() > 0:
            return
        weights = get_model_arrays(self.model)
        header = replace(self.header, training={"run": asdict(self.run), "progress": asdict(self.progress)})
        save_checkpoint(self.out / LAST, header, weights | get_optimizer_arrays(self.step.optimizers))
        save_checkpoint(self.out / MODEL, replace(self.header, training={}), weights)
        write_history(self.out, self.progress.history)

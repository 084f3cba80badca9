"""The one training loop, for text and images, in one process or several."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from accelerate import Accelerator
from hf_dropaut.batches import eval_mode
from hf_dropaut.errors import TrainingStoppedError
from hf_dropaut.inference import drop_rates
from hf_dropaut.layers import LevelDropout, all_layers, named_layers
from hf_dropaut.layers.kinds import ELEMENT
from hf_dropaut.sites.finding import lora_sites
from hf_dropaut.sites.temporary import TemporarySites
from hf_dropaut.steering import Controller, Reading

from ..data.batching import Batch, load_batches, shuffled_batches, spread_batch
from .checkpoints import Checkpoints, Progress
from .interrupts import StopRequest, deferred_signals
from .metrics import score
from .optimizers import build_optimizer, build_schedule
from .settings import LoopSettings, OptimizerSettings
from .setup import Data

_RATE_RECORDS = 40  # points on the plot of rates over time
_RATE_PROBE = 2  # examples that each point is measured on
_ORDER, _HELD_OUT = 10, 11  # random streams


class TrainingLoop:
    """Without `checkpoints` nothing is saved, and a signal stops the run at once.

    With `replay`, the progress of an earlier run, it trains for the epochs that run chose and repeats its steering.
    It then reads no validation data, and keeps the last weights.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: Any,
        data: Data,
        settings: LoopSettings,
        optimizing: OptimizerSettings,
        checkpoints: Checkpoints | None = None,
        replay: Progress | None = None,
    ) -> None:
        self.accelerator, self.data, self.settings, self.checkpoints = accelerator, data, settings, checkpoints
        self.parts = accelerator.num_processes * settings.gradient_accumulation_steps
        self.batch_size = settings.per_device_train_batch_size * self.parts
        self.steps_per_epoch = math.ceil(len(data.train.labels) / self.batch_size)
        self.total_steps = settings.max_steps or math.ceil(settings.num_train_epochs * self.steps_per_epoch)
        self.last_step, self.validates, readings = self.total_steps, replay is None, None
        if settings.strength is not None:
            readings = [Reading(0, math.nan, math.nan, strength=settings.strength)]
        if replay and replay.best:
            steps = replay.best["epoch"] * self.steps_per_epoch
            self.last_step, stretch = min(self.last_step, max(1, round(steps))), steps / replay.best["step"]
            past = (Reading(**entry) for entry in replay.steering["history"])
            readings = readings or [replace(reading, step=math.ceil(reading.step * stretch)) for reading in past]

        self.model = model.to(accelerator.device).train()
        optimizer = build_optimizer(model, optimizing)
        schedule = build_schedule(optimizer, optimizing, self.total_steps, self.steps_per_epoch)
        self.wrapped, self.optimizer, self.schedule = accelerator.prepare(model, optimizer, schedule)
        length = {"total_steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}
        layers = list(all_layers(model).values())
        self._adapter_sites = _adapter_sites(model, layers)
        self.steering = Controller([*layers, *self._adapter_sites.layers], schedule=readings, **length)
        rng = np.random.default_rng([settings.seed, _HELD_OUT])
        size = self.steering.held_out_size(settings.per_device_train_batch_size)
        batches = shuffled_batches(data.validation, size, 1, rng)
        self._held_out = [batch for batch in batches if len(batch) == size] or batches

        self.progress, self.best_weights = Progress(), dict[str, Tensor]()
        self.last_checkpoint: Path | None = None

    def resume(self, checkpoint: Path, progress: Progress) -> None:
        assert self.checkpoints is not None
        self.progress, self.best_weights, self.last_checkpoint = progress, self.checkpoints.load(checkpoint), checkpoint
        self.steering.load_state_dict(progress.steering)

    def run(self, on_last_epoch: Callable[[Any], None] | None = None) -> Progress:
        """Train to the last step, and leave the best epoch's weights in the model.

        `on_last_epoch` is shown the model before that, unless the last epoch is the best.
        """
        progress, save_steps = self.progress, self.settings.save_steps
        self._started = time.monotonic() - progress.seconds
        shown: dict[str, Any] = (
            {"leave": bool(self.checkpoints)} if self.accelerator.is_local_main_process else {"disable": True}
        )
        with (
            closing(self._adapter_sites),
            deferred_signals() if self.checkpoints else nullcontext(StopRequest()) as request,
            tqdm(total=self.last_step, initial=progress.step, desc="Training", **shown) as bar,
        ):
            for micro_batches in self._batches():
                self._step(micro_batches)
                bar.update()
                steers = self.steering.is_due(progress.step)
                ends_epoch = progress.step % self.steps_per_epoch == 0 or progress.step == self.last_step
                saves = ends_epoch or (save_steps is not None and progress.step % save_steps == 0)
                if not (steers or saves or (request.signal and self.accelerator.num_processes == 1)):
                    continue
                signal = self._read_losses(request)
                if steers:
                    bar.set_postfix(self._steer(), refresh=False)
                if ends_epoch and self.validates:
                    self._validate()
                if saves or signal:
                    self._save()
                if signal:
                    raise TrainingStoppedError(
                        f"Stopped at step {progress.step}. {self._how_to_resume()}", 128 + signal
                    )
        self._note_progress()
        if progress.best and progress.best["step"] != progress.step:
            if on_last_epoch is not None:
                on_last_epoch(self.model)
            self.model.load_state_dict(self.best_weights)
        return progress

    def _is_done(self) -> bool:
        progress, patience = self.progress, self.settings.early_stopping_patience
        is_stale = patience and progress.best and progress.best not in progress.validation[-patience:]
        return bool(is_stale) or progress.step >= self.last_step

    def _batches(self) -> Iterator[list[Batch]]:
        """This process's micro-batches, for each step that remains."""
        settings, state = self.settings, self.accelerator
        while not self._is_done():
            epoch, done = divmod(self.progress.step, self.steps_per_epoch)
            rng = np.random.default_rng([settings.seed, _ORDER, epoch])
            steps = shuffled_batches(self.data.train, self.batch_size, self.parts, rng)
            steps = steps[: self.last_step - epoch * self.steps_per_epoch]
            parts = [part for step in steps for part in np.split(step, self.parts)]
            seeds = rng.integers(2**62, size=len(parts)).tolist()
            mine = slice(done * self.parts + state.process_index, None, state.num_processes)
            loader = iter(
                load_batches(self.data.train, parts[mine], seeds=seeds[mine], workers=settings.dataloader_num_workers)
            )
            while micro_batches := list(itertools.islice(loader, settings.gradient_accumulation_steps)):
                yield micro_batches

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.data.task.loss(model, batch, self.settings.label_smoothing_factor)

    def _step(self, micro_batches: list[Batch]) -> None:
        total = torch.zeros((), device=self.accelerator.device)
        for batch in micro_batches:
            with nullcontext() if batch is micro_batches[-1] else self.accelerator.no_sync(self.wrapped):
                loss = self._loss(self.wrapped, batch) / len(micro_batches)
                self.accelerator.backward(loss)
            total += loss.detach()
        if self.settings.max_grad_norm:
            self.accelerator.clip_grad_norm_(self.model.parameters(), self.settings.max_grad_norm)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        self.steering.record(total)
        self.progress.step += 1

    def _read_losses(self, request: StopRequest) -> int:
        """Check the latest losses, and return the signal that any process has received."""
        losses = self.steering.read_losses()
        for step, loss in enumerate(losses, self.progress.step - len(losses) + 1):
            if not math.isfinite(loss):
                self._diverged(f"The loss is not finite ({loss}) at step {step}.")
        return int(self.accelerator.gather(torch.tensor([request.signal], device=self.accelerator.device)).max())

    @torch.no_grad()
    def _steer(self) -> dict[str, float]:
        """Move the rates by one validation batch, and log."""
        progress, validation, state, held_out = self.progress, self.data.validation, self.accelerator, None
        if self.steering.needs_held_out:
            turn = (len(self.steering.history) + 1) * state.num_processes + state.process_index
            with eval_mode(self.model):
                held_out = self._loss(self.model, validation.batch(self._held_out[turn % len(self._held_out)].tolist()))
        shown = self.steering.advance(progress.step, held_out).to_dict()
        if not progress.rates or progress.step - progress.rates[-1]["step"] >= self.total_steps / _RATE_RECORDS:
            has_networks = any(layer.has_network for layer in named_layers(self.model).values())
            rates = drop_rates(self.model, spread_batch(validation, _RATE_PROBE) if has_networks else None)
            progress.rates.append({"step": progress.step, "sites": rates})
        if not self.steering.layers:  # paper mode has no level to report
            shown["drop_rate"] = fmean(progress.rates[-1]["sites"].values())
            self.steering.history[-1] = Reading(**shown)
        del shown["step"]
        state.log({**shown, "learning_rate": self.schedule.get_last_lr()[0]}, step=progress.step)
        return shown

    def _validate(self) -> None:
        progress, settings, data = self.progress, self.settings, self.data
        workers = settings.dataloader_num_workers
        metrics = score(self.model, data.validation, settings.eval_batch_size, data.task, workers=workers)
        if not math.isfinite(metrics[data.task.loss_metric]):
            self._diverged(f"The validation loss is not finite after step {progress.step}.")
        entry = {"step": progress.step, "epoch": progress.step / self.steps_per_epoch, **metrics}
        progress.validation.append(entry)
        self.accelerator.log({f"validation_{name}": value for name, value in metrics.items()}, step=progress.step)
        merit = partial(data.task.merit, metric=settings.best_metric)
        if progress.best is None or merit(entry) > merit(progress.best):
            progress.best, self.best_weights = entry, self._weights()

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.model.state_dict().items()}

    def _save(self) -> None:
        if self.checkpoints is None:
            return
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            self._diverged(f"The weights are not finite after step {self.progress.step}.")
        self._note_progress()
        companions = (self.model.config, self.data.processor)
        self.last_checkpoint = self.checkpoints.save(self.progress, self.best_weights, *companions)

    def _note_progress(self) -> None:
        self.progress.seconds, self.progress.steering = time.monotonic() - self._started, self.steering.state_dict()

    def _how_to_resume(self) -> str:
        return f"Saved {self.last_checkpoint}. To go on, run the same command with --resume_from_checkpoint latest."

    def _diverged(self, what: str) -> NoReturn:
        kept = f"The last good checkpoint is {self.last_checkpoint}." if self.last_checkpoint else "Nothing was saved."
        raise TrainingStoppedError(f"{what} {kept} Lower --learning_rate, or use bf16 rather than fp16.")


def _adapter_sites(model: nn.Module, layers: list[LevelDropout]) -> TemporarySites:
    """LoRA's inputs follow the model's steered element dropout."""
    top = next((layer.max_rate for layer in layers if layer.steered and layer.kind == ELEMENT), None)
    sites = list(lora_sites(model)) if top else []
    return TemporarySites(model, sites, {site.name: top or 0.0 for site in sites})

"""The one training loop, for text and images, in one process or several."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import Tensor, nn
from tqdm.auto import tqdm

import hf_dropaut as hd
from hf_dropaut.errors import TrainingStoppedError
from hf_dropaut.layers import all_layers, named_layers
from hf_dropaut.methods.dropout.dial import measured_rate
from hf_dropaut.methods.states import Tensors

from ..data.batching import Batch, load_batches, shuffled_batches, spread_batch
from .checkpoints import Checkpoints, Progress
from .command_run import CommandRun, options_of
from .interrupts import StopRequest, deferred_signals
from .metrics import score
from .optimizers import build_optimizer, build_schedule
from .settings import TrainSettings
from .setup import Data

_RATE_RECORDS = 40  # points on the plot of rates over time
_RATE_PROBE = 2  # examples that each point is measured on
_ORDER = 10  # a random stream


def _compiler(is_asked: bool, *, is_text: bool) -> TorchDynamoPlugin:
    """The options of `accelerate launch`, with defaults. Texts are compiled once for all lengths."""
    plugin = TorchDynamoPlugin()
    if is_asked and plugin.backend == DynamoBackend.NO:
        plugin.backend = DynamoBackend.INDUCTOR
    if is_text and plugin.dynamic is None:
        plugin.dynamic = True
    return plugin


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
        settings: TrainSettings,
        checkpoints: Checkpoints | None = None,
        replay: Progress | None = None,
    ) -> None:
        self.accelerator = accelerator
        self.data = data
        self.settings = settings
        self.checkpoints = checkpoints
        self.parts = accelerator.num_processes * settings.gradient_accumulation_steps
        self.batch_size = settings.per_device_train_batch_size * self.parts
        self.steps_per_epoch = math.ceil(len(data.train.labels) / self.batch_size)
        assert settings.num_train_epochs is not None
        self.total_steps = settings.max_steps or math.ceil(settings.num_train_epochs * self.steps_per_epoch)
        self.last_step = self.total_steps
        self.validates = replay is None
        if replay and replay.best:
            self.last_step = min(self.last_step, max(1, round(replay.best["epoch"] * self.steps_per_epoch)))

        self.model = model.to(accelerator.device).train()
        optimizer = build_optimizer(model, settings)
        schedule = build_schedule(optimizer, settings, self.total_steps, self.steps_per_epoch)
        accelerator.state.dynamo_plugin = _compiler(settings.torch_compile, is_text=data.train.lengths is not None)
        self.wrapped, self.optimizer, self.schedule = accelerator.prepare(model, optimizer, schedule)
        self.steered_run = CommandRun(
            model, data, settings, total_steps=self.total_steps, rows_per_step=self.batch_size, validates=self.validates
        )
        self.steering = hd.Steering(options_of(settings, self.steered_run, replay))

        self.progress = Progress()
        self.best_weights: dict[str, Tensor] = {}
        self.last_checkpoint: Path | None = None
        self._unchecked_losses: list[Tensor] = []

    @property
    def drop_rate(self) -> float:
        return measured_rate(self.model, self._probe())

    def begin(self, checkpoint: Path | None, progress: Progress | None) -> None:
        """Start afresh, or from a checkpoint and its progress."""
        began = time.monotonic()
        self.steered_run.is_resumed = progress is not None
        self.steering.begin(self.steered_run)
        self.progress.seconds = time.monotonic() - began
        if checkpoint and progress and self.checkpoints:
            self.progress = progress
            self.best_weights = self.checkpoints.load(checkpoint)
            self.last_checkpoint = checkpoint
            self.steering.load_state_dict(progress.steering | {"step": progress.step}, checkpoint)

    def run(self, on_last_epoch: Callable[[Any], None] | None = None) -> Progress:
        """Train to the last step, and leave the best epoch's weights in the model. `steering` has yet to finish.

        `on_last_epoch` is shown the model before that, unless the last epoch is the best.
        """
        progress = self.progress
        self._started = time.monotonic() - progress.seconds
        try:
            self._train()
            self._note_progress()
            kept_step = int(progress.best["step"]) if progress.best else progress.step
            if kept_step != progress.step:
                if on_last_epoch is not None:
                    on_last_epoch(self.model)
                self.model.load_state_dict(self.best_weights)
            self.steering.end_training(kept_step)
        except BaseException:
            self.steering.abandon()
            raise
        return progress

    def _train(self) -> None:
        progress = self.progress
        save_steps = self.settings.save_steps
        shown: dict[str, Any] = {"leave": bool(self.checkpoints)}
        if not self.accelerator.is_local_main_process:
            shown = {"disable": True}
        with (
            deferred_signals() if self.checkpoints else nullcontext(StopRequest()) as request,
            tqdm(total=self.last_step, initial=progress.step, desc="Training", **shown) as bar,
        ):
            for micro_batches in self._batches():
                self._step(micro_batches)
                bar.update()
                readings = [reading for reading in self.steering.history[-1:] if reading.step == progress.step]
                ends_epoch = progress.step % self.steps_per_epoch == 0 or progress.step == self.last_step
                saves = ends_epoch or (save_steps is not None and progress.step % save_steps == 0)
                if not (readings or saves or (request.signal and self.accelerator.num_processes == 1)):
                    continue
                signal = self._check_losses(request)
                if readings:
                    bar.set_postfix(self._log(readings[0]), refresh=False)
                if ends_epoch and self.validates:
                    self._validate()
                if saves or signal:
                    self._save()
                if signal:
                    remedy = "To go on, run the same command with --resume_from_checkpoint latest."
                    message = f"Stopped at step {progress.step}. Saved {self.last_checkpoint}. {remedy}"
                    raise TrainingStoppedError(message, 128 + signal)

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
            workers = settings.dataloader_num_workers
            loader = iter(load_batches(self.data.train, parts[mine], seeds=seeds[mine], workers=workers))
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
        self._unchecked_losses.append(total)
        self.steering.step(total)
        self.progress.step += 1

    def _check_losses(self, request: StopRequest) -> int:
        """Stop if a recent loss is not finite. Returns the signal that any process has received."""
        losses = self.accelerator.reduce(torch.stack(self._unchecked_losses), "mean").tolist()
        self._unchecked_losses = []
        for step, loss in enumerate(losses, self.progress.step - len(losses) + 1):
            if not math.isfinite(loss):
                self._diverged(f"The loss is not finite ({loss}) at step {step}.")
        return int(self.accelerator.gather(torch.tensor([request.signal], device=self.accelerator.device)).max())

    def _probe(self) -> Batch | None:
        """A few examples to measure rates on, if those depend on the input."""
        has_networks = any(layer.has_network for layer in named_layers(self.model).values())
        return spread_batch(self.data.validation, _RATE_PROBE) if has_networks else None

    def _log(self, reading: hd.Reading) -> dict[str, float]:
        progress = self.progress
        is_due = not progress.rates or progress.step - progress.rates[-1]["step"] >= self.total_steps / _RATE_RECORDS
        if is_due and all_layers(self.model):
            progress.rates.append({"step": progress.step, "sites": hd.drop_rates(self.model, self._probe())})
        shown = reading.to_dict()
        del shown["step"]
        self.accelerator.log({**shown, "learning_rate": self.schedule.get_last_lr()[0]}, step=progress.step)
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
        tensors = self._note_progress()
        companions = (self.model.config, self.data.processor)
        self.last_checkpoint = self.checkpoints.save(self.progress, self.best_weights, tensors, *companions)

    def _note_progress(self) -> dict[str, Tensors]:
        """Bring `progress` up to date. Returns the methods' tensors, which it cannot hold."""
        self.progress.seconds = time.monotonic() - self._started
        self.progress.steering, tensors = self.steering.data_and_tensors()
        return tensors

    def _diverged(self, what: str) -> NoReturn:
        kept = f"The last good checkpoint is {self.last_checkpoint}." if self.last_checkpoint else "Nothing was saved."
        raise TrainingStoppedError(f"{what} {kept} Lower --learning_rate, or use bf16 rather than fp16.")

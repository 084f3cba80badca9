"""One run of a Transformers `Trainer`, as a `Steering` sees it.

Callbacks are not told the loss. So this one trainer's `training_step` and `compute_loss` are wrapped, and both
losses come from the same method, on the same scale, whatever a subclass does in it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from ..errors import DropAutError, brief
from ..steering import processes
from ..steering.run import aside, measure
from .attributes import figures_kept, replaced
from .average import MIN_BATCHES, AdapterAverage
from .finish import calibrated
from .held_out import Batch, HeldOutBatches
from .rows import is_indexable

_STEPS_FOR_A_JUDGING_BATCH = 20  # so that judging an average adds about 5% to a short run
_MOST_JUDGING_BATCHES = 64


class TrainingLosses:
    """Records the loss of each micro-batch. Where one has several passes, as in adversarial training, the first."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.compute_loss = trainer.compute_loss
        self._training_step = trainer.training_step
        self._losses: list[Tensor] = []
        self._first: Tensor | None = None  # of this micro-batch
        self._counts_items = False
        self._is_computed = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            replaced(self.trainer, "compute_loss", self._record_pass),
            replaced(self.trainer, "training_step", self._record_micro_batch),
        ):
            yield

    def of_last_step(self) -> Tensor | None:
        losses = self._losses
        self._losses = []
        if not losses:
            return None
        return self.of_step(losses, self._counts_items) if self._is_computed else torch.stack(losses).sum()

    def of_step(self, losses: list[Tensor], counts_items: bool) -> Tensor:
        """One step's loss. Losses that were divided by the items of the whole step add up, and others are means."""
        trainer = self.trainer
        adds_up = getattr(trainer, "loss_is_scaled_for_ga", None)
        if adds_up is None:
            adds_up = (trainer.model_accepts_loss_kwargs and counts_items) or trainer.compute_loss_func is not None
        total = torch.stack(losses).float().sum()
        return total if adds_up else total / len(losses)

    def _record_micro_batch(self, *args: Any, **kwargs: Any) -> Tensor:
        self._first = None
        share = self._training_step(*args, **kwargs)
        self._is_computed = self._first is not None
        self._losses.append(share.detach().mean() if self._first is None else self._first)
        return share

    def _record_pass(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        result = self.compute_loss(model, inputs, *args, **kwargs)
        if self._first is None and model.training and torch.is_grad_enabled():
            self._first = (result[0] if isinstance(result, tuple) else result).detach().mean()
            self._counts_items = kwargs.get("num_items_in_batch") is not None
        return result


class TrainerRun:
    """A `Run`.

    Args:
        dataset: The held-out examples, or None.
        origin: Where they come from, in words.
        epochs: The passes in the run, if the user has said.
        average: The mean of the adapter's weights, if one is kept.
    """

    def __init__(
        self,
        losses: TrainingLosses,
        loader: DataLoader[Any],
        dataset: Any,
        origin: str,
        *,
        epochs: float | None,
        calibrate: bool,
        average: AdapterAverage | None,
    ) -> None:
        self.trainer = trainer = losses.trainer
        self.losses = losses
        self.calibrate = calibrate
        self.average = average
        self.model: nn.Module = trainer.model
        self.total_steps: int = trainer.state.max_steps
        self.has_reference = hasattr(trainer, "ref_model")  # with adapters, the model is its own reference
        self.origin = origin
        self.batches = None if dataset is None else HeldOutBatches(trainer, dataset)
        self.source = None if self.batches is None else f"{self.batches.rows:,} held-out examples from {origin}"

        self._accumulation = trainer.args.gradient_accumulation_steps
        self._short_step_interval = 0
        self.steps_per_pass: int | None = None
        if is_indexable(getattr(loader, "dataset", None)):
            self.steps_per_pass = math.ceil(len(loader) / self._accumulation)
            rows_per_step = trainer.state.train_batch_size * self._accumulation * trainer.args.world_size
            if self.steps_per_pass > 1 and len(loader.dataset) % rows_per_step:  # type: ignore[arg-type]
                self._short_step_interval = self.steps_per_pass
            self._accumulation = min(self._accumulation, len(loader))
        if epochs:
            self.steps_per_pass = max(1, round(self.total_steps / epochs))

    def training_loss(self, step: int) -> Tensor | None:
        """None for the short step that ends an epoch, whose loss may not compare."""
        loss = self.losses.of_last_step()
        is_short = self._short_step_interval and step % self._short_step_interval == 0
        return None if is_short else loss

    def held_out_loss(self, number: int) -> Tensor:
        """One whole step's worth."""
        assert self.batches is not None
        return self.loss_of([self.batches[number * self._accumulation + index] for index in range(self._accumulation)])

    def loss_of(self, micro_batches: list[Batch]) -> Tensor:
        """By the path that `Trainer.training_step` takes."""
        trainer = self.trainer
        batches, items = trainer.get_batch_samples(iter(micro_batches), len(micro_batches), trainer.args.device)
        # DataParallel changes the scale of the loss. DDP does not, and would wait for the other processes.
        model = trainer.model_wrapped if isinstance(trainer.model_wrapped, nn.DataParallel) else trainer.model
        options = {"skip_logits": True} if self._can_skip_logits() else {}
        with figures_kept(trainer), trainer.compute_loss_context_manager():
            losses = [
                self.losses.compute_loss(model, self.prepared(batch, options), num_items_in_batch=items).mean()
                for batch in batches
            ]
        return self.losses.of_step(losses, items is not None)

    def check(self) -> None:
        """Refuse held-out examples that give no loss."""
        try:
            if self.batches is not None:
                measure(self, 0)
        except torch.OutOfMemoryError:  # Trainer may try a smaller batch
            raise
        except Exception as error:
            raise DropAutError(
                f"The examples from {self.origin} give no loss ({type(error).__name__}: {brief(error)}). They need the "
                "labels and the form of the training set. Pass such examples as held_out=, or as the trainer's "
                "eval_dataset if it prepares its data when it is built."
            ) from error

    def finish(self) -> str | None:
        if self.average is not None:  # a language model, which gets no temperature
            return self.average.keep_if_better(self._held_out_losses)
        if not self.calibrate:
            return None
        with aside(self.model):
            held_out = self.batches
            batches = None if held_out is None else (self.prepared(held_out[i], {}) for i in range(len(held_out)))
            return calibrated(self.model, batches)

    def _held_out_losses(self) -> list[float]:
        assert self.batches is not None
        affordable = max(2 * MIN_BATCHES, self.total_steps * self._accumulation // _STEPS_FOR_A_JUDGING_BATCH)
        count = min(len(self.batches), affordable, _MOST_JUDGING_BATCHES)
        with aside(self.model):
            losses = [self.loss_of([self.batches[number]]) for number in range(count)]
        return processes.averaged(losses, self.trainer.args.device)

    def prepared(self, batch: Batch, options: Batch) -> Batch:
        # `_prepare_inputs` is what subclasses override to finish a batch. Nothing public calls it alone.
        prepared = self.trainer._prepare_inputs(batch)
        return {**prepared, **options} if options else prepared

    def _can_skip_logits(self) -> bool:
        """Liger's fused loss leaves a language model's logits out in training, but in eval mode only if asked."""
        is_stock = type(self.trainer).compute_loss is Trainer.compute_loss
        has_own_loss = self.trainer.label_smoother is None and self.trainer.compute_loss_func is None
        return self.trainer.args.use_liger_kernel and is_stock and has_own_loss

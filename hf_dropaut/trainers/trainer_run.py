"""One run of a Transformers `Trainer`, as the methods see it.

Callbacks are not told the loss. So this one trainer's `training_step` and `compute_loss` are wrapped, and both
losses come from the same method, on the same scale, whatever a subclass does in it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from ..errors import DropAutError, brief
from ..methods.run import HeldOut, Metrics, Run, UnavailableError
from .attributes import figures_kept, replaced
from .held_out import Batch, HeldOutBatches
from .rows import is_indexable
from .user_metrics import metrics_with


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


class TrainerRun(Run):
    """A `Run` whose batches come from the trainer's own sampler and collator.

    Args:
        loader: The training loader.
        dataset: The held-out examples, or None. `origin` and `copies` are as `HeldOut` has them.
        epochs: The passes in the run, if the user has said.
    """

    def __init__(
        self,
        losses: TrainingLosses,
        loader: DataLoader[Any],
        dataset: Any,
        *,
        origin: str | None,
        copies: int,
        epochs: float | None,
        is_pretrained: bool,
    ) -> None:
        trainer = losses.trainer
        self.trainer = trainer
        self.model = trainer.model
        self.total_steps = trainer.state.max_steps
        self.is_pretrained = is_pretrained
        self.is_resumed = trainer.state.global_step > 0
        self.has_reference = hasattr(trainer, "ref_model")  # with adapters, the model is its own reference
        self.is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        self.ends_on_checkpoint = trainer.args.load_best_model_at_end
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside Accelerate's wrapper
        self.optimizer_swaps_weights = callable(getattr(optimizer, "eval", None))
        self._losses = losses
        self._loader = loader
        self._dataset = dataset
        self._batches = None if dataset is None else HeldOutBatches(trainer, dataset)
        self.held_out = None if self._batches is None else HeldOut(self._batches.rows, origin, copies)

        self.batches_per_step = trainer.args.gradient_accumulation_steps
        self._rows_per_batch = trainer.state.train_batch_size * trainer.args.world_size
        self._short_step_interval = 0
        self.steps_per_pass = None
        if is_indexable(getattr(loader, "dataset", None)):
            self.steps_per_pass = math.ceil(len(loader) / self.batches_per_step)
            rows_per_step = self._rows_per_batch * self.batches_per_step
            if self.steps_per_pass > 1 and len(loader.dataset) % rows_per_step:  # type: ignore[arg-type]
                self._short_step_interval = self.steps_per_pass
            self.batches_per_step = min(self.batches_per_step, len(loader))
        if epochs:
            self.steps_per_pass = max(1, round(self.total_steps / epochs))

    def training_loss(self, step: int) -> Tensor | None:
        """None for the short step that ends an epoch, whose loss may not compare."""
        loss = self._losses.of_last_step()
        is_short = self._short_step_interval and step % self._short_step_interval == 0
        return None if is_short else loss

    def loss(self, batch: Batch) -> Tensor:
        return self._loss_of_step(self.model, [batch])

    def held_out_loss(self, number: int) -> Tensor:
        assert self._batches is not None
        first = number * self.batches_per_step
        # DataParallel changes the scale of the loss. DDP does not, and would wait for the other processes.
        wrapped = self.trainer.model_wrapped
        batches = [self._batches[first + index] for index in range(self.batches_per_step)]
        return self._loss_of_step(wrapped if isinstance(wrapped, nn.DataParallel) else self.model, batches)

    def held_out_batches(self) -> Iterator[Batch]:
        return map(self._on_device, self._batches or ())

    def training_batches(self, share: float, most: int) -> Iterator[Batch]:
        trainer = self.trainer
        if not is_indexable(trainer.train_dataset):
            raise UnavailableError("the training set is a stream, which cannot be sampled before training")
        if not self._loader_reads_all():
            raise UnavailableError("the trainer's loader leaves out some of the training set")
        rows_trained_on = self.total_steps * trainer.args.gradient_accumulation_steps * self._rows_per_batch
        sample = HeldOutBatches(trainer, trainer.train_dataset)
        wanted = math.ceil(min(most, round(share * rows_trained_on)) / self._rows_per_batch)
        return map(self._on_device, itertools.islice(sample, min(wanted, len(sample))))

    def metrics_with(self, change: Callable[[Tensor], Tensor]) -> tuple[Metrics, Metrics]:
        """Where the held-out rows are those of `eval_dataset`, the function may rely on having them all, in order."""
        trainer = self.trainer
        if trainer.compute_metrics is None:
            return {}, {}
        is_eval_dataset = self.held_out is not None and self.held_out.origin == "eval_dataset"
        is_one_set = not isinstance(trainer.eval_dataset, dict)
        return metrics_with(trainer, trainer.eval_dataset if is_eval_dataset and is_one_set else self._dataset, change)

    def require_held_out_loss(self) -> None:
        """Refuse held-out examples that give no loss."""
        if self.held_out is None:
            return
        try:
            with self.held_out_pass():
                self.held_out_loss(0)
        except torch.OutOfMemoryError:  # Trainer may try a smaller batch
            raise
        except Exception as error:
            raise DropAutError(
                f"The examples from {self.held_out.origin or 'the training set'} give no loss "
                f"({type(error).__name__}: {brief(error)}). They need the labels and the form of the training set. "
                "Pass such examples as held_out=, or as the trainer's eval_dataset if it prepares its data when it is "
                "built."
            ) from error

    def _loss_of_step(self, model: nn.Module, micro_batches: list[Batch]) -> Tensor:
        """By the path that `Trainer.training_step` takes."""
        trainer = self.trainer
        batches, items = trainer.get_batch_samples(iter(micro_batches), len(micro_batches), trainer.args.device)
        # The count is that of one part of each text, as training cuts them. These batches are whole.
        if items is not None and (parts := trainer.get_cp_size() * trainer.get_sp_size()) > 1:
            items = items * parts
        losses = []
        with figures_kept(trainer), trainer.compute_loss_context_manager():
            for batch in map(self._on_device, batches):
                inputs = {**batch, "skip_logits": True} if self._can_skip_logits() else batch
                losses.append(self._losses.compute_loss(model, inputs, num_items_in_batch=items).mean())
        return self._losses.of_step(losses, items is not None)

    def _on_device(self, batch: Batch) -> Batch:
        # `_prepare_inputs` is what subclasses override to finish a batch. Nothing public calls it alone.
        return self.trainer._prepare_inputs(batch)

    def _loader_reads_all(self) -> bool:
        """A loader may train on one fold of a data set, and the others must then stay unseen."""
        rows = len(self.trainer.train_dataset)
        dataset: Any = getattr(self._loader, "dataset", None)
        return is_indexable(dataset) and len(dataset) == rows and (len(self._loader) + 1) * self._rows_per_batch > rows

    def _can_skip_logits(self) -> bool:
        """Liger's fused loss leaves a language model's logits out in training, but in eval mode only if asked."""
        is_stock = type(self.trainer).compute_loss is Trainer.compute_loss
        has_own_loss = self.trainer.label_smoother is None and self.trainer.compute_loss_func is None
        return self.trainer.args.use_liger_kernel and is_stock and has_own_loss

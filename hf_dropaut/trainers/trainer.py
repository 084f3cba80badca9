"""`steer(trainer)`.

Callbacks are told neither the loss nor that training has failed. So this one trainer's `compute_loss` and `train` are
wrapped, and both losses come from the same method, on the same scale, whatever a subclass does in it.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..errors import DropAutError
from ..steering import Steering
from .callback import STATE_KEY, DropAutCallback, check_optimizer
from .held_out import HeldOutBatches, carve, checked, is_indexable, prepared, replaced


def steer_trainer(trainer: Any, steering: Steering, held_out: Any, *, needs_held_out: bool) -> None:
    if any(isinstance(callback, _Steer | DropAutCallback) for callback in trainer.callback_handler.callbacks):
        raise DropAutError("This trainer is already steered. Call steer once, and leave out DropAutCallback.")
    if needs_held_out:
        checked(trainer, held_out)
    callback, train = _Steer(trainer, steering), trainer.train
    trainer.add_callback(callback)

    @wraps(train)
    def steered_train(*args: Any, **kwargs: Any) -> Any:
        with callback.run(held_out, needs_held_out):
            return train(*args, **kwargs)

    trainer.train = steered_train


class _Save(TrainerCallback):
    """It comes last, since any other callback may ask for a checkpoint."""

    def __init__(self, steering: Steering) -> None:
        self.steering = steering

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save or control.should_evaluate:
            state.stateful_callbacks[STATE_KEY] = self.steering.state_dict()

    on_epoch_end = on_step_end


class _Steer(TrainerCallback):
    """It comes first, so that the trackers see what it adds to the logs."""

    def __init__(self, trainer: Any, steering: Steering) -> None:
        self.trainer, self.steering = trainer, steering
        self.losses: list[Tensor] = []  # of this step's micro-batches

    @contextmanager
    def run(self, held_out: Any, needs_held_out: bool) -> Iterator[None]:
        trainer, handler = self.trainer, self.trainer.callback_handler
        with ExitStack() as undo:
            self.dataset, self.name = checked(trainer, held_out) if needs_held_out else None, "eval_dataset"
            if held_out is not None:
                self.dataset, self.name = prepared(trainer, self.dataset), "held_out"
            elif needs_held_out and self.dataset is None:
                rest, self.dataset = carve(trainer.train_dataset, trainer.args.train_batch_size, trainer.args.seed)
                self.name = "the training set, which are set aside and not trained on"
                undo.enter_context(replaced(trainer, "train_dataset", rest))
            self.compute_loss = trainer.compute_loss
            undo.enter_context(replaced(trainer, "compute_loss", self._watch))
            handler.callbacks = [
                self,
                *(other for other in handler.callbacks if other is not self),
                _Save(self.steering),
            ]
            undo.callback(trainer.remove_callback, _Save)
            undo.callback(self.steering.close)
            yield

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        trainer, loader = self.trainer, parts["train_dataloader"]
        self.steering.close()  # a search for the batch size begins again
        check_optimizer(trainer.model, parts["optimizer"])
        self.batches = None if self.dataset is None else HeldOutBatches(trainer, self.dataset)
        is_sized = is_indexable(getattr(loader, "dataset", None))
        self.steps_per_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps) if is_sized else 0
        examples = state.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.ends_short = self.steps_per_epoch > 1 and len(loader.dataset) % examples != 0
        self.accumulation = args.gradient_accumulation_steps if self.steps_per_epoch != 1 else len(loader)
        self.steering._begin(
            trainer.model,
            self._held_out_loss,
            f"{self.batches.rows:,} held-out examples from {self.name}" if self.batches else "",
            total_steps=state.max_steps,
            steps_per_epoch=self.steps_per_epoch,
            gradients_only=hasattr(trainer, "ref_model"),  # with adapters, the model is its own reference
        )
        saved = state.stateful_callbacks.get(STATE_KEY)
        if saved or state.global_step:
            self.steering.load_state_dict((saved or self.steering.state_dict()) | {"step": state.global_step})
        self.losses = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        losses, self.losses = self.losses, []
        if not losses:
            raise DropAutError("This trainer trains without compute_loss. Use `with steer(model, ...)` around it.")
        is_short = self.ends_short and state.global_step % self.steps_per_epoch == 0  # its loss may not compare
        self.steering.step(None if is_short else self._of_step(losses, self.counts_items))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs and "train_loss" not in logs:
            return
        rates = self.steering.rates
        added = {"strength": self.steering.strength} | {f"drop_rate_{kind}": rate for kind, rate in rates.items()}
        for last in self.steering.history[-1:]:
            added["steering_train_loss"] = last.loss
            added |= {} if last.held_out_loss is None else {"held_out_loss": last.held_out_loss}
        logs |= added
        state.log_history[-1] |= added

    def _watch(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        result = self.compute_loss(model, inputs, *args, **kwargs)
        if model.training and torch.is_grad_enabled():
            self.losses.append((result[0] if isinstance(result, tuple) else result).detach().mean())
            self.counts_items = kwargs.get("num_items_in_batch") is not None
        return result

    def _held_out_loss(self, updates: int) -> Tensor:
        """One whole step's worth, by the path that `Trainer.training_step` takes."""
        trainer, args = self.trainer, self.trainer.args
        assert self.batches is not None
        first = (updates * args.world_size + args.process_index) * self.accumulation
        drawn = (self.batches[first + index] for index in range(self.accumulation))
        batches, items = trainer.get_batch_samples(drawn, self.accumulation, args.device)
        with _metrics_kept(trainer), trainer.compute_loss_context_manager():
            # `_prepare_inputs` is what subclasses override to finish a batch. Nothing public calls it alone.
            losses = [
                self.compute_loss(trainer.model, trainer._prepare_inputs(batch), num_items_in_batch=items)
                for batch in batches
            ]
        return self._of_step([loss.mean() for loss in losses], items is not None)

    def _of_step(self, losses: list[Tensor], counts_items: bool) -> Tensor:
        """A loss that was divided by the items of the whole step adds up. Any other is a mean."""
        trainer, total = self.trainer, torch.stack(losses).float().sum()
        adds_up = getattr(trainer, "loss_is_scaled_for_ga", None)
        if adds_up is None:
            adds_up = (trainer.model_accepts_loss_kwargs and counts_items) or trainer.compute_loss_func is not None
        return total if adds_up else total / len(losses)


@contextmanager
def _metrics_kept(trainer: Any) -> Iterator[None]:
    """TRL and sentence-transformers add each loss's side figures to their next evaluation's. Ours must not count."""
    with ExitStack() as undo:
        for name in ("_metrics", "accum_loss_components"):
            if isinstance(figures := getattr(trainer, name, None), dict) and "eval" in figures:
                undo.callback(figures.__setitem__, "eval", figures["eval"])
                figures["eval"] = copy.deepcopy(figures["eval"])
        yield

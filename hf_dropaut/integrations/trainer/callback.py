"""`DropAutCallback`: rate steering for the Transformers `Trainer`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from ..batches import class_scores, eval_mode, is_class_labels, labelled_rows, to_device
from ..errors import DropAutError, check_count
from ..layers import all_layers
from ..migrations import format_1
from ..steering import Controller

_STATE_KEY = "hf_dropaut"


class DropAutCallback(TrainerCallback):
    """Steers the dropout levels during `Trainer.train`, and adds `drop_rate`, their mean, to the logs.

    Args:
        held_out_dataset: Examples in the form of the training set that are never trained on. Batches are drawn
            from it at random. Steering is a kind of tuning, so this must not be the test set.
        loss_fn: `loss_fn(outputs, labels)`, used for both the training and the held-out loss. By default,
            cross-entropy with the Trainer's label smoothing, or the model's own loss if the labels are not classes.
        every: Optimiser steps between updates.
    """

    def __init__(
        self,
        held_out_dataset: Any,
        *,
        loss_fn: Callable[[Any, Tensor], Tensor] | None = None,
        every: int | None = None,
        gain: float | None = None,
    ) -> None:
        if not _is_indexable(held_out_dataset):
            raise DropAutError(
                "held_out_dataset must be one non-empty data set with a length, such as data['validation']."
            )
        check_count("every", every)
        self.held_out, self.loss_fn, self.every, self.gain = held_out_dataset, loss_fn, every, gain
        self._hook: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._model, self._args, self._loader = trainer["model"], args, trainer["train_dataloader"]
        _check_optimizer(self._model, trainer["optimizer"])
        self._steering = Controller(
            all_layers(self._model).values(), total_steps=state.max_steps, every=self.every, gain=self.gain
        )
        saved = state.stateful_callbacks
        self._steering.load_state_dict(saved.get(_STATE_KEY) or format_1.callback_state(saved))
        inner = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model  # under PEFT
        self._arguments = set(inspect.signature(inner.forward).parameters)
        self._stop_watching()
        if self._steering.layers:
            self._hook = self._model.register_forward_hook(torch.compiler.disable(self._watch), with_kwargs=True)
        _move_before_trackers(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._steering.layers and self._steering.is_due(state.global_step):
            self._steer(state.global_step, np.random.default_rng([args.seed, state.global_step, args.process_index]))
        is_save_step = state.save_steps and state.global_step % state.save_steps == 0
        if is_save_step or control.should_save or control.should_evaluate:
            state.stateful_callbacks[_STATE_KEY] = self._steering.state_dict()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self._steering.state_dict()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **trainer: Any) -> None:
        if "loss" in logs:
            logs["drop_rate"] = state.log_history[-1]["drop_rate"] = self._steering.drop_rate

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _watch(self, model: nn.Module, args: Any, inputs: dict[str, Any], outputs: Any) -> None:
        """Note each training loss. Trainer's own is scaled for accumulation, and callbacks are not given it."""
        labels = inputs.get("labels")
        if model.training and torch.is_grad_enabled() and (labels is not None or _own_loss(outputs) is not None):
            with torch.no_grad():
                self._steering.record(self._loss(outputs, labels))

    @torch.no_grad()
    def _steer(self, step: int, rng: np.random.Generator) -> None:
        with eval_mode(self._model):
            held_out_loss = self._loss_on(self.held_out, rng)
            if not self._steering.has_losses:
                # Label smoothing and custom losses keep the labels from the model, so a training batch is run again.
                if not _is_indexable(self._loader.dataset):
                    raise DropAutError(
                        "The model is not given its labels, and the training set cannot be sampled, so there is no "
                        "training loss to steer by. Use a training set with a length, or RateSteering in your own loop."
                    )
                for module in self._model.modules():
                    module.training = not getattr(module, "track_running_stats", False)
                self._steering.record(self._loss_on(self._loader.dataset, rng))
        self._steering.advance(step, held_out_loss)

    def _loss_on(self, dataset: Any, rng: np.random.Generator) -> Tensor:
        size = min(len(dataset), self._steering.held_out_size(self._args.per_device_train_batch_size))
        rows = [self._model_inputs(dataset[int(index)]) for index in rng.choice(len(dataset), size, replace=False)]
        batch = to_device(self._model, self._loader.collate_fn(rows))
        labels = batch.get("labels") if "labels" in self._arguments else batch.pop("labels", None)
        return self._loss(self._model(**batch), labels)

    def _model_inputs(self, row: Any) -> Any:
        """Drop the columns that Trainer drops from the training set."""
        if not (self._args.remove_unused_columns and isinstance(row, Mapping)):
            return row
        used = {*self._arguments, "labels", "label", "label_ids", *(self._args.label_names or ())}
        return {key: value for key, value in row.items() if key in used}

    def _loss(self, outputs: Any, labels: Tensor | None) -> Tensor:
        if self.loss_fn is not None and labels is not None:
            return self.loss_fn(outputs, labels).float().mean()
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        if (
            isinstance(logits, Tensor)
            and labels is not None
            and logits.shape[-1] > 1
            and is_class_labels(logits, labels)
        ):
            rows, classes = labelled_rows(self._model, class_scores(logits), labels)
            return cross_entropy(rows, classes, label_smoothing=self._args.label_smoothing_factor)
        if (loss := _own_loss(outputs)) is None:
            raise DropAutError("The held-out batch gave no loss. Check that it has labels, or pass loss_fn=.")
        return loss.float().mean()


def _move_before_trackers(callback: TrainerCallback) -> None:
    """Trainer calls users' callbacks after its trackers, which would then never see what we add to the logs.

    A callback is given neither the Trainer nor its list of callbacks. But the list's owner is its caller.
    """
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    if frame is not None and callback in (handler := frame.f_locals["self"]).callbacks:
        handler.callbacks = [callback, *(other for other in handler.callbacks if other is not callback)]


def _own_loss(outputs: Any) -> Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs[0] if isinstance(outputs, tuple) else None
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None


def _is_indexable(dataset: Any) -> bool:
    is_sequence = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return is_sequence and not isinstance(dataset, Mapping | torch.utils.data.IterableDataset) and len(dataset) > 0


def _check_optimizer(model: nn.Module, optimizer: Any) -> None:
    layers = all_layers(model, required=True).values()
    trained = {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    # Sharding optimisers hold flattened copies, in which case none of the model's parameters is there.
    sees_model = any(id(parameter) in trained for parameter in model.parameters())
    if sees_model and any(p.requires_grad and id(p) not in trained for layer in layers for p in layer.parameters()):
        raise DropAutError("The optimizer does not hold the AD networks' parameters. Build it after patch_model.")

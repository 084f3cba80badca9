"""`DropAutCallback`: steering a patched model from a Trainer's list of callbacks."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers.trainer_callback import CallbackHandler, TrainerCallback
from transformers.utils import find_labels

from ..batches import IGNORED_LABEL, class_scores, eval_mode, is_class_labels, labelled_rows, to_device
from ..errors import DropAutError, check_count
from ..layers import all_layers
from ..patching.migrations import format_1
from ..steering import Controller
from .held_out import is_indexable

STATE_KEY = "hf_dropaut"
_ITEMS = "num_items_in_batch"


class DropAutCallback(TrainerCallback):
    """Steers a patched model, and adds `strength` and `drop_rate` to the logs. `steer(trainer)` needs less from you.

    Args:
        held_out_dataset: Examples in the form of the training set that are never trained on. Batches are drawn
            from it at random. Steering is a kind of tuning, so this must not be the test set.
        loss_fn: `loss_fn(outputs, labels)`, used for both the training and the held-out loss. Several label columns
            come as a dict. By default, the model's own loss, or cross-entropy with the Trainer's label smoothing.
        every: Optimiser steps between updates. By default from 4 to 64, by the length of the run.
        gain: Selects the rule of version 0.1, whose default was 1.6.
    """

    def __init__(
        self,
        held_out_dataset: Any,
        *,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        every: int | None = None,
        gain: float | None = None,
    ) -> None:
        if not (is_indexable(held_out_dataset) and len(held_out_dataset)):
            raise DropAutError(
                "held_out_dataset must be one non-empty data set with a length, such as data['validation']."
            )
        check_count("every", every)
        self.held_out, self.loss_fn, self.every, self.gain = held_out_dataset, loss_fn, every, gain
        self._hook: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._model, self._args, self._loader = trainer["model"], args, trainer["train_dataloader"]
        layers = all_layers(self._model, required=True).values()
        check_optimizer(self._model, trainer["optimizer"])
        epoch = (
            math.ceil(len(self._loader) / args.gradient_accumulation_steps) if is_indexable(self._loader.dataset) else 0
        )
        self._steering = Controller(
            layers, total_steps=state.max_steps, steps_per_epoch=epoch, every=self.every, gain=self.gain
        )
        saved = state.stateful_callbacks
        self._steering.load_state_dict(saved.get(STATE_KEY) or format_1.callback_state(saved))
        inner = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model  # under PEFT
        self._arguments = set(inspect.signature(inner.forward).parameters)
        self._label_names = args.label_names or find_labels(type(inner)) or ["labels"]
        self._stream: Iterator[Any] = iter(())
        self._counts_items = self._uses_own_loss = False
        self._stop_watching()
        if self._steering.layers:
            self._hook = self._model.register_forward_hook(torch.compiler.disable(self._watch), with_kwargs=True)
        _move_before_trackers(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._steering.layers and self._steering.is_due(state.global_step):
            self._steer(state.global_step, np.random.default_rng([args.seed, state.global_step, args.process_index]))
        is_save_step = state.save_steps and state.global_step % state.save_steps == 0
        if is_save_step or control.should_save or control.should_evaluate or state.global_step >= state.max_steps:
            self._save(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._save(state)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **trainer: Any) -> None:
        if "loss" in logs:
            added = {"drop_rate": self._steering.drop_rate} | (
                {} if self.gain else {"strength": self._steering.strength}
            )
            logs |= added
            state.log_history[-1] |= added

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._stop_watching()

    def _save(self, state: Any) -> None:
        self._steering.read_losses()
        state.stateful_callbacks[STATE_KEY] = self._steering.state_dict()

    def _stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _watch(self, model: nn.Module, args: Any, inputs: dict[str, Any], outputs: Any) -> None:
        """Note each training loss. Trainer's own is scaled for accumulation, and callbacks are not given it."""
        labels = self._labels(inputs)
        if not (model.training and torch.is_grad_enabled()) or (labels is None and _own_loss(outputs) is None):
            return
        with torch.no_grad():
            loss = self._loss(outputs, labels)
            self._counts_items = self._uses_own_loss and inputs.get(_ITEMS) is not None and isinstance(labels, Tensor)
            self._steering.record(
                loss * inputs[_ITEMS].float().mean() / self._items(labels) if self._counts_items else loss
            )

    def _items(self, labels: Any) -> Tensor:
        """Trainer has the model divide by the items of the whole step. Both losses are put on this count instead."""
        config = getattr(self._model, "config", None)
        is_shifted = labels.ndim > 1 and not getattr(config, "is_encoder_decoder", False)
        return ((labels[:, 1:] if is_shifted else labels) != IGNORED_LABEL).sum().clamp_min(1)

    @torch.no_grad()
    def _steer(self, step: int, rng: np.random.Generator) -> None:
        with eval_mode(self._model):
            held_out_loss = self._loss_on(self.held_out, rng)
            if not self._steering.has_losses:
                # Label smoothing and custom losses keep the labels from the model, so a training batch is run again.
                for module in self._model.modules():
                    module.training = not getattr(module, "track_running_stats", False)
                self._steering.record(self._loss_on(self._loader.dataset, rng))
        self._steering.advance(step, held_out_loss)

    def _loss_on(self, dataset: Any, rng: np.random.Generator) -> Tensor:
        size = self._args.per_device_train_batch_size
        size = size if self._is_summed() else self._steering.held_out_size(size)
        if is_indexable(dataset):
            rows = [dataset[int(index)] for index in rng.choice(len(dataset), min(size, len(dataset)), replace=False)]
        elif len(rows := list(itertools.islice(self._stream, size))) < size:
            self._stream = iter(dataset)
            rows = list(itertools.islice(self._stream, size))
        batch = to_device(self._model, self._loader.collate_fn(list(map(self._model_inputs, rows))))
        labels = self._labels(batch)
        keeps_labels = not (self._args.label_smoothing_factor and self.loss_fn is None and isinstance(labels, Tensor))
        for name in {*self._label_names, "labels"} - (
            self._arguments if keeps_labels or self._makes_inputs() else set()
        ):
            batch.pop(name, None)
        outputs = self._model(**batch, **({_ITEMS: self._items(labels)} if self._counts_items else {}))
        return self._loss(outputs, labels)

    def _makes_inputs(self) -> bool:
        """An encoder-decoder makes its decoder's inputs from the labels."""
        return getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)

    def _is_summed(self) -> bool:
        return (
            self.loss_fn is not None or getattr(getattr(self._model, "config", None), "ctc_loss_reduction", "") == "sum"
        )

    def _labels(self, inputs: Mapping[str, Any]) -> Any:
        found = {name: inputs[name] for name in self._label_names if inputs.get(name) is not None}
        return found if len(found) > 1 else next(iter(found.values()), inputs.get("labels"))

    def _model_inputs(self, row: Any) -> Any:
        """Drop the columns that Trainer drops from the training set."""
        if not (self._args.remove_unused_columns and isinstance(row, Mapping)):
            return row
        used = {*self._arguments, "labels", "label", "label_ids", *self._label_names}
        return {key: value for key, value in row.items() if key in used}

    def _loss(self, outputs: Any, labels: Any) -> Tensor:
        if self.loss_fn is not None:
            return self.loss_fn(outputs, labels).float().mean()
        own, smoothing = _own_loss(outputs), self._args.label_smoothing_factor
        logits: Any = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        are_classes = isinstance(logits, Tensor) and isinstance(labels, Tensor) and is_class_labels(logits, labels)
        self._uses_own_loss = own is not None and not (smoothing and are_classes)
        if own is not None and self._uses_own_loss:
            return own.float()
        if not are_classes:
            raise DropAutError("The held-out batch gave no loss. Check that it has labels, or pass loss_fn=.")
        return cross_entropy(*labelled_rows(self._model, class_scores(logits), labels), label_smoothing=smoothing)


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


def check_optimizer(model: nn.Module, optimizer: Any) -> None:
    layers = all_layers(model).values()
    trained = {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    # Sharding optimisers hold flattened copies, in which case none of the model's parameters is there.
    sees_model = any(id(parameter) in trained for parameter in model.parameters())
    if sees_model and any(p.requires_grad and id(p) not in trained for layer in layers for p in layer.parameters()):
        raise DropAutError("The optimizer does not hold the AD networks' parameters. Build it after patch_model.")

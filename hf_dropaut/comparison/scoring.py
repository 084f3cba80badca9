"""Scoring a trainer on the test set, by its own `evaluate`, so that its collator, loss and metrics all apply."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import find_batch_size
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from ..batches import IGNORED_LABEL
from ..errors import brief
from ..trainers.attributes import replaced
from .interval import Estimate, jackknife
from .metrics import ACCURACY, LOG_LOSS, LOSS

if TYPE_CHECKING:
    from transformers import EvalPrediction, Trainer

_PREFIX = "test"
Step = tuple[Tensor | None, Any, Any]  # the loss, the logits and the labels


def score_trainer(trainer: "Trainer", test: object) -> dict[str, Estimate]:
    """The trainer's own metrics in its order, then accuracy and log-loss if there are classes, then the loss."""
    return Evaluation(trainer, is_rehearsal=False).run(test)


class Evaluation:
    """One call of `evaluate`. It keeps a few numbers for each row, and logits only for `compute_metrics`.

    A rehearsal scores a model that has hardly trained. `compute_metrics` may then fail, as a ratio of no answers does.
    """

    def __init__(self, trainer: "Trainer", *, is_rehearsal: bool) -> None:
        self.trainer = trainer
        self.is_rehearsal = is_rehearsal
        self.prediction_step = trainer.prediction_step
        self.compute_metrics = trainer.compute_metrics
        self.lacks_own_metrics = False
        self.dataset: object = None  # the test set as the trainer has prepared it
        self.batch_losses: list[tuple[float, int]] = []  # each with its number of rows
        self.row_figures: list[Tensor] = []
        self.may_have_classes = not _is_language_model(trainer.accelerator.unwrap_model(trainer.model))
        self.own: dict[str, float] = {}
        self.own_without_group: dict[str, tuple[float, ...]] = {}

    def run(self, test: object) -> dict[str, Estimate]:
        trainer = self.trainer
        with ExitStack() as stack:
            stack.enter_context(replaced(trainer, "prediction_step", self._step))
            if self.compute_metrics is not None:
                stack.enter_context(replaced(trainer, "compute_metrics", self._metrics))
            # No callback may act on test scores, and every run must see all the rows in one order.
            stack.enter_context(replaced(trainer.callback_handler, "callbacks", []))
            stack.enter_context(replaced(trainer.args, "dataloader_drop_last", False))
            stack.enter_context(replaced(trainer.args, "train_sampling_strategy", "random"))
            # A loader with persistent workers would be reused.
            stack.enter_context(replaced(trainer.args, "dataloader_persistent_workers", False))
            trainer.evaluate(test, metric_key_prefix=_PREFIX)
        self.dataset = getattr(trainer.callback_handler.eval_dataloader, "dataset", test)

        scores = {name: Estimate(value, self.own_without_group.get(name, ())) for name, value in self.own.items()}
        if self.may_have_classes and self.row_figures:
            counts, losses, correct = torch.cat(self.row_figures).numpy().T
            if counts.any() and not np.isnan(correct).any():
                scores.setdefault(ACCURACY, Estimate.of_ratio(correct, counts))
            if counts.any():
                scores[LOG_LOSS] = Estimate.of_ratio(losses, counts)
        if self.batch_losses:
            means, sizes = np.array(self.batch_losses).T
            scores.setdefault(LOSS, Estimate.of_ratio(means * sizes, sizes))
        return scores

    def _step(self, model: nn.Module, inputs: Mapping[str, Any], prediction_loss_only: bool, **options: Any) -> Step:
        names = self.trainer.label_names
        truth = inputs.get(names[0]) if len(names) == 1 else None
        self.may_have_classes &= isinstance(truth, Tensor) and not _repeats_the_input(truth, inputs.get("input_ids"))
        size = find_batch_size(inputs) or self.trainer.args.eval_batch_size

        needs_logits = self.may_have_classes or not prediction_loss_only
        loss, logits, labels = self.prediction_step(model, inputs, not needs_logits, **options)
        if loss is not None and not (loss.isnan() and _is_unlabelled(truth)):
            self.batch_losses.append((float(loss), size))
        if self.may_have_classes:
            figures = _row_figures(self.trainer.model, logits, labels)
            self.may_have_classes = figures is not None
            if figures is not None:
                self.row_figures.append(figures)
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def _metrics(self, prediction: "EvalPrediction", *args: Any, **options: Any) -> Any:
        """The trainer's own metrics. One that adds up batch by batch cannot be asked about a part of the rows."""
        is_whole = not self.trainer.args.batch_eval_metrics and hasattr(prediction, "label_ids")
        if is_whole and not self.is_rehearsal:  # first, since the function may change its arguments
            self.own_without_group = self._without_each_group(prediction)
        try:
            result = self.compute_metrics(prediction, *args, **options)
        except Exception:
            if not self.is_rehearsal:
                raise
            self.lacks_own_metrics = True
            return {}
        self.own = _numbers(result)
        return result

    def _without_each_group(self, prediction: "EvalPrediction") -> dict[str, tuple[float, ...]]:
        are_batches = not self.trainer.args.eval_do_concat_batches

        def measure(kept: np.ndarray) -> dict[str, float]:
            names = ("predictions", "label_ids", "inputs", "losses")
            parts = {name: _select(getattr(prediction, name), kept, are_batches) for name in names}
            return _numbers(self.compute_metrics(type(prediction)(**parts)))

        try:
            with warnings.catch_warnings(action="ignore"):
                return jackknife(_count_rows(prediction.label_ids, are_batches), measure)
        except Exception as error:
            message = f"compute_metrics failed on a part of the test rows ({brief(error)})."
            warnings.warn(f"{message} Its interval is over seeds alone.", stacklevel=2)
            return {}


def _is_language_model(model: nn.Module) -> bool:
    """Also under an adapter. Its logits are large, and its accuracy is not what it is judged by."""
    can_generate: Callable[[], bool] = getattr(model, "can_generate", bool)
    return can_generate() or any(type(module).__name__.endswith("ForMaskedLM") for module in model.modules())


def _repeats_the_input(labels: Tensor, token_ids: object) -> bool:
    """As a language model's labels do, which the model itself shifts."""
    if not isinstance(token_ids, Tensor) or token_ids.shape != labels.shape or _is_unlabelled(labels):
        return False
    return bool(((labels == token_ids) | (labels == IGNORED_LABEL)).all())


def _is_unlabelled(labels: object) -> bool:
    return isinstance(labels, Tensor) and bool((labels == IGNORED_LABEL).all())


def _row_figures(model: nn.Module, logits: object, labels: object) -> Tensor | None:
    """(rows, 3): the number of predictions, their summed log-loss, and how many are right. None without classes.

    A multi-label model has no one accuracy, so its last column is NaN.
    """
    if isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.is_floating_point()):
        return None
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    logits = logits.float()
    labels = labels.to(logits.device)
    if problem == "multi_label_classification" and labels.shape == logits.shape:
        is_labelled = labels >= 0
        losses = binary_cross_entropy_with_logits(logits, labels.float(), reduction="none") * is_labelled
        correct = torch.full_like(losses, torch.nan)
    elif _are_classes(logits, labels) and problem != "regression":
        labels = labels.reshape(logits.shape[:-1]).long()
        is_labelled = labels >= 0
        losses = cross_entropy(logits.flatten(0, -2), labels.clamp_min(0).flatten(), reduction="none")
        losses = losses.view_as(labels).masked_fill(~is_labelled, 0)
        correct = logits.argmax(-1) == labels
    else:
        return None
    columns = [column.reshape(len(labels), -1).float().sum(1) for column in (is_labelled, losses, correct)]
    return torch.stack(columns, 1).cpu().double()


def _are_classes(logits: Tensor, labels: Tensor) -> bool:
    if labels.is_floating_point() or logits.ndim < 2 or logits.shape[-1] < 2:
        return False
    return labels.shape in (logits.shape[:-1], (*logits.shape[:-1], 1)) and bool((labels < logits.shape[-1]).all())


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {
        str(name).removeprefix("eval_"): float(value)
        for name, value in (metrics or {}).items()
        if isinstance(value, Real) or getattr(value, "shape", None) == ()
    }


def _count_rows(values: Any, are_batches: bool) -> int:
    if are_batches:
        return sum(_count_rows(batch, False) for batch in values)
    if isinstance(values, Mapping):
        return _count_rows(next(iter(values.values())), False)
    return _count_rows(values[0], False) if isinstance(values, tuple | list) else len(values)


def _select(values: Any, kept: np.ndarray, are_batches: bool) -> Any:
    """A copy of the kept rows of an array, of nested arrays, or of a list of batches of them."""
    if values is None:
        return None
    if are_batches:
        ends = np.cumsum([_count_rows(batch, False) for batch in values])
        masks = np.split(kept, ends[:-1])
        return [_select(batch, mask, False) for batch, mask in zip(values, masks, strict=True) if mask.any()]
    if isinstance(values, Mapping):
        return {name: _select(value, kept, False) for name, value in values.items()}
    if isinstance(values, tuple | list):
        return type(values)(_select(value, kept, False) for value in values)
    return values[: len(kept)][kept]  # the last batch's loss is repeated to a whole batch

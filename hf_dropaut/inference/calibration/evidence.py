"""The held-out pass: which layer gives the logits, and each row's loss at each temperature."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...batches import logits_of, to_device
from ...errors import DropAutError
from .head import CannotCalibrateError, check_head, linear_layers, problem_type, trace_head
from .sample import LABEL_KEYS, Batch, split_labels
from .temperature import LossCurves

_NOT_CLASSES = "the labels are not classes of the model's logits"
_ONE_HOT = "the labels are one-hot, which could mean a softmax or sigmoids, so give each row's class as a number"
_NOT_LOGITS = "the model's outputs look like estimates of the labels, as in a regression, and not like logits"


@dataclass(frozen=True)
class Evidence:
    """What a pass found. `doubts` are reasons not to calibrate that count only if they hold of all the rows."""

    head: str
    curves: LossCurves
    doubts: set[str]


def read_evidence(model: nn.Module, batches: Iterable[Batch]) -> Evidence | None:
    """Run the model on each batch, and keep none of its logits. None if no row has a label."""
    head = None
    parts = []
    is_declared = problem_type(model) == "multi_label_classification"
    is_one_hot = True
    raw_error = 0.0  # how much further the outputs are from yes-or-no labels than their sigmoids are
    for batch in batches:
        inputs, labels = split_labels(to_device(model, batch))
        if not isinstance(labels, Tensor):
            raise CannotCalibrateError('the held-out batches have no tensor of "labels", and are not (inputs, labels)')
        candidates = linear_layers(model) if head is None else [head]
        name, logits = trace_head(model, candidates, partial(_logits, model, inputs, labels))
        if head is None:
            check_head(model, name, logits)
            head = name
        labels = labels.to(logits.device)
        if labels.numel() == logits.numel():
            answers = _answers(logits, labels)
            parts.append(LossCurves.of_answers(logits, answers))
            if not is_declared:
                is_one_hot &= logits.shape[-1] > 1 and bool((answers.sum(-1) == 1).all())
                errors = (logits.float() - answers).square() - (logits.float().sigmoid() - answers).square()
                raw_error += float(errors[answers >= 0].sum())
                continue
        else:
            parts.append(LossCurves.of_classes(logits, _classes(logits, labels)))
        is_one_hot = False

    if head is None or not any(len(part.counts) for part in parts):
        return None
    doubts = {doubt for doubt, holds in ((_ONE_HOT, is_one_hot), (_NOT_LOGITS, raw_error < 0)) if holds}
    return Evidence(head, LossCurves.joined(parts), doubts)


def _logits(model: nn.Module, inputs: Any, labels: Tensor) -> Tensor:
    """The model's logits. It gets the labels only if it demands them, and no column that it does not take."""
    signature = inspect.signature(model.forward)
    parameters = signature.parameters
    args = []
    kwargs = {}
    if not isinstance(inputs, Mapping):
        args = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        kwargs = dict(inputs)
    else:
        kwargs = {key: value for key, value in inputs.items() if key in parameters}
    for key in LABEL_KEYS:
        if key in parameters and parameters[key].default is inspect.Parameter.empty:
            kwargs[key] = labels
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CannotCalibrateError(f"the held-out batches do not fit the model's forward ({error})") from None
    output = model(*args, **kwargs)
    try:
        logits = logits_of(getattr(output, "logits", output))
    except DropAutError:
        raise CannotCalibrateError("the model returns no logits") from None
    if logits.ndim == 0:
        raise CannotCalibrateError("the model returns no logits")
    return logits


def _classes(logits: Tensor, labels: Tensor) -> Tensor:
    """One class for each prediction, shaped as the logits without their last axis."""
    width = logits.shape[-1]
    is_shaped = labels.squeeze().shape == logits[..., 0].squeeze().shape
    if labels.is_floating_point() or width == 1 or not is_shaped or (labels.long() >= width).any():
        raise CannotCalibrateError(_NOT_CLASSES)
    return labels.reshape(logits.shape[:-1]).long()


def _answers(logits: Tensor, labels: Tensor) -> Tensor:
    """A 1 or a 0 for each logit, or -100 for no answer."""
    answers = labels.float()
    is_shaped = labels.squeeze().shape == logits.squeeze().shape
    if not is_shaped or not ((answers == 0) | (answers == 1) | (answers == -100)).all():
        raise CannotCalibrateError(_NOT_CLASSES)
    return answers.reshape(logits.shape)

"""Running any model on a batch: a mapping of keyword arguments, or `(inputs, labels)` for a plain module."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from torch import Tensor, nn

from .errors import DropAutError

IGNORED_LABEL = -100

LossFunction = Callable[[Any, Any], float | Tensor]  # of a model and a batch


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each module back its own mode: a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(any(training for _, training in modes))  # some modules clear a cache here
        for module, training in modes:
            module.training = training


@contextmanager
def forked_rng(device: torch.device) -> Iterator[None]:
    """Afterwards the generators of Python, NumPy, the CPU and `device` are as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    is_accelerator = device.type not in ("cpu", "meta")
    with torch.random.fork_rng(
        [device] if is_accelerator else [], device_type=device.type if is_accelerator else "cpu"
    ):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside distributed and `torch.compile` wrappers."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return model if inner is model else unwrap(inner)


def to_device(model: nn.Module, batch: Any) -> Any:
    return send_to_device(dict(batch) if isinstance(batch, Mapping) else batch, device_of(model))


def run(model: nn.Module, batch: Any) -> tuple[Any, Tensor | None]:
    """The model's output on the batch, and the batch's labels."""
    inputs, labels = to_device(model, batch), None
    if isinstance(inputs, tuple | list) and len(inputs) == 2 and _required_arguments(model) < 2:
        inputs, labels = inputs
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        labels = inputs.pop("labels", inputs.pop("label", labels))
        if labels is not None and _writes_text(model) and not _predicts_next_token(model):
            inputs["labels"] = labels  # an encoder-decoder makes its decoder's inputs from them
        return model(**inputs), labels
    return (model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)), labels


def logits_of(output: Any) -> Tensor:
    """The class scores in a model's output."""
    logits = output.get("logits") if isinstance(output, Mapping) else output
    if isinstance(logits, tuple | list):
        logits = next((item for item in logits if isinstance(item, Tensor) and item.ndim > 0), None)
    if not isinstance(logits, Tensor):
        raise DropAutError("The model returns no logits. Use a model with a classification or language-model head.")
    return logits


def class_scores(logits: Tensor) -> Tensor:
    """Logits in fp32 or better, with a column for each class: a single logit z stands for (0, z)."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def labelled_rows(model: nn.Module, rows: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    """Pair each prediction (a row on the last axis) with its class, as (n, width) and (n,)."""
    if labels is None:
        raise DropAutError("The batch has no labels. Give a mapping with a 'labels' key, or (inputs, labels).")
    if not is_class_labels(rows, labels):
        raise DropAutError(
            f"Expected one whole-number class per prediction, but got {labels.dtype} labels of shape "
            f"{tuple(labels.shape)}. Regression and multi-label targets are not supported."
        )
    if _predicts_next_token(model):
        rows, labels = rows[:, :-1], labels[:, 1:]
    rows, labels = rows.reshape(-1, rows.shape[-1]), labels.reshape(-1).long()
    return rows[labels != IGNORED_LABEL], labels[labels != IGNORED_LABEL]


def is_class_labels(rows: Tensor, labels: Tensor) -> bool:
    return not labels.is_floating_point() and labels.numel() * rows.shape[-1] == rows.numel()


def _writes_text(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def _predicts_next_token(model: Any) -> bool:
    return _writes_text(model) and not model.config.is_encoder_decoder


def _required_arguments(model: nn.Module) -> int:
    parameters = inspect.signature(unwrap(model).forward).parameters.values()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)

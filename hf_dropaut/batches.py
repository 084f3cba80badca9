"""Running any model on a batch: a mapping of keyword arguments, or `(inputs, labels)` for a plain module."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel, find_batch_size, has_offloaded_params, send_to_device
from torch import Tensor, nn

from .errors import DropAutError

IGNORED_LABEL = -100
LABEL_KEYS = ("labels", "label")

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
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators that data sets and samplers draw from, for a while. Those of the devices are left alone."""
    with forked_rng(torch.device("cpu")):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def held_out_pass(model: nn.Module, *loaders: object) -> Iterator[None]:
    """Run the model without a trace on its training: no gradients, eval mode, and random numbers of its own.

    The generators of the `loaders` are put back too, since the training loader may share one.
    """
    with torch.inference_mode(False), torch.no_grad(), eval_mode(model), ExitStack() as stack:
        for device in {device_of(model), *(parameter.device for parameter in model.parameters())}:
            stack.enter_context(forked_rng(device))
        for loader in loaders:
            if isinstance(generator := getattr(loader, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        stack.callback(torch.clear_autocast_cache)  # casts made here carry no gradient
        yield
    for module in model.modules():  # FSDP2 would keep the gathered weights through the next optimiser step
        if callable(reshard := getattr(type(module), "reshard", None)):
            reshard(module)


def device_of(model: nn.Module) -> torch.device:
    """Where the model's inputs go. Offloaded weights lie on the meta device, and fetch their inputs from the CPU."""
    device = torch.device("cpu")
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        device = tensor.device
        if not tensor.is_meta:
            return device
    return torch.device("cpu") if any(map(has_offloaded_params, model.modules())) else device


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside distributed and `torch.compile` wrappers."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return model if inner is model else unwrap(inner)


def to_device(model: nn.Module, batch: Any) -> Any:
    return send_to_device(dict(batch) if isinstance(batch, Mapping) else batch, device_of(model))


def run(model: nn.Module, batch: Any, *, with_labels: bool = False) -> tuple[Any, Any]:
    """The model's output on the batch, and the batch's labels or None.

    The model gets no column that it does not take. It gets the labels if it needs them, or `with_labels` if it can.
    """
    parameters = inspect.signature(unwrap(model).forward).parameters
    takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    needed = [name for name, parameter in parameters.items() if _is_required(parameter)]
    inputs = to_device(model, batch)
    labels = None
    if isinstance(inputs, Mapping) or len(set(needed) - set(LABEL_KEYS)) < 2:  # or else a pair is two inputs
        inputs, labels = split_labels(inputs)
    args = []
    kwargs = {}
    if isinstance(inputs, Mapping):
        inputs, inner_labels = split_labels(inputs)
        labels = labels if inner_labels is None else inner_labels
        kwargs = {key: value for key, value in inputs.items() if takes_anything or key in parameters}
    else:
        args = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    if labels is not None:
        kwargs |= {key: labels for key in LABEL_KEYS if key in needed or (with_labels and key in parameters)}
        if writes_text(model) and not _predicts_next_token(model):
            kwargs["labels"] = labels  # an encoder-decoder makes its decoder's inputs from them
    return model(*args, **kwargs), labels


def split_labels(batch: Any) -> tuple[Any, Any]:
    """A batch's inputs, and its labels or None."""
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        return inputs, next((batch[key] for key in LABEL_KEYS if key in batch), None)
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    return batch, None


def count_rows(batch: object) -> int:
    """0 if the batch starts with something other than a tensor."""
    with suppress(TypeError, ValueError, IndexError):
        return find_batch_size(batch)
    return 0


def loss_in(output: Any) -> Tensor | None:
    """The loss in a model's output, if it has one."""
    if isinstance(output, tuple | list):
        return next((item for item in output if isinstance(item, Tensor) and item.ndim == 0), None)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def logits_of(output: Any) -> Tensor:
    """The class scores in a model's output."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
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
    if labels.is_floating_point() or labels.numel() * rows.shape[-1] != rows.numel():
        raise DropAutError(
            f"Expected one whole-number class per prediction, but got {labels.dtype} labels of shape "
            f"{tuple(labels.shape)}. Regression and multi-label targets are not supported."
        )
    if _predicts_next_token(model):
        rows, labels = rows[:, :-1], labels[:, 1:]
    rows, labels = rows.reshape(-1, rows.shape[-1]), labels.reshape(-1).long()
    return rows[labels != IGNORED_LABEL], labels[labels != IGNORED_LABEL]


def writes_text(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def _predicts_next_token(model: Any) -> bool:
    return writes_text(model) and not model.config.is_encoder_decoder


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic

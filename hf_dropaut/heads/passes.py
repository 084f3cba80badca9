"""A pass over labelled batches that leaves no trace on training, and that all processes make together."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from ..batches import eval_mode, forked_rng, logits_of, to_device
from ..errors import DropAutError, brief
from .finding import UnsuitableHeadError, check_head, linear_layers, trace_head
from .sample import LABEL_KEYS, Batch, sample_batches, split_labels

NOT_CLASSES = "the labels are not classes of the model's logits"

Found = TypeVar("Found")


def read_in_every_process(
    model: nn.Module, batches: Iterable[Batch] | Batch, read: Callable[[nn.Module, Iterable[Batch]], Found | None]
) -> list[Found]:
    """What `read` found in each process that found anything. What stops one stops all, so none is left waiting."""
    failure: Exception | None = None
    found: Found | Exception | None
    try:
        with untraced(model, batches):
            found = read(model, sample_batches(batches))
    except UnsuitableHeadError as error:
        found = error
    except Exception as error:
        failure = error
        found = DropAutError(f"The pass failed in another process: {brief(error)}")

    everyone = [found]
    if distributed.is_available() and distributed.is_initialized():
        everyone *= distributed.get_world_size()
        distributed.all_gather_object(everyone, found)
    if failure is not None:
        raise failure
    for outcome in everyone:
        if isinstance(outcome, Exception):
            raise outcome
    return [outcome for outcome in everyone if outcome is not None and not isinstance(outcome, Exception)]


def run_to_head(model: nn.Module, batch: Batch, head: str | None) -> tuple[str, Tensor, Tensor]:
    """The head's name, the logits and the labels. Without `head`, it is looked for and checked."""
    inputs, labels = split_labels(to_device(model, batch))
    if not isinstance(labels, Tensor):
        raise UnsuitableHeadError('the batches have no tensor of "labels", and are not (inputs, labels)')
    candidates = linear_layers(model) if head is None else [head]
    name, logits = trace_head(model, candidates, partial(_logits, model, inputs, labels))
    if head is None:
        check_head(model, name, logits)
    return name, logits, labels.to(logits.device)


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
        raise UnsuitableHeadError(f"the batches do not fit the model's forward ({error})") from None
    output = model(*args, **kwargs)
    try:
        logits = logits_of(getattr(output, "logits", output))
    except DropAutError:
        raise UnsuitableHeadError("the model returns no logits") from None
    if logits.ndim == 0:
        raise UnsuitableHeadError("the model returns no logits")
    return logits


def classes_of(logits: Tensor, labels: Tensor) -> Tensor:
    """One class for each prediction, shaped as the logits without their last axis."""
    width = logits.shape[-1]
    is_shaped = labels.squeeze().shape == logits[..., 0].squeeze().shape
    if labels.is_floating_point() or width == 1 or not is_shaped or (labels.long() >= width).any():
        raise UnsuitableHeadError(NOT_CLASSES)
    return labels.reshape(logits.shape[:-1]).long()


@contextmanager
def untraced(model: nn.Module, batches: object) -> Iterator[None]:
    """No gradients, and eval mode. Afterwards, whatever a loader, a collator or the model draws from is as it was."""
    with torch.no_grad(), eval_mode(model), ExitStack() as stack:
        for device in {parameter.device for parameter in model.parameters()}:
            stack.enter_context(forked_rng(device))
        if isinstance(generator := getattr(batches, "generator", None), torch.Generator):
            stack.callback(generator.set_state, generator.get_state())
        yield

"""Sharpness-aware minimisation (Foret et al. 2021): each gradient is taken a little uphill of the weights.

It is noise on the weights, in the direction that hurts most. Each micro-batch of each process finds its own direction,
so nothing more passes between processes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..batches import device_of, forked_rng
from ..errors import DropAutError

DEFAULT, HIGH = "default", "high"
RADIUS = 0.05  # the length of the step uphill, over all trainable weights
NOTE = "Each gradient was taken in a second pass, a little uphill of the weights (sharpness-aware minimisation)."


def check_effort(effort: object) -> None:
    if effort not in (DEFAULT, HIGH):
        raise DropAutError(f"effort={effort!r}: use {DEFAULT!r} or {HIGH!r}.")


def check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.element_size() < 4:
            raise DropAutError(
                f"effort='high' moves the weights by less than {parameter.dtype} can hold, as in {name}. "
                "Load the model with dtype=torch.float32 and train it with bf16=True, or train an adapter."
            )


def backward_uphill(model: nn.Module, first: Callable[[], Tensor], second: Callable[[], object]) -> Tensor:
    """Add one micro-batch's gradient to those that the model holds, and return the loss at its own weights.

    Args:
        first: Computes the loss, calls backward and returns the loss. It must not share gradients between processes.
        second: The same on the same batch, as an ordinary step does. It draws the same random numbers.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    held = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        with forked_rng(device_of(model)):
            loss = first()
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    finally:
        for parameter, gradient in zip(parameters, held, strict=True):
            parameter.grad = gradient
    with _moved_uphill(gradients), _statistics_kept(model):
        second()
    return loss


@contextmanager
def _moved_uphill(gradients: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Any loss scale cancels, and if the gradients have overflowed, nothing moves.

    Each gradient's memory then keeps its weights. Subtracting the step again would round, and replicas would drift.
    """
    factor = (RADIUS / nn.utils.get_total_norm(gradients.values())).nan_to_num(0.0, 0.0)
    with torch.no_grad():
        for parameter, gradient in gradients.items():
            moved = parameter.addcmul(gradient.nan_to_num_(0.0), factor.to(gradient.device))
            gradient.copy_(parameter)
            parameter.copy_(moved)
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, kept in gradients.items():
                parameter.copy_(kept)


@contextmanager
def _statistics_kept(model: nn.Module) -> Iterator[None]:
    """BatchNorm's running statistics are to describe the model's own weights."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    saved = [(buffer, buffer.clone()) for module in norms for buffer in module.buffers(recurse=False)]
    yield
    for buffer, before in saved:
        buffer.copy_(before)

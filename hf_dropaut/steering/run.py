"""`Run`: what an adapter tells a `Steering` about one way to train."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from ..batches import device_of, eval_mode, forked_rng


class Run(Protocol):
    """One training run.

    Attributes:
        total_steps: Its length in optimiser steps.
        steps_per_pass: The steps until examples repeat. None if that has to be read from the model's inputs.
        source: The held-out examples, in words. None if there are none.
        has_reference: Whether passes without gradients are those of a reference model, which gets no dropout.
    """

    model: nn.Module
    total_steps: int
    steps_per_pass: int | None
    source: str | None
    has_reference: bool

    def held_out_loss(self, number: int) -> float | Tensor:
        """This process's loss on held-out batch `number`, computed as a training step's is."""

    def finish(self) -> str | None:
        """Do what is left once training has ended well, and say in a sentence what that was."""


@contextmanager
def aside(model: nn.Module) -> Iterator[None]:
    """Run the model without a trace on its training: no gradients, eval mode, and random numbers of its own."""
    with torch.inference_mode(False), torch.no_grad(), eval_mode(model), forked_rng(device_of(model)):
        yield
    for module in model.modules():  # FSDP2 would keep the gathered weights through the next optimiser step
        if callable(reshard := getattr(type(module), "reshard", None)):
            reshard(module)


def measure(run: Run, number: int) -> float | Tensor:
    """The loss on one held-out batch."""
    with aside(run.model):
        return run.held_out_loss(number)

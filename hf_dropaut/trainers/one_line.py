"""`steer`: the one line."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..errors import DropAutError, check_count
from ..layers.config import KindsChoice
from ..steering import Reading, Steering
from .loop import LoaderLoss, LossFunction


def steer(
    target: Any,
    *,
    held_out: Any = None,
    loss_fn: LossFunction | None = None,
    total_steps: int | None = None,
    kinds: KindsChoice | None = None,
    every: int | None = None,
    schedule: Sequence[Reading | Mapping[str, Any]] | None = None,
) -> Steering:
    """Give a model as much dropout as it needs, while it trains.

    A model that is not patched gets hooks for the length of the run, and its checkpoints stay stock.

    Args:
        target: Any Transformers `Trainer`, or a model. With a model, use the result as a context manager, and call
            its `step(loss)` after each optimiser step.
        held_out: Data that are never trained on, and are not the test set. For a trainer, a data set: by default its
            `eval_dataset`, or else a slice of its training set. For a model, a loader of batches of the training size.
        loss_fn: For a model, `loss_fn(model, batch)`, which computes the loss as training does.
        total_steps: For a model, the number of optimiser steps in the run.
        kinds: Kinds of dropout, as names or as a mapping to each one's rate at full strength.
        every: Optimiser steps between updates. By default from 4 to 64, by the length of the run.
        schedule: The `history` of an earlier run, to repeat over this one. It needs no held-out data.
    """
    steering = Steering(kinds=kinds, every=every, schedule=schedule)
    if schedule is not None and held_out is not None:
        raise DropAutError("A schedule is repeated as it is, so held_out would not be used. Pass one of the two.")
    if isinstance(target, nn.Module):
        check_count("total_steps", total_steps)
        if total_steps is None:
            raise DropAutError("Pass total_steps=, the number of optimiser steps in the run. It sets the rule's speed.")
        if held_out is None and schedule is None:
            raise DropAutError("Pass held_out=, a loader of batches that are never trained on.")
        held_out_loss = None if held_out is None else LoaderLoss(target, held_out, loss_fn)
        steering._begin(target, held_out_loss, "the batches of held_out", total_steps=total_steps)
        return steering

    from transformers import Trainer

    from .trainer import steer_trainer

    if not isinstance(target, Trainer):
        raise DropAutError(
            f"steer takes a Transformers Trainer or a model, not {type(target).__module__}.{type(target).__name__}. "
            "For any other trainer: with steer(model, held_out=..., loss_fn=..., total_steps=...) as steering."
        )
    if loss_fn is not None or total_steps is not None:
        raise DropAutError("A trainer has its own loss and length. Leave out loss_fn and total_steps.")
    steer_trainer(target, steering, held_out, needs_held_out=schedule is None)
    return steering

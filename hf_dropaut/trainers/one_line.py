"""`steer`: the one line."""

from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import nn

from ..batches import LossFunction
from ..errors import DropAutError, check_count
from ..layers.config import KindsChoice
from ..methods import Options
from ..methods.dropout.controller import Schedule
from ..patching.adapters import save_sites_with_prompts
from ..steering import Steering
from .loop_run import LoopRun

if TYPE_CHECKING:
    from transformers import Trainer


def steer(
    target: "Trainer | nn.Module",
    *,
    held_out: Any = None,
    train: Iterable[Any] | None = None,
    loss_fn: LossFunction | None = None,
    total_steps: int | None = None,
    kinds: KindsChoice | None = None,
    every: int | None = None,
    schedule: Schedule | None = None,
    epochs: float | None = None,
    calibrate: bool = True,
    head_start: bool = True,
    average: bool = True,
    skip_tokens: bool | float = False,
) -> Steering:
    """Give a run what it needs: dropout for a new model, a head start or an averaged adapter for a pretrained one.

    The model keeps its own dropout, and steering adds to it once examples repeat and the model overfits. A pretrained
    model gets no more unless `kinds` asks for it. Checkpoints stay stock, unless the model is patched.

    Args:
        target: Any Transformers `Trainer`, or a model. With a model, use the result as a context manager, and call
            its `step(loss)` after each optimiser step.
        held_out: Data that are never trained on, and are not the test set. For a trainer, a data set: by default its
            `eval_dataset`, or else a slice of its training set. For a model, a loader of batches of the training size.
        train: For a model, the training batches, from which a new head is started. They are read once more for that.
        loss_fn: For a model, `loss_fn(model, batch)`, which computes the loss as training does.
        total_steps: For a model, the number of optimiser steps in the run.
        kinds: Kinds of dropout, as names or as a mapping to each one's rate at full strength.
        every: Optimiser steps between updates. By default from 4 to 64, by the length of the run.
        schedule: The `history` of an earlier run, to repeat over this one. It needs no held-out data.
        epochs: The passes over the data in this run, where the inputs do not show it because they are augmented.
        calibrate: Whether a classifier or a tagger ends with a temperature, as `hf_dropaut.calibrate` fits it.
        head_start: Whether a pretrained model's new head begins as `hf_dropaut.start_head` sets it.
        average: Whether a language model's adapter may end as the mean of its weights over the run.
        skip_tokens: True, or a share of the blocks' work, to train a stock classifier faster. It ends on all tokens,
            and stays stock. A model that was patched with `skip_tokens` learns to skip without this.
    """
    options = Options(
        kinds=kinds,
        every=every,
        schedule=schedule,
        head_start=head_start,
        average=average,
        calibrate=calibrate,
        skip_tokens=skip_tokens,
    )
    steering = Steering(options)
    if schedule is not None and held_out is not None:
        raise DropAutError("A schedule is repeated as it is, so held_out would not be used. Pass one of the two.")
    if epochs is not None and not (isinstance(epochs, Real) and 0 < float(epochs) < float("inf")):
        raise DropAutError(f"epochs={epochs!r}: use the number of passes over the training data, such as 3.")
    if isinstance(target, nn.Module):
        check_count("total_steps", total_steps)
        if total_steps is None:
            raise DropAutError("Pass total_steps=, the number of optimiser steps in the whole run.")
        if held_out is None and schedule is None:
            raise DropAutError("Pass held_out=, a loader of batches that are never trained on.")
        run = LoopRun(target, train=train, held_out=held_out, loss_fn=loss_fn, total_steps=total_steps, epochs=epochs)
        run.require_held_out_loss()
        save_sites_with_prompts(target)
        steering.begin(run)
        steering.announce()
        return steering

    from transformers import Trainer

    from .trainer import steer_trainer

    if not isinstance(target, Trainer):
        raise DropAutError(
            f"steer takes a Transformers Trainer or a model, not {type(target).__module__}.{type(target).__name__}. "
            "For any other trainer: with steer(model, held_out=..., loss_fn=..., total_steps=...) as steering."
        )
    if any(argument is not None for argument in (train, loss_fn, total_steps)):
        raise DropAutError("A trainer has its own loss and length, and data. Leave out loss_fn, total_steps and train.")
    steer_trainer(target, steering, held_out, epochs, holds_out=schedule is None)
    return steering

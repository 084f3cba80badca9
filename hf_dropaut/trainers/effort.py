"""`effort="high"` for a `Trainer`: its own `training_step`, twice for each micro-batch."""

import copy
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from ..errors import DropAutError
from ..steering.sharpness import backward_uphill, check_weights
from .attributes import figures_kept, replaced
from .held_out import Batch


def check_two_passes(trainer: Trainer) -> None:
    steps_in_backward = any(word in trainer.args.optim for word in ("lomo", "layerwise"))
    is_split = any(type(parameter).__name__ == "DTensor" for parameter in trainer.model.parameters())
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_split or steps_in_backward:
        raise DropAutError(
            "effort='high' needs whole gradients, which sharded training and optimisers that step during backward do "
            "not keep. Leave it out, or train with DDP and an ordinary optimiser."
        )
    check_weights(trainer.model)


def two_passes(trainer: Trainer) -> AbstractContextManager[None]:
    training_step = trainer.training_step

    def step_uphill(model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        def first() -> Tensor:
            with trainer.accelerator.no_sync(model):
                return training_step(model, copy.copy(inputs), *args, **kwargs)

        def second() -> None:
            with figures_kept(trainer):
                training_step(model, inputs, *args, **kwargs)

        return backward_uphill(model, first, second)

    return replaced(trainer, "training_step", step_uphill)

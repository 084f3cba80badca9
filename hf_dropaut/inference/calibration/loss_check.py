"""Checking that a model's loss is one under which a temperature changes no prediction."""

import torch
from torch import Tensor, nn

from ...batches import LossFunction, loss_in, run, to_device
from ...heads.finding import UnsuitableHeadError
from ...heads.sample import Batch


def own_loss(model: nn.Module, batch: Batch) -> Tensor | float:
    """The loss that a model of the user's computes, or 0. One of Transformers would write into its config."""
    if type(model).forward.__module__.startswith(("transformers.", "peft.")):
        return 0.0
    loss = loss_in(run(model, batch, with_labels=True)[0])
    return 0.0 if loss is None else loss


def require_loss_of_logits(model: nn.Module, head: str, batch: Batch, loss_fn: LossFunction) -> None:
    """Raise if the loss weighs a prediction's logits against anything but its label, as a CRF's does.

    What the model then predicts depends on their scale. It shows in the slope of the loss at one prediction, which
    then changes with another prediction or with a weight.
    """
    outputs: list[Tensor] = []

    def start_graph(layer: nn.Module, args: object, output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # only from here, so that no activation of the body is kept
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    with torch.no_grad(), model.get_submodule(head).register_forward_hook(start_graph):
        loss = loss_fn(model, to_device(model, batch))
        if not (outputs and isinstance(loss, Tensor) and loss.requires_grad):
            return
        logits = outputs[0]
        (slopes,) = torch.autograd.grad(loss.sum(), logits, create_graph=True, materialize_grads=True)
        steepest = slopes.float().square().sum(-1).flatten().max(0).values
        if not steepest.requires_grad:
            return
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        by_logit, *by_weight = torch.autograd.grad(steepest, [logits, *weights], allow_unused=True)
    predictions_involved = 0 if by_logit is None else int(by_logit.abs().sum(-1).count_nonzero())
    if predictions_involved > 1 or any(change is not None for change in by_weight):
        raise UnsuitableHeadError("the loss reads more than each prediction's own logits, so predictions could change")

"""Noticing a patch that came after an optimiser or DDP took its list of the model's parameters."""

import warnings
from collections.abc import Iterable

import torch
from torch import distributed, nn

from ... import processes
from ...errors import DropAutError
from ...layers import LevelDropout, all_layers


def check_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimiser that holds the model's parameters, but not those of its AD networks."""
    held = {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    ours = [parameter for layer in all_layers(model).values() for parameter in layer.parameters()]
    # Sharding optimisers hold flattened copies, in which case none of the model's parameters is there.
    sees_model = any(id(parameter) in held for parameter in model.parameters())
    if sees_model and any(parameter.requires_grad and id(parameter) not in held for parameter in ours):
        raise DropAutError("The optimizer does not hold the AD networks' parameters. Build it after patch_model.")


def check_networks_learn(layers: Iterable[LevelDropout]) -> None:
    """A steered AD network's last bias starts at zero, and then moves alike in every process.

    Nothing leads from a model to its optimiser or to DDP, so in a user's loop this shows only after some steps.
    """
    found = (getattr(layer, "bias", None) for layer in layers)
    biases = [bias for bias in found if type(bias) is nn.Parameter and bias.requires_grad]  # not sharded ones
    if not biases:
        return
    if not any(bias.any() for bias in biases) and all(bias.grad is not None and bias.grad.any() for bias in biases):
        warnings.warn(
            "The AD networks get gradients but do not change. Build the optimizer after patch_model.", stacklevel=5
        )
    if processes.count() > 1:
        extremes = torch.stack([biases[0].sum(), -biases[0].sum()])
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        if extremes.sum() > 0:
            raise DropAutError("The AD networks differ between processes. Patch the model first, then wrap it in DDP.")

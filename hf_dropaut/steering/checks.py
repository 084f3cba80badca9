"""Noticing a patch that came after an optimiser or DDP took its list of the model's parameters.

Nothing leads from a model to either, so this shows only once training is under way.
"""

import warnings
from collections.abc import Iterable

import torch
from torch import distributed, nn

from ..errors import DropAutError
from ..layers import LevelDropout


def check_networks_learn(layers: Iterable[LevelDropout]) -> None:
    """A steered AD network's last bias starts at zero, and then moves alike in every process."""
    found = (getattr(layer, "bias", None) for layer in layers)
    biases = [bias for bias in found if type(bias) is nn.Parameter and bias.requires_grad]  # not sharded ones
    if not biases:
        return
    if not any(bias.any() for bias in biases) and all(bias.grad is not None and bias.grad.any() for bias in biases):
        warnings.warn(
            "The AD networks get gradients but do not change. Build the optimizer after patch_model.", stacklevel=4
        )
    if distributed.is_available() and distributed.is_initialized():
        extremes = torch.stack([biases[0].sum(), -biases[0].sum()])
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        if extremes.sum() > 0:
            raise DropAutError("The AD networks differ between processes. Patch the model first, then wrap it in DDP.")

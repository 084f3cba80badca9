"""Moving the dropout levels by the gap between held-out and training loss, and reading them back."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .batches import eval_mode, run, unwrap
from .errors import DropAutError
from .layers import AutoDropout, named_layers
from .layers.base import PATIENCE

STEERING_INTERVAL = 5  # optimiser steps between updates
TOLERANCE = 0.07  # a held-out loss up to 15% over the training loss is no reason for more dropout
NOISE_BUDGET = 8.0  # for the sum of rate / (1 - rate) over the sites: the relative variance that dropout adds


def held_out_size(batch_size: int) -> int:
    """Half a training batch: its forward pass then costs about 3% of the five steps before it."""
    return max(1, batch_size // 2)


class RateSteering:
    """Raises the dropout levels while a model overfits, and lowers them while it does not.

    Each update adds `gain * ((held_out - train) / (held_out + train) - 0.07)` to every level, within its bounds.
    Noise adds up from site to site, so without a `constraint`, n sites stop at a rate of 8 / (8 + n), or at their
    starting rate if that is higher.
    Fixed and paper-mode layers have no level to steer and are left alone.
    """

    def __init__(self, model: nn.Module, *, gain: float = 1.6) -> None:
        if not gain > 0:
            raise DropAutError(f"gain={gain!r}: use a positive number. The default is 1.6.")
        self.gain = gain
        self.layers = [layer for layer in named_layers(model, required=True).values() if layer.steered]
        self.bounds = [_level_bounds(layer, len(self.layers)) for layer in self.layers]
        for layer in self.layers:  # with gradient accumulation, the first update may be many passes away
            layer.patience = layer.patience and 10 * PATIENCE

    @torch.no_grad()
    def update(self, train_loss: float | Tensor, held_out_loss: float | Tensor) -> None:
        """Steer once. Call this about every 5 optimiser steps, on every process.

        Both values must come from the same loss function. If either is not finite, nothing moves.

        Args:
            train_loss: The mean loss of the recent training steps, with dropout on.
            held_out_loss: The loss in eval mode on one batch that is never trained on.
        """
        if not self.layers:
            return
        device = self.layers[0].level.device
        losses = torch.stack([torch.as_tensor(x).to(device, torch.float32).mean() for x in (train_loss, held_out_loss)])
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(losses)
        gap = (losses[1] - losses[0]) / losses.abs().sum()
        step = self.gain * (gap - TOLERANCE).nan_to_num(0.0, 0.0, 0.0)
        for layer, bounds in zip(self.layers, self.bounds, strict=True):
            layer.level.add_(step.to(layer.level.device)).clamp_(*bounds)
            layer.patience = None


def _level_bounds(layer: AutoDropout, sites: int) -> tuple[float, float]:
    low, high = layer.level_bounds
    if layer.settings.constraint is None:
        high = min(high, max(math.log(NOISE_BUDGET / sites), layer.starting_level))
    return low, high


def drop_rates(model: nn.Module, batch: Any = None) -> dict[str, float]:
    """Each site's mean drop rate on `batch`, padding aside, or its level if there is no batch.

    Paper mode has no level: without a batch it reports the rate of a fresh network, 0.5 or the nearest allowed.
    """
    layers = named_layers(unwrap(model), required=True)
    if batch is None:
        return {name: float(layer.level.sigmoid().clamp(*layer.bounds)) for name, layer in layers.items()}
    return {name: float(rates.mean()) for name, rates in unit_statistics(model, batch)[0].items()}


def unit_statistics(model: nn.Module, batch: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """For each site that runs on `batch`: every unit's mean drop rate, and its mean activation."""
    model = unwrap(model)
    rates, activations = {}, {}
    is_text = isinstance(batch, Mapping) and batch.get("attention_mask") is not None

    def record(name: str, layer: AutoDropout, args: tuple[Tensor, ...]) -> None:
        values = torch.stack([layer.drop_rate(args[0]).float(), args[0].float()], -1)
        values = values.movedim(layer.dim % args[0].ndim, -2)  # (..., width, 2)
        mask = batch.get("decoder_attention_mask" if "decoder" in name else "attention_mask") if is_text else None
        if mask is not None and mask.shape == values.shape[:-2]:
            values = values[mask.to(values.device).bool()]
        rates[name], activations[name] = values.reshape(-1, layer.width, 2).mean(0).cpu().unbind(-1)

    layers = named_layers(model, required=True)
    with torch.no_grad(), eval_mode(model), ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        run(model, batch)
    ran = [name for name in layers if name in rates]
    return {name: rates[name] for name in ran}, {name: activations[name] for name in ran}

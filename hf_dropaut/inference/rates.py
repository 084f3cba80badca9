"""Reading a model's drop rates."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import eval_mode, run, unwrap
from ..layers import AutoDropout, all_layers, named_layers
from ..skipping import all_tokens


def drop_rates(model: nn.Module, batch: Any = None) -> dict[str, float]:
    """Each site's mean drop rate on `batch`, padding aside, or its level if there is no batch.

    Paper mode has no level: without a batch it reports the rate of a fresh network, 0.5 or the nearest allowed.
    """
    layers = all_layers(unwrap(model), required=True)
    if batch is None:
        return {name: layer.rate for name, layer in layers.items()}
    measured = unit_statistics(model, batch)[0]
    return {
        name: float(measured[name].mean()) if name in measured else layer.rate
        for name, layer in layers.items()
        if name in measured or not isinstance(layer, AutoDropout)
    }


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
    with torch.no_grad(), eval_mode(model), all_tokens(model), ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        run(model, batch)
    ran = [name for name in layers if name in rates]
    return {name: rates[name] for name in ran}, {name: activations[name] for name in ran}

"""The loop over a backbone's stock blocks, and the steps that can come between them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .config import CLUSTER, WHOLE, KeepRates
from .cuts import CUTS, drop, room_for
from .families import Family, Inputs
from .refusals import real_tokens
from .scorers import TokenScorers
from .slots import Slots, all_slots, padding_last

Step = Callable[[Tensor, Slots], tuple[Tensor, Slots]]


def run_blocks(
    backbone: Any, family: Family, inputs: Inputs, steps: Mapping[int, Step], states: list[Tensor] | None = None
) -> tuple[Tensor, list[Slots]]:
    """Return the last hidden state at full length, and the slots that each block computed.

    Args:
        steps: What to do before a block, by the block's index.
        states: A list that gets each block's output, at full length.
    """
    x = family.embed(backbone, inputs)
    is_real = real_tokens(inputs, x, family)
    if is_real is not None and family.reads_text and getattr(backbone.config, "classifier_pooling", None) == "mean":
        x, slots = padding_last(x, is_real)
    else:
        slots = all_slots(x, is_real)

    computed = []
    for index, block in enumerate(family.blocks_of(backbone)):
        if index in steps:
            x, slots = steps[index](x, slots.to(x.device))
        if index in steps or index == 0:
            call = family.block_call(backbone, inputs, x, slots)
        x = call(block, x)
        computed.append(slots)
        if states is not None:
            states.append(slots.lengthen(x))

    if family.last_norm is not None:
        x = getattr(backbone, family.last_norm)(x)
    return slots.lengthen(x), computed


def skipping_steps(scorers: TokenScorers, rates: KeepRates, prefix: int, *, reads_text: bool) -> dict[int, Step]:
    """A cut at each site that keeps less than the one before it."""
    return {
        block: partial(_skip, scorers, site, rates, prefix, reads_text)
        for site, (block, keep) in enumerate(zip(scorers.skip_config.blocks, rates.keep, strict=False))
        if keep < (WHOLE, *rates.keep)[site]
    }


def _skip(
    scorers: TokenScorers, site: int, rates: KeepRates, prefix: int, reads_text: bool, x: Tensor, slots: Slots
) -> tuple[Tensor, Slots]:
    floor = scorers.skip_config.floor
    if not torch.compiler.is_compiling() and x.shape[1] <= floor:  # a graph must also serve longer rows
        return x, slots
    log_needs = scorers(site, x.detach())
    if rates.merge_method == CLUSTER:  # the others only rank by it
        log_needs = log_needs + scorers.bias[site].to(x.device)
    room = room_for(slots, (rates.keep[site], WHOLE), floor, prefix, rounds=reads_text and x.is_cuda)
    return CUTS[rates.merge_method](x, slots, log_needs, room)


def remove_patches(layer: Any, x: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    """Token dropout that shortens the sequence (PatchDropout, Liu et al. 2022)."""
    prefix, tokens = layer.prefix_tokens, x.shape[1]
    width = prefix + max(1, round((1 - layer.rate) * (tokens - prefix)))
    if width >= tokens:
        return x, slots
    room = room_for(slots, (width, tokens), prefix + 1, prefix)
    return drop(x, slots, torch.rand(x.shape[:2], device=x.device), room)


def zero_patches(layer: Any, x: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
    """Token dropout for passes whose length it cannot change."""
    return layer(x), slots

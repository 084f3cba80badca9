"""Putting token scorers and patch dropout into a model's loop, and taking them out again."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..batches import device_of
from ..errors import DropAutError
from .backbones import SLOT, STATE, Override, loop_state, restore_if_idle
from .config import KeepRates, SkipConfig
from .families import backbones_in, family_of
from .refusals import can_loop, why_not, why_not_attention
from .scorers import TokenScorers
from .slots import Slots


def new_scorers(backbone: nn.Module, config: SkipConfig) -> TokenScorers:
    with torch.inference_mode(False):  # or nothing could write to them later
        scorers = TokenScorers(config, family_of(backbone).width_of(backbone)).train(backbone.training)
        return scorers if scorers.weight.is_meta else scorers.to(device_of(backbone))


def attach(model: nn.Module, config: SkipConfig) -> TokenScorers:
    """Give the model scorers that it keeps. They skip nothing until they have learned."""
    (backbone,) = backbones_in(model)
    backbone.add_module(SLOT, scorers := new_scorers(backbone, config))
    loop_state(backbone)
    return scorers


def attach_stored(model: nn.Module, config: SkipConfig) -> bool:
    """Give a model that is being loaded its scorers, unless it is no longer the kind of model that they were for."""
    reason = why_not(model)
    if reason is None:
        (backbone,) = backbones_in(model)
        if len(family_of(backbone).blocks_of(backbone)) == config.depth:
            attach(model, config)
            reason = why_not_attention(backbone)  # which the user can change, so the scorers stay
        else:
            reason = "it has another number of blocks"
    if reason is not None:
        warnings.warn(f"This model will read all tokens, although it was saved skipping: {reason}.", stacklevel=2)
    return scorers_of(model) is not None


def detach(model: nn.Module, *, patch_dropout: bool = False) -> None:
    """Remove the scorers, and if asked the patch dropout."""
    for backbone in _looping(model):
        if hasattr(backbone, SLOT):
            delattr(backbone, SLOT)
        if patch_dropout:
            backbone.dropaut_loop.find_patch_dropout = None
        restore_if_idle(backbone)


@contextmanager
def lent(backbone: nn.Module, **fields: Any) -> Iterator[None]:
    """Set these fields of the backbone's `LoopState` for a while. A stock backbone is stock again afterwards."""
    state = loop_state(backbone)
    before = {name: getattr(state, name) for name in fields}
    vars(state).update(fields)
    try:
        yield
    finally:
        vars(state).update(before)
        restore_if_idle(backbone)


def drop_patches_in_loop(backbone: nn.Module, find_layer: Callable[[Any], Any], until: ExitStack | None = None) -> bool:
    """Let the loop run the token dropout that `find_layer(backbone)` gives. False if the backbone can have no loop."""
    if not can_loop(backbone):
        return False
    if until is None:
        loop_state(backbone).find_patch_dropout = find_layer
    else:
        until.enter_context(lent(backbone, find_steered_dropout=find_layer))
    return True


def scorers_of(model: nn.Module) -> TokenScorers | None:
    """The scorers that the model keeps, if any."""
    return next((getattr(backbone, SLOT).active for backbone in _looping(model) if hasattr(backbone, SLOT)), None)


@contextmanager
def using(model: nn.Module, rates: KeepRates, trace: list[list[Slots]] | None = None) -> Iterator[None]:
    """Run this caller's passes at these rates."""
    with ExitStack() as stack:
        for backbone in _looping(model):
            variable = backbone.dropaut_loop.override
            stack.callback(variable.reset, variable.set(Override(rates, trace)))
        yield


@contextmanager
def all_tokens(model: nn.Module) -> Iterator[None]:
    """Make the model read all its tokens in the calls inside this block. Other threads' calls go on skipping.

    A model that does not skip is left as it is.
    """
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1 and scorers_of(model) is not None:
        raise DropAutError("DataParallel calls the model from threads of its own. Pass and call model.module instead.")
    threads = [backbone.dropaut_loop.thread for backbone in _looping(model)]
    for thread in threads:
        thread.all_tokens = getattr(thread, "all_tokens", 0) + 1
    try:
        with using(model, KeepRates()):
            yield
    finally:
        for thread in threads:
            thread.all_tokens -= 1


def _looping(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if STATE in vars(module)]

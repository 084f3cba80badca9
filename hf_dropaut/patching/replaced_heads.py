"""Keeping the head's site when a user replaces the head, as in `model.classifier = nn.Linear(...)`."""

import warnings
from dataclasses import replace
from functools import cache

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..layers import AutoDropout, LevelDropout
from .attach import SLOT, attach, element_layer


@cache
def watch_heads() -> None:
    """Notice replaced heads from now on. A plain module has no hook for that, so this one is for all modules."""
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    try:
        old = nn.Module.__getattr__(parent, name)  # a wrapper's own method may not work before it is built
    except AttributeError:
        return
    if child is None or not isinstance(old, nn.Module) or isinstance(old, LevelDropout):
        return
    heads = [layer for layer in old.modules() if isinstance(layer, AutoDropout) and layer.site and layer.site.head]
    first = next((module for module in child.modules() if isinstance(module, nn.Linear)), None)
    if not heads or first is None or any(isinstance(module, LevelDropout) for module in child.modules()):
        return
    layer = heads[0]
    if getattr(old, SLOT, None) is not layer or layer.site.side != "input":
        warnings.warn(f"The new {name} has no automatic dropout. Replace the head first, then patch.", stacklevel=4)
        return
    if layer.width != first.in_features:
        fresh = element_layer(first.in_features, layer.settings).to(layer.level.device).train(layer.training)
        fresh.site = replace(layer.site, width=fresh.width)
        fresh.own_rate = layer.own_rate
        fresh.max_rate = layer.max_rate
        layer = fresh
    layer.set_scale(None)  # it was fitted to the old weights
    attach(child.train(layer.training), "input", layer)

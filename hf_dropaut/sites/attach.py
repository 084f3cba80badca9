"""Putting layers into a model, and taking them out again.

A layer becomes a child of the module at its site, named `dropaut` or `dropaut_KIND`, and a hook there runs it. The
stock dropout stays in place with p = 0. So no module moves, and every stock tensor keeps its name.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ..errors import DropAutError
from ..layers import AutoDropout, LevelDropout, all_layers, build_layer
from ..layers.config import DEFAULT_RATE, DropAutConfig
from ..layers.kinds import ELEMENT, KINDS
from ..layers.noise import MAX_RATE
from .resolve import lookup
from .site import SCALE_ONLY, STOCK, Site, join

SLOT = "dropaut"
_STOCK_RATE, _HOOKS = "stock_p", "dropaut_hooks"


class CallOrder(nn.Module):
    """Gives each call of a dropout module its own layer, counting from the start of its parent's forward pass."""

    def __init__(self, calls: int, rate: float) -> None:
        super().__init__()
        self.calls = nn.ModuleList(nn.Dropout(rate) for _ in range(calls))
        self.position: dict[int, int] = {}  # by thread

    @staticmethod
    def _thread() -> int:
        return 0 if torch.compiler.is_compiling() else threading.get_ident()

    def restart(self) -> None:
        self.position[self._thread()] = 0

    def forward(self, x: Tensor) -> Tensor:
        index = self.position.get(self._thread(), len(self.calls))
        if index >= len(self.calls) and not torch.compiler.is_compiling() and ModuleTracker().is_bw:
            raise DropAutError(
                "Activation checkpointing replayed only some calls of a shared dropout module. "
                "Checkpoint its whole parent module, or give each call its own nn.Dropout."
            )
        self.position[self._thread()] = index + 1
        return self.calls[index % len(self.calls)](x)


def slot_of(kind: str) -> str:
    return SLOT if kind == ELEMENT else f"{SLOT}_{kind}"


def slots() -> list[str]:
    return list(map(slot_of, KINDS))


def layer_path(site: Site) -> str:
    inside = "" if site.side == "self" else slot_of(site.kind) if site.calls == 1 else f"{SLOT}.calls.{site.call}"
    return join(site.path, inside)


def _drop_input(slot: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (getattr(module, slot)(args[0]), *args[1:])


def _drop_output(slot: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    layer = getattr(module, slot)
    return (layer(output[0]), *output[1:]) if isinstance(output, tuple) else layer(output)


def _restart_calls(parent: nn.Module, args: tuple[Any, ...]) -> None:
    for child in parent.children():
        if isinstance(child, nn.Dropout) and hasattr(slot := getattr(child, SLOT, None), "restart"):
            slot.restart()  # type: ignore[union-attr]


def stock_rate(model: nn.Module, site: Site) -> float:
    """The rate that the unpatched model drops with at this site."""
    if site.dropout is None:
        return 0.0
    dropout: Any = model.get_submodule(site.dropout)
    return getattr(dropout, _STOCK_RATE, dropout.p)


def _make_layer(model: nn.Module, site: Site, settings: DropAutConfig | None) -> LevelDropout:
    own = min(stock_rate(model, site), MAX_RATE)
    if settings is None or site.role == SCALE_ONLY:
        settings = DropAutConfig("fixed", rate=own)
    elif settings.rate is None and settings.mode != "paper" and own > 0:
        low, high = settings.constraint or (0.0, 1.0)
        settings = replace(settings, rate=min(max(own, low), high))
    layer: LevelDropout
    if site.kind == ELEMENT:
        layer = build_layer(site.width, settings, site.dim)
    else:
        layer = LevelDropout(site.kind, DEFAULT_RATE, steered=settings.variant != "fixed")
    layer.site = site
    neighbour = _nearest_parameter(model, site.path)
    return layer if neighbour is None else layer.to(neighbour.device, neighbour.dtype)


def install(model: nn.Module, sites: Sequence[Site], settings: DropAutConfig | None) -> None:
    """Give each of the model's sites the layer that its role asks for, unless it has one.

    A site that shares its stock dropout with a patched one, but is not patched itself, keeps the stock rate.
    """
    for site in sites:  # blocks may have been removed, which renumbers the others
        if site.role != STOCK and isinstance(layer := lookup(model, layer_path(site)), LevelDropout):
            layer.site = site
    present = all_layers(model)
    absent = [site for site in sites if site.role != STOCK and site.name not in present]
    layers = {site.name: _make_layer(model, site, settings) for site in absent}
    for layer in [layer for layer in layers.values() if isinstance(layer, AutoDropout)][1:]:
        layer.patience = None  # one warning about missing steering is enough
    silenced = {site.dropout for site in absent} - {None}
    for site in sites:
        if site.name in layers:
            _place(model, site, layers[site.name])
        elif site.dropout in silenced and not hasattr(model.get_submodule(site.path), SLOT):
            _place(model, site, nn.Dropout(stock_rate(model, site)))
    for path in silenced:
        dropout: Any = model.get_submodule(str(path))
        setattr(dropout, _STOCK_RATE, getattr(dropout, _STOCK_RATE, dropout.p))
        dropout.p = 0.0


def attach(host: nn.Module, side: str, layer: nn.Module, slot: str = SLOT) -> None:
    if not hasattr(host, slot) and side == "input":
        _keep_handle(host, host.register_forward_pre_hook(partial(_drop_input, slot)))
    elif not hasattr(host, slot):
        _keep_handle(host, host.register_forward_hook(partial(_drop_output, slot)))
    host.add_module(slot, layer.train(host.training))


def _keep_handle(host: nn.Module, handle: Any) -> None:
    """On the module itself, so that a copy of it has handles to its own hooks."""
    vars(host).setdefault(_HOOKS, []).append(handle)


def _place(model: nn.Module, site: Site, layer: nn.Module) -> None:
    host: Any = model.get_submodule(site.path)
    if site.calls == 1:
        attach(host, site.side, layer, slot_of(site.kind))
        return
    if not hasattr(host, SLOT):
        attach(host, site.side, CallOrder(site.calls, stock_rate(model, site)))
        parent = model.get_submodule(site.path.rpartition(".")[0])
        _keep_handle(parent, parent.register_forward_pre_hook(_restart_calls))
    host.dropaut.calls[site.call] = layer.train(host.training)


def uninstall(model: nn.Module) -> None:
    """Remove all that `install` added."""
    for module in list(model.modules()):
        for slot in dict(module.named_children()).keys() & slots():
            delattr(module, slot)
        if _STOCK_RATE in vars(module):
            module.p = vars(module).pop(_STOCK_RATE)
        for handle in vars(module).pop(_HOOKS, ()):
            handle.remove()


def _nearest_parameter(model: nn.Module, path: str) -> Tensor | None:
    """A floating-point parameter as close to `path` as there is one. A model may span devices and dtypes."""
    while True:
        found = next((p for p in model.get_submodule(path).parameters() if p.is_floating_point()), None)
        if found is not None or not path:
            return found
        path = path.rpartition(".")[0]

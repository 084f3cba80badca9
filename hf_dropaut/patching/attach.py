"""Putting layers into a model, and taking them out again.

A layer becomes a child of the module at its site, named `dropaut` or `dropaut_KIND`, and a hook there runs it. The
stock dropout stays in place with p = 0. So no module moves, and every stock tensor keeps its name.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from .. import skipping
from ..batches import device_of
from ..errors import DropAutError
from ..layers import AutoDropout, LevelDropout, build_layer, named_layers
from ..layers.config import DropAutConfig
from ..layers.kinds import ELEMENT, KINDS
from ..sites.families import family_of
from ..sites.hooks import on_input, on_output
from ..sites.layers import SILENCED_RATES, plain_layer, stock_rate, with_starting_rate
from ..sites.modules import lookup, nearest_parameter, unadapted
from ..sites.site import SCALE_ONLY, STOCK, Site, join, max_rates_of
from .migrations.format_1 import add_stored_network

SLOT = "dropaut"
_HOOKS = "dropaut_hooks"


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
    """The names of all the child modules that patching adds."""
    return [*map(slot_of, KINDS), skipping.SLOT]


def layer_path(site: Site) -> str:
    if site.side == "self":
        return site.path
    return join(site.path, slot_of(site.kind) if site.calls == 1 else f"{SLOT}.calls.{site.call}")


def _drop_input(slot: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return on_input(getattr(module, slot), args, kwargs)


def _drop_output(slot: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return on_output(getattr(module, slot), output)


def _layer_in_training(host: str, slot: str, backbone: nn.Module) -> nn.Module | None:
    layer = getattr(getattr(backbone, host), slot, None)
    return layer if layer is not None and layer.training else None


def _restart_calls(parent: nn.Module, args: tuple[Any, ...]) -> None:
    for child in parent.children():
        if isinstance(child, nn.Dropout) and hasattr(slot := getattr(child, SLOT, None), "restart"):
            slot.restart()  # type: ignore[union-attr]


def element_layer(width: int, settings: DropAutConfig, dim: int = -1) -> AutoDropout:
    layer = build_layer(width, settings, dim)
    if settings.variant == "level":
        layer.register_load_state_dict_pre_hook(add_stored_network)
    return layer


def _make_layer(model: nn.Module, site: Site, settings: DropAutConfig | None, family: str) -> LevelDropout:
    own = stock_rate(model, site)
    if settings is None or site.role == SCALE_ONLY:
        settings = DropAutConfig("fixed", rate=own)
    max_rate = (max_rates_of(site.kind, family) | max_rates_of(settings.kinds, family))[site.kind]
    layer: LevelDropout
    if site.kind == ELEMENT:
        layer = element_layer(site.width, with_starting_rate(settings, site, own), site.dim)
    else:
        rate = own if settings.is_steered or site.follows_config else max_rate
        layer = plain_layer(model, site, rate, steered=settings.is_steered)
        layer.own_rate = own
    layer.max_rate = max_rate
    layer.is_chosen = settings.kinds is not None
    layer.site = site
    if site.idle:  # DDP would wait for its gradients
        layer.requires_grad_(False)
    neighbour = nearest_parameter(model, site.path)
    if neighbour is None:
        return layer
    device = device_of(model) if neighbour.is_meta else neighbour.device  # offloaded weights lie on the meta device
    return layer.to(layer.level.device if layer.level.is_meta else device, neighbour.dtype)


def install(model: nn.Module, sites: Sequence[Site], settings: DropAutConfig | None) -> None:
    """Give each of the model's sites the layer that its role asks for, unless it has one.

    A site that shares its stock dropout with a patched one, but is not patched itself, keeps the stock rate.
    """
    absent = []
    for site in (site for site in sites if site.role != STOCK):
        if isinstance(layer := unadapted(lookup(model, layer_path(site))), LevelDropout):
            layer.site = site  # blocks may have been removed, which renumbers the others
        else:
            absent.append(site)
    family = family_of(model) if absent else ""
    layers = {site.name: _make_layer(model, site, settings, family) for site in absent}
    for layer in [layer for layer in layers.values() if isinstance(layer, AutoDropout)][1:]:
        layer.patience = None  # one warning about missing steering is enough
    silenced = {path for site in absent for path in site.stock_rates}
    for site in sites:
        if site.name in layers:
            _place(model, site, layers[site.name])
        elif silenced.intersection(site.stock_rates) and not hasattr(lookup(model, site.path), slot_of(site.kind)):
            _place(model, site, _stock_stand_in(model, site))
    for path in silenced:
        _silence(model, path)
    for element in named_layers(model).values():
        element.belong_to(model)


def _stock_stand_in(model: nn.Module, site: Site) -> nn.Module:
    own = stock_rate(model, site)
    return nn.Dropout(own) if site.kind == ELEMENT else plain_layer(model, site, own, steered=False)


def _silence(model: nn.Module, path: str) -> None:
    """Set the stock rate at `path` to 0, and keep its value on its module."""
    owner, _, name = path.rpartition(".")
    module = lookup(model, owner)
    if hasattr(module, name):  # a model that is loaded with a rate of 0 may have built no dropout there
        vars(module).setdefault(SILENCED_RATES, {}).setdefault(name, getattr(module, name))
        setattr(module, name, 0.0)


def attach(host: nn.Module, side: str, layer: nn.Module, slot: str = SLOT) -> None:
    if not hasattr(host, slot) and side == "input":
        _keep_handle(host, host.register_forward_pre_hook(partial(_drop_input, slot), with_kwargs=True))
    elif not hasattr(host, slot):
        _keep_handle(host, host.register_forward_hook(partial(_drop_output, slot)))
    host.add_module(slot, layer.train(host.training))


def _keep_handle(host: nn.Module, handle: Any) -> None:
    """Store the handle on the module itself, so that a copy of the module can remove its own hooks."""
    vars(host).setdefault(_HOOKS, []).append(handle)


def _place(model: nn.Module, site: Site, layer: nn.Module) -> None:
    host: Any = model.get_submodule(site.path)
    backbone, _, name = site.path.rpartition(".")
    find_layer = partial(_layer_in_training, name, slot_of(site.kind))
    if site.shortens and skipping.drop_patches_in_loop(lookup(model, backbone), find_layer):
        host.add_module(slot_of(site.kind), layer.train(host.training))
        return
    if site.calls == 1:
        attach(host, site.side, layer, slot_of(site.kind))
        return
    if not hasattr(host, SLOT):
        attach(host, site.side, CallOrder(site.calls, stock_rate(model, site)))
        parent = model.get_submodule(site.path.rpartition(".")[0])
        _keep_handle(parent, parent.register_forward_pre_hook(_restart_calls))
    host.dropaut.calls[site.call] = layer.train(host.training)


def uninstall(model: nn.Module) -> None:
    """Remove all that `install` added, and any token scorers."""
    skipping.detach(model, patch_dropout=True)
    for module in list(model.modules()):
        for slot in dict(module.named_children()).keys() & slots():
            delattr(module, slot)
        for name, rate in vars(module).pop(SILENCED_RATES, {}).items():
            setattr(module, name, rate)
        for handle in vars(module).pop(_HOOKS, ()):
            handle.remove()

"""Putting layers into a model, and taking them out again.

A layer becomes the child `dropaut` of the module at its site, and a hook there runs it. The stock dropout stays
in place with p = 0. So no module moves, and every stock tensor keeps its name.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..config import DropAutConfig
from ..errors import DropAutError
from ..layers import AutoDropout, build_layer
from .sites import Site

SLOT = "dropaut"
_STOCK_RATE = "stock_p"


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
        if index >= len(self.calls) and not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise DropAutError(
                "Activation checkpointing replayed only some calls of a shared dropout module. "
                "Checkpoint its whole parent module, or give each call its own nn.Dropout."
            )
        self.position[self._thread()] = index + 1
        return self.calls[index % len(self.calls)](x)


def _drop_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (module.dropaut(args[0]), *args[1:])


def _drop_output(module: Any, args: tuple[Any, ...], output: Any) -> Any:
    return (module.dropaut(output[0]), *output[1:]) if isinstance(output, tuple) else module.dropaut(output)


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


def make_layer(model: nn.Module, site: Site, settings: DropAutConfig | None) -> AutoDropout:
    """The site's layer. Without settings it drops exactly as the stock model does, and only holds a scale vector."""
    own = min(stock_rate(model, site), 0.999)
    holds_scale_only = settings is None
    if settings is None:
        settings = DropAutConfig("fixed", rate=own)
    elif settings.rate is None and settings.mode != "paper" and own > 0:
        low, high = settings.constraint or (0.0, 1.0)
        settings = replace(settings, rate=min(max(own, low), high))
    layer = build_layer(site.width, settings, site.dim)
    layer.site, layer.holds_scale_only = site, holds_scale_only
    neighbour = _nearest_parameter(model, site.path)
    return layer if neighbour is None else layer.to(neighbour.device, neighbour.dtype)


def install(model: nn.Module, sites: Sequence[Site], layers: Mapping[str, AutoDropout]) -> None:
    """Install `layers`, which are keyed by site name. `sites` lists all the model's sites.

    A site that shares its stock dropout with a patched one, but is not patched itself, keeps the stock rate.
    """
    for layer in list(layers.values())[1:]:
        layer.patience = None  # one warning about missing steering is enough
    silenced = {site.dropout for site in sites if site.name in layers} - {None}
    for site in sites:
        if site.name in layers:
            _place(model, site, layers[site.name])
        elif site.dropout in silenced and not hasattr(model.get_submodule(site.path), SLOT):
            _place(model, site, nn.Dropout(stock_rate(model, site)))
    for path in silenced:
        dropout: Any = model.get_submodule(str(path))
        setattr(dropout, _STOCK_RATE, getattr(dropout, _STOCK_RATE, dropout.p))
        dropout.p = 0.0


def attach(host: nn.Module, side: str, layer: nn.Module) -> None:
    if not hasattr(host, SLOT):
        host.register_forward_pre_hook(_drop_input) if side == "input" else host.register_forward_hook(_drop_output)
    host.add_module(SLOT, layer.train(host.training))


def _place(model: nn.Module, site: Site, layer: nn.Module) -> None:
    host: Any = model.get_submodule(site.path)
    if site.calls == 1:
        attach(host, site.side, layer)
        return
    if not hasattr(host, SLOT):
        attach(host, site.side, CallOrder(site.calls, stock_rate(model, site)))
        model.get_submodule(site.path.rpartition(".")[0]).register_forward_pre_hook(_restart_calls)
    host.dropaut.calls[site.call] = layer.train(host.training)


def uninstall(model: nn.Module) -> None:
    """Leave the stock model. A layer that was placed by hand becomes an `nn.Dropout` at its level."""
    for module in list(model.modules()):
        if SLOT in module._modules:
            delattr(module, SLOT)
        if _STOCK_RATE in vars(module):
            module.p = vars(module).pop(_STOCK_RATE)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_drop_input, _drop_output, _restart_calls)]:
                del hooks[key]
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, AutoDropout):
            model.set_submodule(path, nn.Dropout(float(layer.level.sigmoid())).train(layer.training))


def _nearest_parameter(model: nn.Module, path: str) -> Tensor | None:
    """A floating-point parameter as close to `path` as there is one. A model may span devices and dtypes."""
    while True:
        found = next((p for p in model.get_submodule(path).parameters() if p.is_floating_point()), None)
        if found is not None or not path:
            return found
        path = path.rpartition(".")[0]

"""Finding the automatic dropout layers of a model."""

from collections import Counter
from typing import Any

from torch import nn

from ..errors import DropAutError
from .element import AutoDropout
from .level import LevelDropout


def all_layers(model: nn.Module, *, required: bool = False) -> dict[str, LevelDropout]:
    """The layers in use, of every kind, by site name.

    A layer goes by its module path if it was placed by hand, or if two patched models in one share its name.
    """
    idle = {id(layer) for module in model.modules() for copy in _idle_copies(module) for layer in copy.modules()}
    found = [(path, m) for path, m in model.named_modules() if isinstance(m, LevelDropout) and id(m) not in idle]
    found = [(path, layer) for path, layer in found if not (layer.site and layer.site.idle)]
    if required and not found:
        raise DropAutError(f"{type(model).__name__} has no automatic dropout. Call hf_dropaut.patch_model on it first.")
    names = Counter(layer.site.name for _, layer in found if layer.site)
    found.sort(key=lambda item: item[1].site.order if item[1].site else 0)
    return {layer.site.name if layer.site and names[layer.site.name] == 1 else path: layer for path, layer in found}


def named_layers(model: nn.Module, *, required: bool = False) -> dict[str, AutoDropout]:
    """The element layers among them: those with a width, which can hold a scale vector and an AD network."""
    layers = all_layers(model, required=required)
    return {name: layer for name, layer in layers.items() if isinstance(layer, AutoDropout)}


def _idle_copies(module: Any) -> list[nn.Module]:
    """PEFT keeps the original of a module that it saves, and a copy for each adapter. Only one of them runs."""
    children = dict(module.named_children())
    copies, original = children.get("modules_to_save"), children.get("original_module")
    if not isinstance(copies, nn.ModuleDict) or original is None:
        return []
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in copies]
    running = copies[active[0]] if active else original
    return [copy for copy in (original, *copies.values()) if copy is not running]

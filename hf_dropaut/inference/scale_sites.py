"""Layers to hold scale vectors: the ones a model has, and new ones that drop exactly as its stock dropout did."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import DropAutError
from ..layers import AutoDropout, named_layers
from ..layers.kinds import ELEMENT
from ..patching.attach import install, layer_path
from ..patching.classes import become_patched
from ..patching.configs import read_record
from ..patching.discovery import discover_sites
from ..patching.models import PatchedModel
from ..sites.resolve import table_sites
from ..sites.site import SCALE_ONLY, Site, select


def scale_layers(model: Any, patterns: Sequence[str] | None, batch: Any) -> dict[str, AutoDropout]:
    """The layers at the matching sites, or at the classifier's input. Those that are absent are installed."""
    if hasattr(model, "merge_and_unload"):
        raise DropAutError("This model has PEFT adapters. Fit scale vectors on model.merge_and_unload().")
    known = read_record(model.config).sites_of(model) if isinstance(model, PatchedModel) else table_sites(model)
    sites = known or _discover(model, batch)
    candidates = [site for site in sites if site.kind == ELEMENT]
    chosen = select(candidates, patterns) if patterns else _classifier_input(model, candidates)
    new = {site.name for site in chosen} - named_layers(model).keys()
    sites = [replace(site, role=SCALE_ONLY) if site.name in new else site for site in sites]
    if new and isinstance(model, PreTrainedModel):
        record = read_record(model.config)
        become_patched(model, replace(record, discovered=record.discovered or not known).describing(model, sites))
    install(model, sites, None)
    layers = named_layers(model)
    return {site.name: layers[site.name] for site in chosen}


def _discover(model: nn.Module, batch: Any) -> list[Site]:
    """The sites of a model without a table row. Layers that were placed by hand learn who their neighbours are."""
    layers = named_layers(model)
    names = {id(layer): name for name, layer in layers.items()}
    sites = []
    for site in discover_sites(model, batch):
        if site.side == "self":
            layer: Any = model.get_submodule(site.path)
            layer.site = layer.site or site
            site = replace(layer.site, name=names[id(layer)], head=site.head or layer.site.head)
        sites.append(site)
    return sites


def _classifier_input(model: nn.Module, sites: Sequence[Site]) -> list[Site]:
    found = [site for site in sites if site.head] or [site for site in sites if site.name == "decoder.output"]
    if not found:
        raise DropAutError(f"{type(model).__name__} has no linear classifier. Name the sites to fit with sites=.")
    return found[-1:]


def owner_of(model: nn.Module, layer: AutoDropout) -> nn.Module | None:
    """The module that the paths in the layer's site are relative to: `model`, or a patched model inside it."""
    site = layer.site
    if site is None:
        return None
    suffix = "." + layer_path(site)
    path = "." + next(path for path, module in model.named_modules() if module is layer)
    return model.get_submodule(path.removesuffix(suffix)[1:]) if path.endswith(suffix) else None

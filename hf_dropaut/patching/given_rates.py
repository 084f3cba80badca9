"""Rates that are given on loading, as in `from_pretrained(path, hidden_dropout_prob=0.3)`. They beat the stored ones.

A field's name does not say which sites it rules. So the model is built again, without weights, with other values in
those fields, and its rates are compared.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..layers import all_layers
from ..sites.finding import patchable_sites
from ..sites.layers import stock_rate
from ..sites.site import Site
from .configs import changed_rate_fields, forget_changes, forget_patch

_UNLIKELY_RATE = 0.432109


def with_given_rates(model: Any, sites: Sequence[Site]) -> list[Site]:
    """Mark each site whose rate was given, and point it at today's dropout: some is only built above a rate of 0."""
    if not changed_rate_fields(model.config):
        return list(sites)
    present = {site.name: site for site in patchable_sites(model) if site.stock_rates}
    sites = list(sites)
    for index, site in enumerate(sites):
        if not site.stock_rates and (now := present.get(site.name)):
            sites[index] = replace(site, dropout=now.dropout, rates=now.rates)
    given = _sites_given_a_rate(model, sites)
    return [replace(site, follows_config=True) if site.name in given else site for site in sites]


def obey_given_rates(model: Any) -> None:
    """After the stored levels are loaded, put each site whose rate was given back at that rate."""
    layers = [layer for layer in all_layers(model).values() if layer.site]
    given = _sites_given_a_rate(model, [layer.site for layer in layers])
    for layer in layers:
        if layer.site.name in given:
            layer.set_rate(layer.starting_rate)
    forget_changes(model.config)


def _sites_given_a_rate(model: Any, sites: Sequence[Site]) -> set[str]:
    """Return the names of the sites whose rate comes from a field that was set after the config was read."""
    fields = changed_rate_fields(model.config)
    if not fields:
        return set()
    config = copy.deepcopy(model.config)
    forget_patch(config)
    for name in fields:
        setattr(config, name, _other_rate(getattr(config, name)))
    with torch.device("meta"):
        other = model.stock_class(config)
    return {site.name for site in sites if stock_rate(model, site) != stock_rate(other, site)}


def _other_rate(value: Any) -> Any:
    if isinstance(value, Mapping):  # timm's `model_args`
        return {name: _other_rate(inner) if "drop" in name else inner for name, inner in value.items()}
    if value is None or type(value) in (int, float):
        return _UNLIKELY_RATE
    return value

"""The layer that a site gets, and the dropout that the model already has there."""

import re
from dataclasses import replace

from torch import nn

from ..layers import LevelDropout
from ..layers.config import DropAutConfig, checked_kinds
from ..layers.kinds import ELEMENT, TOKEN
from ..layers.noise import MAX_RATE
from .modules import lookup, unadapted
from .site import Site

SILENCED_RATES = "stock_rates"  # the attribute in which a patched module keeps the rates that were set to 0
_POSITIONS = re.compile(r"wpe|(^|_)pos(itions?|itional)?($|_?emb|_?enc)")


def stock_rate(model: nn.Module, site: Site) -> float:
    """The rate that the unpatched model drops with at this site."""
    for path in site.stock_rates:
        owner_path, _, name = path.rpartition(".")
        if (owner := lookup(model, owner_path)) is not None:
            rate = vars(owner).get(SILENCED_RATES, {}).get(name, getattr(owner, name, 0.0))
            return min(rate or 0.0, MAX_RATE)
    return 0.0


def with_starting_rate(settings: DropAutConfig, site: Site, own: float) -> DropAutConfig:
    """Set `rate` to the site's own, unless the user gave one: as `rate`, or in `kinds` for fixed dropout.

    `rate_if_zero` stays in the result only if it has become the rate.
    """
    if settings.mode == "paper":
        return settings
    lifted = settings.rate_if_zero if settings.uses_rate_if_zero and not (own or site.follows_config) else None
    named = None if settings.is_steered or settings.kinds is None else checked_kinds(settings.kinds)[ELEMENT]
    choices = [own] if site.follows_config else [settings.rate, named, lifted, own]
    rate = next(choice for choice in choices if choice is not None)
    low, high = settings.constraint or (0.0, 1.0)
    return replace(settings, rate=min(max(rate, low), high), rate_if_zero=lifted if rate > low else None)


def plain_layer(model: nn.Module, site: Site, rate: float, *, steered: bool) -> LevelDropout:
    """A layer of the site's kind, with no scale vector and no AD network."""
    layer = LevelDropout(site.kind, rate, steered=steered)
    layer.site = site
    layer.dim = site.dim
    layer.prefix_tokens = site.spared
    layer.fills = site.kind == TOKEN and _lacks_positions(model, site.path)
    return layer


def _lacks_positions(model: nn.Module, path: str) -> bool:
    """Whether the module at `path` embeds words, and has no embedding of positions beside it."""
    if not isinstance(unadapted(lookup(model, path)), nn.Embedding):
        return False
    parent = lookup(model, path.rpartition(".")[0])
    beside = (*parent.named_children(), *parent.named_parameters(recurse=False))
    return not any(_POSITIONS.search(name) for name, _ in beside)

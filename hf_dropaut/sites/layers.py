"""The layer that a site gets, and the dropout that the model already has there."""

import re

from torch import nn

from ..layers import LevelDropout
from ..layers.kinds import TOKEN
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

"""Drop rates by kind of dropout, since a model has dozens of sites and those of a kind have much the same rate."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from hf_dropaut.layers.kinds import ELEMENT, KINDS

Rates = TypeVar("Rates")


def by_kind(by_site: Mapping[str, Rates]) -> dict[str, list[Rates]]:
    kinds = defaultdict(list)
    for site, rates in by_site.items():
        suffix = site.rpartition(".")[2]
        kinds[suffix if suffix in KINDS else ELEMENT].append(rates)
    return kinds


def range_of(rates: list[float]) -> str:
    """A mean over sites could be a rate that none of them has."""
    return " to ".join(dict.fromkeys(f"{rate:.3f}" for rate in (min(rates), max(rates))))

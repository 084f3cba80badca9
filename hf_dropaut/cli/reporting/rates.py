"""Drop rates by site, without the repeats: under steering, all sites of a kind have the same."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

Rates = TypeVar("Rates", bound=Hashable)


def without_repeats(by_site: Mapping[str, Rates]) -> dict[str, Rates]:
    """Sites with equal values become one entry, named as in "embeddings and 12 more"."""
    sites = defaultdict(list)
    for site, rates in by_site.items():
        sites[rates].append(site)
    return {first + (f" and {len(others)} more" if others else ""): rates for rates, (first, *others) in sites.items()}

"""`Site`: one kind of dropout at one place in one model."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from ..errors import DropAutError
from ..layers.config import DropAutConfig, KindsChoice, checked_kinds
from ..layers.kinds import ELEMENT, KINDS, UNLISTED_MAX_RATE

HEAD = "head"
PATCHED, SCALE_ONLY, STOCK = "patched", "scale", "stock"


@dataclass(frozen=True)
class Site:
    """Paths are relative to the patched model."""

    name: str  # what users call the site
    order: int  # its position in the forward pass
    path: str  # the module whose input or output is dropped
    side: str  # "input", "output", or "self" for a layer that was placed by hand
    width: int  # the number of features
    dim: int = -1  # the axis that they lie on
    dropout: str | None = None  # the stock dropout module that the site stands in for
    rates: tuple[str, ...] = ()  # the paths of any other attributes that hold a rate which it stands in for
    call: int = 0  # which of the `calls` calls of the module this is
    calls: int = 1
    sink: str | None = None  # a linear layer that alone reads the result, so that a scale vector can be folded into it
    source: tuple[str, ...] = ()  # modules and parameters whose sum is dropped, which can absorb a vector instead
    head: bool = False  # whether this is the classifier's input
    default: bool = True  # whether the site is patched when `sites` is None
    place: str = "hidden"  # "hidden" states, a residual "branch", an "embedding", or the model's "input" or a "lora"'s
    spared: int = 0  # how many tokens at the start are never dropped
    shortens: bool = False  # whether dropped tokens can leave the sequence
    optional: bool = False  # whether a state dict may lack the site's layer
    idle: bool = False  # whether the call never comes, in a block that the model runs several times. Files hold it.
    follows_config: bool = False  # whether its rate was given on loading, and so goes before any in the settings
    kind: str = ELEMENT  # a key of `layers.kinds.KINDS`
    role: str = STOCK  # PATCHED; SCALE_ONLY to drop as the stock model does, and only hold a vector; STOCK for no layer

    @property
    def stock_rates(self) -> tuple[str, ...]:
        """The attributes that hold the model's own rates here."""
        return (*([f"{self.dropout}.p"] if self.dropout else []), *self.rates)

    def matches(self, pattern: str) -> bool:
        return fnmatchcase(self.name, pattern) or (self.head and pattern == HEAD)

    def under(self, prefix: str) -> "Site":
        """This site, with its paths relative to a module that holds the model at `prefix`."""
        moved = self.moved("", prefix + ".") if prefix else self
        return replace(moved or self, name=self.name, head=self.head)

    def moved(self, old: str, new: str) -> "Site | None":
        """This site in a model whose backbone has the prefix `new` instead of `old`. None if it is outside."""

        def move(path: str | None) -> str | None:
            return new + path.removeprefix(old) if path and path.startswith(old) else None

        if (path := move(self.path)) is None:
            return None
        name = move(self.name) if self.name.startswith(self.path) else self.name  # discovered sites go by their paths
        source, rates = (tuple(filter(None, map(move, paths))) for paths in (self.source, self.rates))
        paths: dict[str, Any] = {"path": path, "dropout": move(self.dropout), "sink": move(self.sink)}
        return replace(self, name=str(name), source=source, rates=rates, head=False, **paths)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def numbered(sites: Iterable[Site]) -> list[Site]:
    return [replace(site, order=order) for order, site in enumerate(sites)]


def with_kinds(places: Iterable[Site]) -> list[Site]:
    """A site for each kind at each place that it goes. Element and input dropout have the names of their places."""

    def of_kind(site: Site, kind: str) -> Site:
        name = site.name if site.name == kind else f"{site.name}.{kind}"
        return replace(site, name=name, kind=kind, dropout=None, sink=None, source=(), optional=True)

    return numbered(
        site if name == ELEMENT else of_kind(site, name)
        for site in places
        for name, kind in KINDS.items()
        if kind.place == site.place
    )


def max_rates_of(kinds: KindsChoice | None, family: str) -> dict[str, float]:
    """The kinds in use, each with its rate at full strength."""
    if kinds is None:
        usual = {name: kind for name, kind in KINDS.items() if family in kind.max_rates}
        return {name: 0.0 if family in kind.on_request else kind.max_rates[family] for name, kind in usual.items()}
    return {
        name: KINDS[name].max_rates.get(family, UNLISTED_MAX_RATE) if max_rate is None else max_rate
        for name, max_rate in checked_kinds(kinds).items()
    }


def chosen_sites(sites: Sequence[Site], settings: DropAutConfig, family: str) -> list[Site]:
    kinds = max_rates_of(settings.kinds or (None if settings.is_steered else ELEMENT), family)
    return [site for site in matching(sites, settings.sites) if site.kind in kinds]


def check_kinds(wanted: Collection[str], sites: Sequence[Any]) -> None:
    """Kinds that were asked for must have a place in the model. One list may serve several models, so some may not."""
    absent = [kind for kind in wanted if all(site.kind != kind for site in sites)]
    message = f"kinds: this model has no site for {', '.join(absent)} dropout."
    if not sites:
        raise DropAutError(f"{message} Leave kinds out, to get those that suit it.")
    if absent:
        warnings.warn(f"{message} The other kinds are used.", stacklevel=3)


def with_roles(
    sites: Sequence[Site], settings: DropAutConfig | None, family: str, scale_sites: Collection[str] = ()
) -> list[Site]:
    patched = {site.name for site in chosen_sites(sites, settings, family)} if settings else set()
    roles = dict.fromkeys(scale_sites, SCALE_ONLY) | dict.fromkeys(patched, PATCHED)
    return [replace(site, role=roles.get(site.name, STOCK)) for site in sites]


def matching(sites: Sequence[Site], patterns: Sequence[str] | None) -> list[Site]:
    return [site for site in sites if (site.default if patterns is None else any(map(site.matches, patterns)))]


def select(sites: Sequence[Site], patterns: Sequence[str] | None) -> list[Site]:
    """Like `matching`, but every pattern must match something."""
    for pattern in patterns or ():
        if not matching(sites, [pattern]):
            names = [site.name for site in sites]
            shown = names if len(names) <= 8 else [*names[:5], "...", *names[-2:]]
            raise DropAutError(f"sites: {pattern!r} matches no site. Choose from {', '.join(shown)}.")
    return matching(sites, patterns)

"""`Site`: one kind of dropout at one place in one model."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..errors import DropAutError
from ..layers.config import DropAutConfig
from ..layers.kinds import ELEMENT, KINDS

HEAD = "head"
PATCHED, SCALE_ONLY, STOCK = "patched", "scale", "stock"


@dataclass(frozen=True)
class Site:
    """Paths are relative to the patched model.

    Attributes:
        name: What users call the site.
        order: Its position in the forward pass.
        path: The module whose input or output is dropped.
        side: "input", "output", or "self" for a layer that was placed by hand.
        width: The number of features, which lie on axis `dim`.
        dropout: The stock dropout module that the site stands in for.
        call: Which of the `calls` calls of the module this is.
        sink: A linear layer that alone reads the result, so that a scale vector can be folded into it.
        source: Modules and parameters whose sum is dropped, which can absorb a scale vector instead.
        head: Whether this is the classifier's input.
        default: Whether the site is patched when `sites` is None.
        place: What the values are: "hidden" states, or the output of a residual "branch".
        kind: A key of `layers.kinds.KINDS`.
        role: "patched"; "scale" for a layer that drops as the stock model does and only holds a scale vector;
            or "stock" for no layer.
    """

    name: str
    order: int
    path: str
    side: str
    width: int
    dim: int = -1
    dropout: str | None = None
    call: int = 0
    calls: int = 1
    sink: str | None = None
    source: tuple[str, ...] = ()
    head: bool = False
    default: bool = True
    place: str = "hidden"
    kind: str = ELEMENT
    role: str = STOCK

    def matches(self, pattern: str) -> bool:
        return fnmatchcase(self.name, pattern) or (self.head and pattern == HEAD)

    def moved(self, old: str, new: str) -> "Site | None":
        """This site in a model whose backbone has the prefix `new` instead of `old`. None if it is outside."""

        def move(path: str | None) -> str | None:
            return new + path.removeprefix(old) if path and path.startswith(old) else None

        if (path := move(self.path)) is None:
            return None
        name = move(self.name) if self.name.startswith(self.path) else self.name  # discovered sites go by their paths
        source = tuple(filter(None, map(move, self.source)))
        return replace(
            self, name=str(name), path=path, dropout=move(self.dropout), sink=move(self.sink), source=source, head=False
        )


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def numbered(sites: Iterable[Site]) -> list[Site]:
    return [replace(site, order=order) for order, site in enumerate(sites)]


def with_kinds(places: Iterable[Site]) -> list[Site]:
    """A site for each kind at each place that it goes. Element dropout has the name of its place."""
    return numbered(
        site
        if name == ELEMENT
        else Site(f"{site.name}.{name}", 0, site.path, site.side, site.width, site.dim, place=site.place, kind=name)
        for site in places
        for name, kind in KINDS.items()
        if kind.place == site.place
    )


def with_roles(sites: Sequence[Site], settings: DropAutConfig | None, scale_sites: Collection[str] = ()) -> list[Site]:
    patched = matching(sites, settings.sites) if settings else []
    return [
        replace(site, role=PATCHED if site in patched else SCALE_ONLY if site.name in scale_sites else STOCK)
        for site in sites
    ]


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

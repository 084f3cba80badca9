"""`Site`: one place in one model where dropout goes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ..errors import DropAutError

HEAD = "head"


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

    def matches(self, pattern: str) -> bool:
        return fnmatchcase(self.name, pattern) or (self.head and pattern == HEAD)

    def moved(self, old: str, new: str) -> "Site | None":
        """This site in a model whose backbone has the prefix `new` instead of `old`. None if it is outside."""
        if not self.path.startswith(old):
            return None

        def move(path: str | None) -> str | None:
            return new + path.removeprefix(old) if path and path.startswith(old) else None

        return replace(
            self,
            name=move(self.name) or self.name,
            path=new + self.path.removeprefix(old),
            dropout=move(self.dropout),
            sink=move(self.sink),
            source=tuple(filter(None, map(move, self.source))),
            head=False,
        )


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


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

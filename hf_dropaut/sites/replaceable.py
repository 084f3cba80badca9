"""Whether the stock dropout that the conventions found at a site is really that site's alone.

Patching switches it off, and drops at its rate in its place. That would add dropout where a module holds a rate that
it never uses, and lose some where it uses one in a second place. So the uses in the module's own code are counted.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch import nn

from .modules import lookup
from .site import Site


def with_replaceable_rates(model: nn.Module, sites: Sequence[Site]) -> list[Site]:
    """Sites stand in for their rates only if those are used once for each of them. Otherwise the model keeps them."""
    unsure = set()
    for group, rates in _sharing_rates(sites):
        if sum(_uses(*_holder(model, path)) for path in rates) != len(group):
            unsure |= group
    return [replace(site, dropout=None, rates=()) if site in unsure else site for site in sites]


def _sharing_rates(sites: Sequence[Site]) -> list[tuple[set[Site], set[str]]]:
    """Group the sites that have a rate in common, each group with the paths of all its rates."""
    groups: list[tuple[set[Site], set[str]]] = []
    for site in (site for site in sites if site.stock_rates):
        members, rates = {site}, set(site.stock_rates)
        for other in [group for group in groups if group[1] & rates]:
            groups.remove(other)
            members |= other[0]
            rates |= other[1]
        groups.append((members, rates))
    return groups


def _holder(model: nn.Module, rate_path: str) -> tuple[Any, str]:
    """The class of the module whose code uses the rate, and the attribute by which it does: a number or a child."""
    owner, _, name = re.sub(r"\.(p|drop_prob)$", "", rate_path).rpartition(".")
    return type(lookup(model, owner)), name


@cache
def _uses(cls: type, name: str) -> int:
    """How often the methods beside `forward` read `self.<name>`. 0 if their source cannot be read."""
    if issubclass(cls, nn.Sequential):
        return 1
    members = next(vars(base) for base in cls.__mro__ if "forward" in vars(base))
    methods = [m for key, m in members.items() if inspect.isfunction(m) and key not in ("__init__", "extra_repr")]
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(method))) for method in methods]
    except (OSError, SyntaxError):
        return 0
    return sum(_reads(tree, f"self.{name}") for tree in trees)


def _reads(node: ast.AST, attribute: str) -> int:
    """Only one arm of an `if` runs, and its condition drops nothing."""
    if isinstance(node, ast.Attribute) and ast.unparse(node) == attribute:
        return 1
    if isinstance(node, ast.If):
        return max(sum(_reads(line, attribute) for line in arm) for arm in (node.body, node.orelse))
    return sum(_reads(child, attribute) for child in ast.iter_child_nodes(node))

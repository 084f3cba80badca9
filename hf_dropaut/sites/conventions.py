"""The sites of a model that has no table row, read from its modules without running it."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import nn

from ..errors import first_few
from .blocks import Branch, find_blocks, own_rates, uncovered_blocks
from .families import entry_places
from .modules import drop_path_rates, is_linear, lookup, unadapted, walk
from .site import HEAD, Site, join, with_kinds

_HEAD = re.compile(r"classifier|score|head|fc|lm_head|proj_out|embed_out|qa_outputs|logits_proj|output_projection")


def convention_sites(model: nn.Module) -> list[Site]:
    """Empty for a model without repeated blocks."""
    blocks = find_blocks(model)
    if not blocks:
        return []
    entries = entry_places(model)
    places = [*entries, *_embeddings(model, entries, blocks), *block_places(model, blocks), *_head(model, blocks)]
    return with_kinds(places)


def block_places(model: nn.Module, blocks: dict[str, list[Branch]]) -> Iterator[Site]:
    """Named "blocks.N.attention" and so on, after "encoder.", "text." or the like if the model has several stacks."""
    stacks = {path: _stack(path) for path in blocks}
    numbers = Counter[str]()
    for path, branches in blocks.items():
        stack = stacks[path] if len(set(stacks.values())) > 1 else ""
        names = Counter[str]()
        for branch in branches:
            name = join(stack, "blocks", str(numbers[stack]), branch.name + "_" * names[branch.name])
            names[branch.name] += 1
            yield Site(name, 0, branch.end, "output", branch.width, branch.dim, rates=branch.rates)
            if branch.skippable:
                rates = drop_path_rates(lookup(model, path), path)
                yield Site(name, 0, branch.skippable, "output", branch.width, rates=rates, place="branch")
        numbers[stack] += 1


def plain_sites(model: nn.Module) -> list[Site]:
    """For a model without blocks: its dropout modules, or else the input of each linear layer after the first."""
    modules = list(walk(model))
    places = [Site(path, 0, path, "output", 1, dropout=path) for path, m in modules if isinstance(m, nn.Dropout)]
    linear = [path for path, module in modules if is_linear(module)]
    places = places or [Site(path, 0, path, "input", 1) for _, path in pairwise(linear)]
    return with_kinds([*entry_places(model), *places])


def warn_if_partly_covered(model: nn.Module, sites: Sequence[Site]) -> None:
    if bare := uncovered_blocks(model, [site.path for site in sites]):
        shown = first_few(bare, 3)
        warnings.warn(f"No place for dropout was found in {shown}. They keep whatever dropout they have.", stacklevel=4)


def _stack(path: str) -> str:
    found = re.findall(r"(?:^|\.|_)(text|vision|visual|audio|speech|language|backbone|qformer|encoder|decoder)", path)
    towers = [name for name in found if name not in ("encoder", "decoder")]
    return join(*towers[:1], *["decoder"] * ("decoder" in found)) or next(iter(found), "")


def _embeddings(model: nn.Module, entries: Sequence[Site], blocks: dict[str, list[Branch]]) -> Iterator[Site]:
    """Where the model drops its summed embeddings: between their layer and the first block that follows."""
    words = [entry for entry in entries if entry.place == "embedding"]
    seen = set[str]()
    for entry in words:
        owner, rates, first = entry.path, list[str](), None
        while owner and first is None:
            owner = owner.rpartition(".")[0]
            first = next((path for path in blocks if path.startswith(owner and f"{owner}.")), None)
            found = own_rates(lookup(model, owner), owner)
            rates = rates or [rate for rate in found if not re.search("head_|final", rate)]
        if rates and first is not None and first not in seen:
            seen.add(first)
            name = join(_stack(first) if len(words) > 1 else "", "embeddings") + "_" * (len(seen) > 2) * len(seen)
            if rates[0].endswith(".p"):
                yield Site(name, 0, rates[0][:-2], "output", entry.width, dropout=rates[0][:-2])
            else:
                yield Site(name, 0, first, "input", blocks[first][0].width, rates=tuple(rates))


def _head(model: nn.Module, blocks: dict[str, list[Branch]]) -> Iterator[Site]:
    """The input of the last linear layer that is named as a head, or lies in something that is."""
    candidates = [
        (path, layer)
        for path, layer in walk(model)
        if isinstance(layer, nn.Linear) and not path.startswith(tuple(f"{block}." for block in blocks))
        if any(_HEAD.fullmatch(name) or name.endswith("_head") for name in path.split(".")[:2])
    ]
    for path, layer in candidates[-1:]:
        owner = path.rpartition(".")[0]
        own = own_rates(unadapted(lookup(model, owner)), owner)
        rates = tuple(rate for rate in own if rate.endswith(".p") and not re.search("pos_|embed", rate))
        yield Site(HEAD, 0, path, "input", layer.in_features, sink=path, head=True, rates=rates)

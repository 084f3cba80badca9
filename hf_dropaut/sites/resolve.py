"""Turning an architecture's table row into the sites of one model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .families import entry_places
from .modules import CHANNELS_FIRST, CONVOLUTIONS, drop_path_rates, lookup, output_width, unadapted
from .site import HEAD, Site, join, with_kinds
from .table import ROWS, Blocks, Row, Rule

TIMM_WRAPPER = "timm_wrapper"


class _AbsentError(LookupError):
    """A path in the row does not exist in this model."""


def table_sites(model: nn.Module, rows: Mapping[str, Row] = ROWS) -> list[Site] | None:
    """Every site of the model in forward order, or None if no row fits it."""
    key, backbone, head_root = _locate(model)
    if key not in rows:
        return None
    places = _entries(model, rows[key], backbone)
    try:
        for rule, scope, name in _backbone_rules(model, rows[key], backbone):
            if not rule.optional or _exists(model, scope, rule.after or rule.before):
                places += _places(model, rule, scope, name)
    except _AbsentError:  # a variant of the architecture with other blocks
        return None
    for rule in rows[key].heads:
        is_new = all(site.name != rule.name for site in places)
        if is_new and isinstance(unadapted(lookup(model, join(head_root, rule.before or ""))), nn.Linear):
            places.append(_site(model, rule, head_root, rule.name))
    return with_kinds(places)


def _places(model: nn.Module, rule: Rule, scope: str, name: str) -> list[Site]:
    """The rule's hidden states, and the end of the residual branch that they lie in, if any."""
    site = _site(model, rule, scope, name)
    if rule.branch is None:
        return [site]
    end = replace(site, path=join(scope, rule.branch), side="output") if rule.branch else site
    rates = drop_path_rates(lookup(model, scope), scope) if rule.has_drop_path else ()
    return [site, replace(end, place="branch", rates=rates)]


def _entries(model: Any, row: Row, backbone: str) -> list[Site]:
    """In an image classifier, dropped patches leave the sequence. Other heads need their grid."""
    places = entry_places(model)
    if row.sequence is None or lookup(model, join(backbone, row.sequence.after)) is None:
        return places
    if isinstance(model, PreTrainedModel):
        classifies = "ForImageClassification" in type(model).__name__
    else:
        classifies = getattr(model, "num_classes", 0) > 0 and bool(getattr(model, "global_pool", ""))
    if not classifies:
        return places
    spared = row.sequence.spared
    if isinstance(spared, str):
        spared = lookup(model, join(backbone, spared))
    path = join(backbone, row.sequence.after)
    return [Site("embeddings", 0, path, "output", 1, place="embedding", spared=spared, shortens=True)]


def head_names(model: nn.Module) -> list[str]:
    """The names of the sites that this architecture's task heads may have."""
    row = ROWS.get(_locate(model)[0])
    return list(dict.fromkeys(rule.name for rule in row.heads)) if row else [HEAD]


def backbone_path(model: Any) -> str:
    """The path of `base_model`, which is empty for a model without a task head."""
    return model.base_model_prefix if model.base_model is not model else ""


def _locate(model: Any) -> tuple[str, str, str]:
    """The model's key in the table, the path of its backbone, and the path that its heads are relative to."""
    if not isinstance(model, PreTrainedModel):
        return f"{type(model).__module__.partition('.')[0]}.{type(model).__name__}", "", ""
    if model.config.model_type == TIMM_WRAPPER:
        return _locate(model.timm_model)[0], "timm_model", "timm_model"
    return model.config.model_type, backbone_path(model), ""


def _backbone_rules(model: nn.Module, row: Row, backbone: str) -> Iterator[tuple[Rule, str, str]]:
    """Each rule, the path it is relative to, and the name of its site."""
    for entry in row.backbone:
        if isinstance(entry, Blocks):
            pattern = join(backbone, entry.pattern)
            paths = (path for path, _ in model.named_modules() if path.count(".") == pattern.count("."))
            for index, block in enumerate(path for path in paths if fnmatchcase(path, pattern)):
                yield from ((rule, block, f"{entry.name}.{index}.{rule.name}") for rule in entry.rules)
        else:
            yield entry, backbone, entry.name


def _exists(model: nn.Module, scope: str, path: str | None) -> bool:
    return lookup(model, join(scope, path or "")) is not None


def _choose(model: nn.Module, scope: str, options: str | None) -> str | None:
    if options is None:
        return None
    *preferred, last = options.split("|")
    for option in preferred:
        if not isinstance(lookup(model, join(scope, option)), nn.Identity | None):
            return join(scope, option)
    if last and not _exists(model, scope, last):
        raise _AbsentError(join(scope, last))
    return join(scope, last) if last else None


def _site(model: nn.Module, rule: Rule, scope: str, name: str) -> Site:
    path = _choose(model, scope, rule.after or rule.before) or ""
    dropout = _choose(model, scope, rule.dropout) or path
    sink = path if rule.before and not rule.feeds_block else None
    source = tuple(filter(None, (_choose(model, scope, options) for options in rule.source)))
    neighbour: Any = unadapted(lookup(model, sink or source[0])) if sink or source else None
    if rule.width:
        width = lookup(model, join(scope, rule.width))
    elif sink:
        width = neighbour.in_channels if isinstance(neighbour, CONVOLUTIONS) else neighbour.in_features
    else:
        width = output_width(neighbour)
    return Site(
        name=name,
        order=0,
        path=path,
        side="input" if rule.before else "output",
        width=width,
        dim=1 if isinstance(neighbour, CHANNELS_FIRST) else -1,
        dropout=dropout if isinstance(lookup(model, dropout), nn.Dropout) else None,
        sink=sink,
        source=source,
        head=name == HEAD,
        default=rule.default,
    )

"""The sites of any module as it stands, whatever it is wrapped in and whichever adapters it has."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from ..errors import DropAutError
from .blocks import own_rates
from .conventions import convention_sites, plain_sites
from .modules import is_linear, lookup, walk
from .replaceable import with_replaceable_rates
from .resolve import table_sites
from .site import Site, join, numbered


def model_sites(model: nn.Module) -> list[Site]:
    """The table overrides the conventions."""
    return table_sites(model) or convention_sites(model)


def patchable_sites(model: nn.Module) -> list[Site]:
    """The same for patching, which replaces the stock dropout at a site and so must be sure of it."""
    return table_sites(model) or with_replaceable_rates(model, convention_sites(model))


def required_sites(model: nn.Module) -> list[Site]:
    if not (sites := patchable_sites(model)):
        raise DropAutError(
            f"{type(model).__name__} has no repeated blocks that show where dropout goes. "
            "Call patch_model(model, example_inputs=batch), which finds its dropout modules by running it once."
        )
    return sites


def all_sites(module: nn.Module) -> list[Site]:
    """Those of each library model in `module` and of the heads on them, or else its own, and LoRA's inputs.

    A frozen model beside parts that train, such as a teacher, has none.
    """
    models = list(_library_models(module))
    heads = list(_own_heads(module, [path for path, _ in models])) if models else []
    trained = [(path, model) for path, model in models if _is_trained(model)]
    sites = []
    for path, model in trained if trained or heads else models or [("", module)]:
        for site in model_sites(model) or plain_sites(model):
            moved = site.under(path)
            sites.append(replace(moved, name=join(path, site.name)) if len(models) > 1 else moved)
    return numbered([*sites, *heads, *lora_sites(module)])


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _own_heads(module: nn.Module, model_paths: list[str], path: str = "") -> Iterator[Site]:
    """The input of the last linear layer in each part that a user has put beside a library's model."""
    if path in model_paths:
        return
    for name, child in module.named_children():
        inner = join(path, name)
        if any(f"{model}.".startswith(f"{inner}.") for model in model_paths):
            yield from _own_heads(child, model_paths, inner)
        elif _is_trained(child) and not type(module).__module__.startswith("peft."):
            for last in [found for found, layer in walk(child, inner) if is_linear(layer)][-1:]:
                owner = last.rpartition(".")[0]
                rates = tuple(own_rates(lookup(module, owner), owner))
                yield Site(last, 0, last, "input", 1, rates=rates)


def _library_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, PreTrainedModel) or "pretrained_cfg" in vars(module):  # which timm sets
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _library_models(child, join(path, name))


def lora_sites(module: nn.Module) -> Iterator[Site]:
    """The input of each active adapter. DoRA never calls its dropout module unless that has a rate."""
    for path, layer in module.named_modules():
        adapters = dict(layer.named_children()).get("lora_dropout")
        for name, dropout in adapters.named_children() if adapters is not None else ():
            inner = join(path, "lora_dropout", name)
            has_rate = isinstance(dropout, nn.Dropout)
            is_called = has_rate or not getattr(layer, "use_dora", {}).get(name)
            if is_called and name in getattr(layer, "active_adapters", [name]):
                yield Site(inner, 0, inner, "output", 1, dropout=inner if has_rate else None, place="lora")

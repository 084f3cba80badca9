"""The sites of any module as it stands, whatever it is wrapped in and whichever adapters it has."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from ..errors import DropAutError
from .conventions import convention_sites, plain_sites
from .resolve import table_sites
from .site import Site, join, numbered


def model_sites(model: nn.Module) -> list[Site]:
    """The table overrides the conventions."""
    return table_sites(model) or convention_sites(model)


def required_sites(model: nn.Module) -> list[Site]:
    if not (sites := model_sites(model)):
        raise DropAutError(
            f"{type(model).__name__} has no repeated blocks that show where dropout goes. "
            "Call patch_model(model, example_inputs=batch), which finds its dropout modules by running it once."
        )
    return sites


def all_sites(module: nn.Module) -> list[Site]:
    """Those of each library model in `module`, or else its own, and the input of each LoRA adapter."""
    models = list(_library_models(module)) or [("", module)]
    sites = []
    for path, model in models:
        for site in model_sites(model) or plain_sites(model):
            moved = site.under(path)
            sites.append(replace(moved, name=join(path, site.name)) if len(models) > 1 else moved)
    return numbered([*sites, *lora_sites(module)])


def _library_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, PreTrainedModel) or "pretrained_cfg" in vars(module):  # which timm sets
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _library_models(child, join(path, name))


def lora_sites(module: nn.Module) -> Iterator[Site]:
    for path, layer in module.named_modules():
        adapters = dict(layer.named_children()).get("lora_dropout")
        for name, dropout in adapters.named_children() if adapters is not None else ():
            inner = join(path, "lora_dropout", name)
            if name in getattr(layer, "active_adapters", [name]):
                yield Site(
                    inner,
                    0,
                    inner,
                    "output",
                    1,
                    dropout=inner if isinstance(dropout, nn.Dropout) else None,
                    place="lora",
                )

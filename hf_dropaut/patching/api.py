"""`patch_model` and `patch_config`."""

import copy
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from ..config import NETWORK_VARIANTS, DropAutConfig
from ..errors import DropAutError
from ..layers import named_layers
from .classes import become_patched, patched_copy
from .configs import PatchedConfig
from .discovery import discover_sites
from .install import install, make_layer
from .loading import warn_if_outputs_change
from .models import describe_discovered
from .record import Discovered, Record
from .resolve import TIMM_WRAPPER, required_table_sites, table_sites
from .sites import HEAD, Site, select
from .table import TRANSFORMERS_ROWS
from .timing import check_not_too_late

Model = TypeVar("Model", bound=nn.Module)
Config = TypeVar("Config")


def patch_model(
    model: Model, settings: DropAutConfig | None = None, *, example_inputs: Any = None, **options: Any
) -> Model:
    """Put automatic dropout into `model`, in place, and return it. Do this before building the optimiser.

    On an error the model is left untouched.

    Args:
        model: A Transformers model, a timm model or any `nn.Module`.
        settings: A `DropAutConfig`. Its fields may also be given as keywords, such as `variant="units"`.
        example_inputs: One batch. Needed only for an architecture that is not in the table, whose dropout
            modules are then found by running it once.
    """
    settings = _settings(settings, options)
    if not isinstance(model, nn.Module):
        raise DropAutError(f"patch_model takes a model, not {type(model).__name__}. For a config, use patch_config.")
    if named_layers(model):
        raise DropAutError("This model is already patched. To patch it differently, start from export_plain(model).")
    check_not_too_late(model, adds_parameters=settings.variant in NETWORK_VARIANTS)
    is_discovered = example_inputs is not None and table_sites(model) is None
    sites = discover_sites(model, example_inputs) if is_discovered else required_table_sites(model)
    chosen = select(sites, settings.sites)
    if not chosen:
        raise DropAutError(
            f"{type(model).__name__} ran no nn.Dropout module that can be patched. Add nn.Dropout or "
            "hf_dropaut.BottleneckDropAut layers where you want dropout, or pass sites=['head'] for the last Linear."
        )
    layers = {site.name: make_layer(model, site, settings) for site in chosen}
    if getattr(model, "name_or_path", ""):
        warn_if_outputs_change(settings)
    if isinstance(model, PreTrainedModel):
        become_patched(model, _record(settings, describe_discovered(model, sites) if is_discovered else None))
    install(model, sites, layers)
    return model


def patch_config(config: Config, settings: DropAutConfig | None = None, **options: Any) -> Config:
    """A copy of `config` whose models are built patched, by `from_config` or by `from_pretrained(name, config=...)`."""
    settings = _settings(settings, options)
    if not isinstance(config, PreTrainedConfig):
        raise DropAutError(f"patch_config takes a config, not {type(config).__name__}. For a model, use patch_model.")
    if isinstance(config, PatchedConfig):
        raise DropAutError("This config is already patched. Start from the stock config.")
    if config.model_type not in (*TRANSFORMERS_ROWS, TIMM_WRAPPER):
        raise DropAutError(
            f"model_type {config.model_type!r} is not among the known architectures. "
            "Build the model, then call patch_model(model, example_inputs=batch)."
        )
    if settings.sites is not None:
        select(_possible_sites(config), settings.sites)
    return patched_copy(config, _record(settings, None))


def _settings(settings: DropAutConfig | None, options: dict[str, Any]) -> DropAutConfig:
    if not isinstance(settings, DropAutConfig | None):
        raise DropAutError(f"settings={settings!r}: pass a DropAutConfig, or keywords such as variant='units'.")
    known = [field.name for field in fields(DropAutConfig)]
    for name in options.keys() - known:
        raise DropAutError(f"{name!r} is not a setting. Choose from {', '.join(known)}.")
    return replace(settings, **options) if settings and options else settings or DropAutConfig(**options)


def _record(settings: DropAutConfig, discovered: Discovered | None) -> Record:
    gates = settings.scaling == "test" and settings.variant in NETWORK_VARIANTS
    return Record(settings, discovered=discovered, changes_inference=gates)


def _possible_sites(config: Any) -> list[Site]:
    """The backbone's sites, and those of any task head."""
    with torch.device("meta"):
        sites = required_table_sites(AutoModel.from_config(copy.deepcopy(config)))
    row = TRANSFORMERS_ROWS.get(config.model_type)
    names = dict.fromkeys(rule.name for rule in row.heads) if row else [HEAD]
    return [*sites, *(replace(sites[0], name=name) for name in names)]

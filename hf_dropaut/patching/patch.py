"""`patch_model`, `patch_config`, and `add_skipping` for a model that needs no dropout layers."""

import copy
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel

from .. import skipping
from ..batches import unwrap
from ..errors import DropAutError
from ..layers import all_layers
from ..layers.config import NETWORK_VARIANTS, RATE_IF_ZERO, DropAutConfig, checked_kinds
from ..layers.kinds import ELEMENT
from ..sites.conventions import warn_if_partly_covered
from ..sites.families import family_of
from ..sites.finding import required_sites
from ..sites.resolve import head_names, table_sites
from ..sites.site import Site, check_kinds, chosen_sites, select, with_roles
from ..sites.table import ROWS
from .adapters import save_sites_with_active_adapter
from .attach import install
from .classes import become_patched, patched_copy
from .configs import PatchedConfig, read_record
from .discovery import discover_sites
from .load_checks import warn_if_outputs_change
from .record import Record
from .replaced_heads import watch_heads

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
        example_inputs: One batch. With it, the dropout modules of an architecture that is not in the table are found
            by running it once. Only a model without repeated blocks needs that.
    """
    settings = _settings(settings, options)
    if not isinstance(model, nn.Module):
        raise DropAutError(f"patch_model takes a model, not {type(model).__name__}. For a config, use patch_config.")
    if all_layers(model):
        raise DropAutError("This model is already patched. To patch it differently, start from export_plain(model).")
    _check_unwrapped(model)
    if settings.skip_tokens:
        skipping.config_for(model, settings.skip_tokens)  # which refuses a model before anything is changed
    is_discovered = example_inputs is not None and table_sites(model) is None
    sites = discover_sites(model, example_inputs) if is_discovered else required_sites(model)
    select(sites, settings.sites)
    family = family_of(model)
    chosen = chosen_sites(sites, settings, family)
    if settings.kinds is not None:
        check_kinds(checked_kinds(settings.kinds), chosen)
    elif not chosen or (settings.sites is None and all(site.kind != ELEMENT for site in chosen)):
        raise DropAutError(
            f"{type(model).__name__} ran no nn.Dropout module that can be patched. Add nn.Dropout or "
            "hf_dropaut.BottleneckDropAut layers where you want dropout, or pass sites=['head'] for the last Linear."
        )
    warn_if_partly_covered(model, [site for site in sites if site.kind == ELEMENT])
    sites = with_roles(sites, settings, family)
    if getattr(model, "name_or_path", ""):
        warn_if_outputs_change(settings)
    if isinstance(model, PreTrainedModel):
        become_patched(model, _record(settings, discovered=is_discovered).describing(model, sites))
    install(model, sites, settings)
    if settings.skip_tokens or skipping.scorers_of(model):
        add_skipping(model, settings.skip_tokens)
    watch_heads()
    return model


def add_skipping(model: nn.Module, skip_tokens: bool | float) -> skipping.TokenScorers:
    """Give a stock, patched or PEFT model token scorers that are saved with it, unless it has some."""
    scorers = skipping.scorers_of(model) or skipping.attach(model, skipping.config_for(model, skip_tokens))
    classifier = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if classifier is not None:
        become_patched(classifier, replace(read_record(classifier.config), skipping=scorers.skip_config))
    save_sites_with_active_adapter(model)
    return skipping.scorers_of(model) or scorers  # an adapter has a copy of its own


def patch_config(config: Config, settings: DropAutConfig | None = None, **options: Any) -> Config:
    """A copy of `config` whose models are built patched, by `from_config` or by `from_pretrained(name, config=...)`."""
    settings = _settings(settings, options)
    if not isinstance(config, PreTrainedConfig):
        raise DropAutError(f"patch_config takes a config, not {type(config).__name__}. For a model, use patch_model.")
    if isinstance(config, PatchedConfig):
        raise DropAutError("This config is already patched. Start from the stock config.")
    if settings.sites is not None or config.model_type not in ROWS:
        select(_possible_sites(config), settings.sites)
    return patched_copy(config, _record(settings))


def _settings(settings: DropAutConfig | None, options: dict[str, Any]) -> DropAutConfig:
    if not isinstance(settings, DropAutConfig | None):
        raise DropAutError(f"settings={settings!r}: pass a DropAutConfig, or keywords such as variant='units'.")
    known = [field.name for field in fields(DropAutConfig)]
    for name in options.keys() - known:
        raise DropAutError(f"{name!r} is not a setting. Choose from {', '.join(known)}.")
    if settings is None or options:
        settings = replace(settings or DropAutConfig(), **options)
    if not settings.uses_rate_if_zero or settings.rate_if_zero is not None or settings.has_default_variant:
        return settings
    # The rate is stored with the model, so that a model stored without one keeps its zeros.
    ceiling = checked_kinds(settings.kinds or ELEMENT).get(ELEMENT)
    return replace(settings, rate_if_zero=RATE_IF_ZERO if ceiling is None else min(RATE_IF_ZERO, ceiling))


def _check_unwrapped(model: nn.Module) -> None:
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    if any(cls.__module__.startswith("peft.") for cls in classes):
        raise DropAutError("This model already has PEFT adapters. Patch it first, then call get_peft_model.")
    if unwrap(model) is not model or any(cls.__name__.startswith(("FSDP", "FullySharded")) for cls in classes):
        raise DropAutError(
            f"{type(model).__name__} is already wrapped or sharded. "
            "Patch the model first, before DDP, FSDP, torch.compile or accelerator.prepare."
        )


def _record(settings: DropAutConfig, *, discovered: bool = False) -> Record:
    adapts = settings.scaling == "test" and settings.variant in NETWORK_VARIANTS
    return Record(settings, discovered=discovered, changes_inference=adapts)


def _possible_sites(config: Any) -> list[Site]:
    """The backbone's sites, and those of any task head."""
    if type(config) not in MODEL_MAPPING:
        raise DropAutError(f"AutoModel cannot build a {config.model_type!r}. Build the model, then call patch_model.")
    with torch.device("meta"):
        backbone = AutoModel.from_config(copy.deepcopy(config))
    return [*required_sites(backbone), *(Site(name, 0, "", "input", 1) for name in head_names(backbone))]

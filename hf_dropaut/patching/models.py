"""The behaviour of a patched Transformers model: building its sites, saving them, and checking what was loaded."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from torch import nn

from ..config import DropAutConfig
from ..layers import AutoDropout, named_layers
from .adapters import keep_sites_in_adapters
from .configs import read_record
from .install import SLOT, attach, install, make_layer
from .loading import finish_loading
from .record import Discovered
from .resolve import backbone_path, required_table_sites
from .sites import Site, matching

building: ContextVar[bool] = ContextVar("building", default=False)


class PatchedModel:
    """Mixed into a stock model class by `classes.patched_model_class`."""

    stock_class: Any
    config: Any

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        token = building.set(True)
        try:
            self.stock_class.__init__(self, config, *args, **kwargs)
        finally:
            building.reset(token)
        install_recorded(self)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Save under the modules' present names. Trainer's resume skips the legacy names without an error."""
        install_recorded(self)  # a site goes with its module if that is replaced, and the config still lists it
        refresh_guards(self)
        return self.stock_class.save_pretrained(self, *args, **{"save_original_format": False, **kwargs})

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        self.stock_class._adjust_missing_and_unexpected_keys(self, loading_info)
        finish_loading(self, loading_info)

    def _get_name(self) -> str:
        """Trainer looks this up to learn whether labels need shifting."""
        return self.stock_class.__name__

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Linear):
            _hand_over(vars(self).get("_modules", {}).get(name), value)
        self.stock_class.__setattr__(self, name, value)
        if name == "peft_config":  # PEFT's last step in wrapping a model
            keep_sites_in_adapters(self, value)


def _hand_over(old: Any, new: nn.Linear) -> None:
    """`model.classifier = nn.Linear(...)` keeps the head's site, but not a scale vector fitted to the old weights."""
    layer = getattr(old, SLOT, None)
    if isinstance(layer, AutoDropout) and not hasattr(new, SLOT) and layer.width == new.in_features:
        layer.set_scale(None)
        attach(new.train(old.training), "input", layer)


def recorded_sites(model: Any) -> list[Site]:
    found = read_record(model.config).discovered
    if found is None:
        return required_table_sites(model)
    if found.architecture == model.stock_class.__name__:
        return list(found.sites)
    paths = {path for path, _ in model.named_modules()}
    moved = (site.moved(found.prefix, _backbone_prefix(model)) for site in found.sites)
    return [site for site in moved if site and site.path in paths]


def describe_discovered(model: Any, sites: Sequence[Site]) -> Discovered:
    return Discovered(getattr(model, "stock_class", type(model)).__name__, _backbone_prefix(model), tuple(sites))


def _backbone_prefix(model: Any) -> str:
    return path + "." if (path := backbone_path(model)) else ""


def install_recorded(model: Any) -> None:
    """Add the sites that the config lists and the model lacks."""
    record, sites, present = read_record(model.config), recorded_sites(model), named_layers(model)
    # Discovered sites are named by paths, which move with the backbone. Their order does not.
    named = record.discovered.sites if record.discovered else sites
    wanted: dict[int, DropAutConfig | None] = {site.order: None for site in matching(named, record.scale_sites)}
    if record.settings:
        wanted |= {site.order: record.settings for site in matching(named, record.settings.sites)}
    absent = [site for site in sites if site.order in wanted and site.name not in present]
    install(model, sites, {site.name: make_layer(model, site, wanted[site.order]) for site in absent})


def refresh_guards(model: Any) -> None:
    """Record, in the config of each patched model here, whether its stock class would now predict differently."""
    for module in model.modules():
        if isinstance(module, nn.Module) and isinstance(module, PatchedModel):
            changes = any(layer.gates_inference or layer.scaled for layer in named_layers(module).values())
            module.config.dropaut = replace(read_record(module.config), changes_inference=changes).to_dict()

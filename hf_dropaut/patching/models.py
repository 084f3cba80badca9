"""The behaviour of a patched Transformers model: building its sites, saving them, and checking what was loaded."""

from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from torch import nn

from ..layers import named_layers
from ..sites.finding import model_sites
from ..sites.resolve import backbone_path
from ..skipping import attach, attach_stored, config_for, scorers_of
from .adapters import SitesInAdapters
from .attach import install, uninstall
from .configs import read_record
from .given_rates import with_given_rates
from .load_checks import finish_loading
from .record import Record

building: ContextVar[bool] = ContextVar("building", default=False)  # inside a patched class's constructor


class PatchedModel(SitesInAdapters):
    """Mixed into a stock model class by `classes.patched_model_class`."""

    stock_class: Any
    config: Any
    modules: Any

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        token = building.set(True)
        try:
            self.stock_class.__init__(self, config, *args, **kwargs)
        finally:
            building.reset(token)
        install_recorded(self)

    def post_init(self) -> None:
        """Finish a model that began in its stock class; see `classes`. The models inside it began in the same way."""
        self.stock_class.post_init(self)
        if building.get():
            return
        for inner in self.modules():
            if inner is not self and isinstance(inner, PatchedModel):
                uninstall(inner)  # type: ignore[arg-type]
                inner.__class__ = inner.stock_class
        if read_record(self.config).discovered or model_sites(self):  # type: ignore[arg-type]
            install_recorded(self, rewrite=False)  # a model around this one may be about to read the same config

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Save under the modules' present names. Trainer's resume skips the legacy names without an error."""
        install_recorded(self)  # a site goes with its module if that is replaced, and the config still lists it
        refresh_guards(self)
        return self.stock_class.save_pretrained(self, *args, **{"save_original_format": False, **kwargs})

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        """The one call of `from_pretrained` that shows a model which tensors it did not get."""
        self.stock_class._adjust_missing_and_unexpected_keys(self, loading_info)
        finish_loading(self, loading_info)

    def _get_name(self) -> str:
        """Trainer looks this up to learn whether labels need shifting."""
        return self.stock_class.__name__


def install_recorded(model: Any, *, rewrite: bool = True) -> None:
    """Add the sites and token scorers that the config lists and the model lacks. `rewrite` then updates that list."""
    record = Record.from_dict(model.config.dropaut, model)
    has_networks = any(layer.has_network for layer in named_layers(model).values())
    if record.settings and record.settings.variant == "level" and has_networks:  # see `add_stored_network`
        record = replace(record, settings=replace(record.settings, variant="dropaut"))
    sites = with_given_rates(model, record.sites_of(model))
    install(model, sites, record.settings)
    is_perhaps_inner = not (rewrite or backbone_path(model))  # then the classifier around it gets the token scorers
    if not is_perhaps_inner:
        record = _with_scorers(model, record)
    if rewrite:
        model.config.dropaut = record.describing(model, sites).to_dict()


def _with_scorers(model: nn.Module, record: Record) -> Record:
    """Attach the token scorers that the record lists or asks for. Return the record of what the model then has."""
    request = record.settings.skip_tokens if record.settings else False
    if scorers := scorers_of(model):
        return replace(record, skipping=scorers.skip_config)
    if record.skipping is None:
        return replace(record, skipping=attach(model, config_for(model, request)).skip_config) if request else record
    if attach_stored(model, record.skipping):
        return record
    return replace(record, skipping=None, settings=record.settings and replace(record.settings, skip_tokens=False))


def refresh_guards(model: Any) -> None:
    """Record, in the config of each patched model here, whether its stock class would now predict differently."""
    for module in model.modules():
        if isinstance(module, nn.Module) and isinstance(module, PatchedModel):
            scorers = scorers_of(module)
            scales = any(layer.adapts_at_inference or layer.scaled for layer in named_layers(module).values())
            skips = scorers is not None and scorers.skips
            record = replace(read_record(module.config), changes_inference=scales or skips)
            module.config.dropaut = replace(record, skipping=scorers.skip_config if scorers else None).to_dict()

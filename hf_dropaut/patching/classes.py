"""The patched subclasses of stock config and model classes, made on demand and known to the Auto classes."""

import copy
from functools import cache
from typing import Any

import transformers
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.auto import image_processing_auto, modeling_auto, tokenization_auto

from . import networks
from .configs import MODEL_TYPE, ORIGIN, PatchedConfig, forget_patch, stock_type_of
from .hub_card import upload_with_note
from .models import PatchedModel, building
from .record import Record
from .replaced_heads import watch_heads

PREFIX = "DropAut"
# Transformers answers these by reading the source of the class's module, which must be the stock one.
_INTROSPECTED = ("is_custom_code", "_can_set_attn_implementation", "_can_set_experts_implementation")


class SavedConfig(PreTrainedConfig):
    """What `AutoConfig` finds under the type "hf_dropaut". It hands over to the architecture's patched config."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        patched = patched_config_class(CONFIG_MAPPING[stock_type_of(config_dict)])
        return patched.from_dict(config_dict | {ORIGIN: str(options.get("name_or_path"))}, **options)


AutoConfig.register(MODEL_TYPE, SavedConfig, exist_ok=True)


def _subclass(mixin: type, stock: type, **members: Any) -> Any:
    name = PREFIX + stock.__name__
    members |= {"__module__": __name__, "__doc__": stock.__doc__, "stock_class": stock}
    created = type(name, (mixin, stock), members)
    globals().setdefault(name, created)  # where pickle looks for it
    return created


def stock_class_named(name: str) -> Any:
    """A model or config class of Transformers or of the papers. Raises AttributeError for any other."""
    ours = {cls.__name__: cls for model in networks.MODELS for cls in (model, model.config_class)}
    return ours.get(name) or getattr(transformers, name)


def __getattr__(name: str) -> type:
    """Let pickle find a patched class in a process that has not made it yet."""
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    stock = stock_class_named(name.removeprefix(PREFIX))
    return patched_config_class(stock) if issubclass(stock, PreTrainedConfig) else patched_model_class(stock)


@cache
def _config_class(stock: type) -> Any:
    return _subclass(PatchedConfig, stock, __init__=PatchedConfig.__init__)  # else it gets a generated __init__


@cache
def patched_config_class(stock: Any) -> Any:
    patched = _config_class(stock)
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_MAPPING") and stock in mapping:
            found = mapping[stock]
            classes = tuple(map(patched_model_class, found)) if isinstance(found, tuple) else patched_model_class(found)
            mapping.register(patched, classes, exist_ok=True)
    for mapping in (tokenization_auto.TOKENIZER_MAPPING, image_processing_auto.IMAGE_PROCESSOR_MAPPING):
        if stock in mapping:
            mapping.register(patched, mapping[stock], exist_ok=True)
    _watch_new_children()
    watch_heads()
    return patched


@cache
def patched_model_class(stock: Any) -> Any:
    members = {name: getattr(stock, name) for name in _INTROSPECTED if hasattr(stock, name)}
    members["model_tags"] = [*(stock.model_tags or []), MODEL_TYPE]
    members["_upload_modified_files"] = upload_with_note
    if stock.config_class is not None:
        members["config_class"] = _config_class(stock.config_class)
    if not stock.can_generate():
        # These heads take **kwargs but ignore `num_items_in_batch`, so Trainer would not average accumulated losses.
        members["accepts_loss_kwargs"] = False
    patched = _subclass(PatchedModel, stock, **members)
    if conversions := get_checkpoint_conversion_mapping(stock.__name__):
        register_checkpoint_conversion_mapping(patched.__name__, conversions, overwrite=True)
    return patched


@cache
def _watch_new_children() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PyTorch calls this whenever any module gets a child. It acts only on models with a patched config.

    `BertModel(patched_config)` must be a patched model: as a stock one it would drop the sites' tensors on loading.
    Transformers has no hook for that, so the class changes as the constructor adds its first child.
    """
    if not isinstance(vars(parent).get("config"), PatchedConfig) or not isinstance(parent, PreTrainedModel):
        return
    if not (isinstance(parent, PatchedModel) or building.get()) and next(parent.children(), None) is None:
        stock: Any = type(parent)
        _set_class(parent, patched_model_class(stock))


def patched_copy(config: Any, record: Record) -> Any:
    config = copy.deepcopy(config)
    if not isinstance(config, PatchedConfig):
        config.__class__ = patched_config_class(config.__class__)
    config.dropaut = record.to_dict()
    return config


def become_patched(model: Any, record: Record) -> None:
    """Swap the model's class and config in place. The old config is left alone, since other models may share it."""
    old = model.config
    new = patched_copy(old, record)
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = new
    if not isinstance(model, PatchedModel):
        _set_class(model, patched_model_class(model.__class__))


def become_stock(model: Any) -> None:
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PatchedConfig):
            forget_patch(config)
        if isinstance(module, PatchedModel):
            module.config.architectures = [module.stock_class.__name__]
            _set_class(module, module.stock_class)


def _set_class(model: Any, cls: type) -> None:
    model.__class__ = cls
    # The base constructor registers which outputs a class can record. Without it, `output_hidden_states` is ignored.
    PreTrainedModel.__init__(object.__new__(cls), copy.deepcopy(model.config))

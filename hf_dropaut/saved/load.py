"""`load`: any saved model, with all that this library learned for it."""

import os
from typing import Any

from transformers import AutoConfig, AutoModel

from ..errors import DropAutError
from ..patching.classes import PREFIX, patched_model_class, stock_class_named
from ..patching.configs import PatchedConfig
from .files import LOCATION_OPTIONS, fetch, loading
from .learned import LEARNED_FILE, restore_learned


def load(folder_or_repository: str | os.PathLike[str], **options: Any) -> Any:
    """Load a model in eval mode, in the class that it was saved from.

    A run of `hf-dropaut train` comes back with its AD networks, token scorers, drop rates and scale vectors, unless its
    weights have since been replaced. A patched model comes back patched, and any other as Transformers loads it.

    Args:
        folder_or_repository: A folder, or a model's id on the Hub.
        options: Those of `from_pretrained`, such as `revision`, `token`, `dtype` or `hidden_dropout_prob`.
    """
    name = os.fspath(folder_or_repository)
    location = {key: options[key] for key in LOCATION_OPTIONS if key in options}
    with loading(name):
        if fetch(name, "adapter_config.json", **location) and not fetch(name, "config.json", **location):
            raise DropAutError(f"{name} is a PEFT adapter. Load its base model, then call PeftModel.from_pretrained.")
        config = AutoConfig.from_pretrained(name, **location)
        model, info = _saved_class(name, config).from_pretrained(name, **options | {"output_loading_info": True})
    if_unknown = (
        f"{name} may have AD networks or token scorers in {LEARNED_FILE}, which is not in the cache, and the Hub is "
        "out of reach. Call hf_dropaut.load once with a connection, or from_pretrained for the stock weights alone."
    )
    is_whole = not (info["missing_keys"] or info["mismatched_keys"])
    restore_learned(model, name, options, is_whole=is_whole, if_unknown=if_unknown)
    return model


def _saved_class(name: str, config: Any) -> Any:
    if not config.architectures:
        return AutoModel
    saved = config.architectures[0].removeprefix(PREFIX)
    try:
        stock = stock_class_named(saved)
    except AttributeError:
        raise DropAutError(
            f"{name} was saved from {saved}, which is not a class of Transformers. Load it with "
            f"{saved}.from_pretrained(path, config=AutoConfig.from_pretrained(path))."
        ) from None
    return patched_model_class(stock) if isinstance(config, PatchedConfig) else stock

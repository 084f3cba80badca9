"""PEFT freezes everything but its adapters and saves nothing else. The sites must train and be saved with them."""

from collections.abc import Mapping
from typing import Any

from .install import SLOT


def keep_sites_in_adapters(model: Any, configs: Any) -> None:
    """Add every site to each adapter's `modules_to_save`, as if the user had listed them."""
    if not isinstance(configs, Mapping) or not configs:
        return
    from peft.utils import ModulesToSaveWrapper, _set_trainable

    saved = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper))
    sites = [
        path for path, _ in model.named_modules() if path.endswith(f".{SLOT}") and not f"{path}.".startswith(saved)
    ]
    for name, config in configs.items():
        # A loaded adapter is marked as in inference mode. It brings its own list, or has no tensors for the sites.
        if sites and hasattr(config, "modules_to_save") and not config.inference_mode:
            config.modules_to_save = [*(config.modules_to_save or []), *sites]
            _set_trainable(model, name, sites, inference_mode=False)

"""PEFT freezes everything but its adapters and saves nothing else. The sites must train and be saved with them.

A base model has no way to declare such modules. So it adds them to `modules_to_save` when PEFT hands it the adapters'
configs, which is PEFT's last step in wrapping it.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..layers import all_layers


class SitesInAdapters:
    """A mixin for a patched model."""

    @property
    def peft_config(self) -> Any:
        if "peft_config" not in vars(self):
            raise AttributeError("peft_config")
        return vars(self)["peft_config"]

    @peft_config.setter
    def peft_config(self, configs: Any) -> None:
        vars(self)["peft_config"] = configs
        if isinstance(configs, Mapping) and configs:
            from .adapter_wrappers import save_sites_with  # which imports PEFT

            save_sites_with(self, configs)

    @peft_config.deleter
    def peft_config(self) -> None:
        del vars(self)["peft_config"]


def save_sites_with_active_adapter(model: nn.Module) -> None:
    """Make the active adapter save a module of ours that was added after PEFT had wrapped the model."""
    holders = [module for module in model.modules() if vars(module).get("peft_config")]
    if holders:
        from .adapter_wrappers import active_adapters, save_sites_with

        base: Any = holders[-1]  # PEFT's own wrappers hold the configs too
        save_sites_with(base, base.peft_config, first=active_adapters(base))


def save_sites_with_prompts(model: nn.Module) -> None:
    """Make prompt learning save the sites too. There PEFT hands the base model no config."""
    for module in model.modules():
        is_peft_model = hasattr(type(module), "active_peft_config") and hasattr(type(module), "get_prompt")
        wrapper: Any = module
        if is_peft_model and wrapper.active_peft_config.is_prompt_learning and all_layers(module):
            from .adapter_wrappers import save_sites_with

            save_sites_with(wrapper.base_model, wrapper.peft_config)
            return

"""PEFT freezes everything but its adapters and saves nothing else. The sites must train and be saved with them.

A base model has no way to declare such modules. So it adds them to `modules_to_save` when PEFT hands it the adapters'
configs, which is PEFT's last step in wrapping it.
"""

from collections.abc import Mapping
from typing import Any

from ..sites.attach import slots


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
            _save_sites_with(self, configs)

    @peft_config.deleter
    def peft_config(self) -> None:
        del vars(self)["peft_config"]


def _save_sites_with(model: Any, configs: Mapping[str, Any]) -> None:
    from peft.utils import ModulesToSaveWrapper

    saved = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper))
    paths = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in slots()]
    sites = [path for path in paths if not f"{path}.".startswith(saved)]
    for name, config in configs.items():
        # A loaded adapter is marked as in inference mode. It brings its own list, or has no tensors for the sites.
        if not sites or not hasattr(config, "modules_to_save") or config.inference_mode:
            continue
        config.modules_to_save = [*(config.modules_to_save or []), *sites]
        for path in sites:
            if isinstance(layer := model.get_submodule(path), ModulesToSaveWrapper):
                layer.update(name)
            else:
                model.set_submodule(path, ModulesToSaveWrapper(layer, name).train(layer.training))
                model.get_submodule(path).set_adapter(name)

"""The wrapper in which PEFT keeps each adapter's copy of a site, or of a module that holds one."""

from collections.abc import Mapping, Sequence
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from .attach import slots


class SiteWrapper(ModulesToSaveWrapper):
    """PEFT demands every tensor of a wrapped module from an adapter's file, and ignores any others.

    An adapter may have none of ours, or only some. So ours are taken as they come.
    """

    site_path = ""  # if what is wrapped is a site itself
    configs: Mapping[str, Any]
    loading = ""

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        """PEFT calls this just before it loads an adapter."""
        self.loading = adapter_name
        keys = super().adapter_state_dict_load_map(adapter_name)
        return {key: target for key, target in keys.items() if not self._is_ours(key)}

    def check_set_adapter(self, adapter_name: str | list[str]) -> str | None:
        """An adapter that was added later gets its own copy as it becomes active."""
        if self.site_path and isinstance(adapter_name, str) and _trains_sites(self.configs.get(adapter_name)):
            self.include(adapter_name)
        return super().check_set_adapter(adapter_name)

    def include(self, adapter_name: str) -> None:
        config = self.configs[adapter_name]
        self.update(adapter_name)
        if self.site_path not in (config.modules_to_save or ()):
            config.modules_to_save = [*(config.modules_to_save or ()), self.site_path]

    def _is_ours(self, key: str) -> bool:
        return bool(self.site_path) or not set(key.split(".")).isdisjoint(slots())


def _trains_sites(config: Any) -> bool:
    """A loaded adapter is marked as in inference mode. It brings its own list, or has no tensors for the sites."""
    return hasattr(config, "modules_to_save") and not config.inference_mode


def _into_the_copy(wrapper: SiteWrapper, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
    for key in keys if wrapper.loading in wrapper.modules_to_save else ():
        if wrapper._is_ours(key) and not key.startswith(("modules_to_save.", "original_module.")):
            state_dict[f"{prefix}modules_to_save.{wrapper.loading}.{key}"] = state_dict.pop(prefix + key)


def active_adapters(model: Any) -> list[str]:
    return next((module.active_adapters for module in model.modules() if isinstance(module, BaseTunerLayer)), [])


def save_sites_with(model: Any, configs: Mapping[str, Any], first: Sequence[str] = ()) -> None:
    """Give each adapter that is being trained, and those named `first`, its own copy of every site."""
    wrapped = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper))
    paths = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in slots()]
    trained = [*first, *(name for name, config in configs.items() if _trains_sites(config))]
    for path in paths:
        if trained and not f"{path}.".startswith(wrapped):
            layer = model.get_submodule(path)
            wrapper = ModulesToSaveWrapper(layer, trained[0]).train(layer.training)
            model.set_submodule(path, wrapper)
            wrapper.set_adapter(trained[0])
    for path, module in list(model.named_modules()):
        if type(module) is ModulesToSaveWrapper and any(f"{site}.".startswith(f"{path}.") for site in paths):
            module.__class__ = SiteWrapper
            module.site_path = path if path in paths else ""
            module.register_load_state_dict_pre_hook(_into_the_copy)
        if isinstance(module, SiteWrapper):
            module.configs = configs
            for name in trained if module.site_path else ():
                module.include(name)

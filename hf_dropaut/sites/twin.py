"""A second set of module objects around a model's own tensors, whose modes can change without touching the model."""

import copy
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

_SHARED = ("_parameters", "_buffers")  # offloading and sharding swap the tensors in these


def twins_of(model: nn.Module) -> dict[nn.Module, nn.Module] | None:
    """Return each module's twin. None if a module's `forward` is tied to the original, as a closure is.

    Nothing is copied but the module objects and their tables, so this takes no memory to speak of.
    """
    twins = {module: object.__new__(type(module)) for module in model.modules()}
    if any(map(_is_tied, twins)):
        return None
    memo: dict[int, Any] = {id(module): twin for module, twin in twins.items()}
    states = {twin: nn.Module.__getstate__(module) for module, twin in twins.items()}
    for twin, state in states.items():
        vars(twin).update(state)
        memo |= {id(value): value for name, value in state.items() if not _points_at_modules(name, value)}
        memo |= {id(tensor): tensor for name in _SHARED for tensor in state[name].values()}
    for twin, state in states.items():
        for name, value in state.items():
            if _points_at_modules(name, value):
                vars(twin)[name] = copy.deepcopy(value, memo)
            elif isinstance(value, dict) and name not in _SHARED:  # hooks and caches
                vars(twin)[name] = copy.copy(value)
    return twins


def _points_at_modules(name: str, value: object) -> bool:
    """Whether an attribute is a replaced `forward`, a module's method, or holds modules, as that of children does."""
    if "_hooks" in name:  # a hook is told which module calls it, and may keep state that must not be copied
        return False
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    owners = (item.__self__ if isinstance(item, MethodType) else item for item in list(items))
    return name.endswith("forward") or any(isinstance(owner, nn.Module) for owner in owners)


def _is_tied(module: nn.Module) -> bool:
    forwards = [value for name, value in list(vars(module).items()) if name.endswith("forward")]
    return isinstance(module, torch.jit.ScriptModule) or any(
        isinstance(forward, FunctionType) or hasattr(forward, "__wrapped__")
        for forward in forwards
        if not isinstance(forward, MethodType | partial)
    )

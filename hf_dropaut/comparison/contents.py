"""What the parts of a trainer hold: their settings, their state, and the objects that they use."""

import argparse
import dataclasses
import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

PLAIN = (type(None), str, bytes, int, float, Enum, PurePath, np.generic)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
MAX_ITEMS = 256  # a longer container is data, and is not looked into

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_TRAINING_PARTS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.utils.data.Dataset,
    argparse.Namespace,
    SimpleNamespace,
)


def walk(roots: Iterable[object]) -> Iterator[Any]:
    """Yield the roots and all that they hold, in an order that is the same in another process."""
    seen = {}
    pending = deque(roots)
    while pending:
        value = pending.popleft()
        if isinstance(value, PLAIN):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield value
            pending.extend(_held_by(value))


def has_own_state(value: object) -> bool:
    """Whether its attributes belong to the run. Those of a logger, a lock or an open file do not."""
    if isinstance(value, type | transformers.Trainer) or not hasattr(value, "__dict__"):
        return False
    is_training_part = isinstance(value, (*_TRAINING_PARTS, transformers.TrainerCallback))
    return is_training_part or dataclasses.is_dataclass(value) or _is_users(type(value))


def _held_by(value: Any) -> list[object]:
    if isinstance(value, CONTAINERS) and len(value) > MAX_ITEMS:
        return []
    if isinstance(value, dict):
        return _names_and_values(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, CONTAINERS):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and _is_users(value):
        return [value.__defaults__, value.__kwdefaults__, value.__closure__]
    if isinstance(value, CellType):
        with suppress(ValueError):  # the variable has no value yet
            return [value.cell_contents]
    return _names_and_values(vars(value)) if has_own_state(value) else []


def _names_and_values(items: dict[Any, object]) -> list[object]:
    """Other keys than names are left out, since PyTorch numbers its hooks by a count over the whole process."""
    names = sorted(key for key in items if isinstance(key, str))
    unnamed = [value for key, value in items.items() if not isinstance(key, str)]
    return [*names, *(items[name] for name in names), *unnamed]


@functools.cache
def _is_users_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = name.partition(".")[0] in sys.stdlib_module_names or path.startswith(_INSTALLED)
    return name == "__main__" or not is_library


def _is_users(code: type | FunctionType) -> bool:
    return _is_users_module(code.__module__ or "builtins")

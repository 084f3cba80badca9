"""Attributes of one trainer, changed for a while."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """An attribute of one object, for a while."""
    before = vars(owner).get(name, ...)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is ...:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def figures_kept(trainer: object) -> Iterator[None]:
    """Subclasses add up side figures of each loss, in dicts and counters. Held-out batches must not count."""
    with ExitStack() as cleanup:
        for name, value in list(vars(trainer).items()):
            if type(value) in (int, float) or (isinstance(value, dict) and "dataset" not in name):
                cleanup.enter_context(replaced(trainer, name, _scratch_copy(value)))
        yield


def _scratch_copy(value: Any, depth: int = 3) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.clone()
    if not (isinstance(value, dict | list) and depth):
        return value
    scratch = copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else ():
        scratch[key] = _scratch_copy(item, depth - 1)
    return scratch

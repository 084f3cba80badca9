"""Putting back whatever serves every trainer, so that no run begins with another's count, best score or generator.

The objects are restored in place. Copies would lose their links, such as that of a loss to the callback that sets it.
"""

import io
import random
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CellType
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ..errors import DropAutError
from .contents import CONTAINERS, MAX_ITEMS, PLAIN, has_own_state, walk

_MAX_NUMBERS = 2**16  # a larger array holds data or weights, and is not copied


class SharedState:
    """Finds the objects that a trainer has in common with the first one."""

    def __init__(self) -> None:
        self._of_first: dict[int, Callable[[], object]] | None = None

    @contextmanager
    def restored(self, parts: Sequence[object]) -> Iterator[None]:
        """Undo what the block does to the shared ones among these parts. Of the first trainer's, any may be shared."""
        if self._of_first is None:
            self._of_first = dict(_references(parts))
        else:
            known = self._of_first
            parts = [value for value in walk(parts) if id(value) in known and known[id(value)]() is value]
            _refuse_iterators(parts)
        with ExitStack() as undo:
            for value in walk(parts):
                _restore_later(value, undo)
            yield


def _refuse_iterators(shared: Sequence[object]) -> None:
    for value in walk(shared):
        is_harmless = isinstance(value, io.IOBase) or has_own_state(value)  # a file, or one that can be restored
        if isinstance(value, Iterator) and not is_harmless:
            raise DropAutError(
                f"One iterator (a {type(value).__name__}) serves every trainer, so each run would go on where the last "
                "one stopped. Build it, and whatever holds it, inside make_trainer."
            )


def _references(parts: Sequence[object]) -> Iterator[tuple[int, Callable[[], object]]]:
    """Yield a way to recognise each object that keeps neither a model nor a data set in memory."""
    for value in walk(parts):
        try:
            yield id(value), weakref.ref(value)
        except TypeError:  # as for a list or a dict
            if not isinstance(value, PLAIN) and not any(map(_is_heavy, walk([value]))):
                yield id(value), lambda value=value: value  # type: ignore[misc]


def _is_heavy(value: object) -> bool:
    is_data = isinstance(value, CONTAINERS) and len(value) > MAX_ITEMS
    return is_data or isinstance(value, nn.Module | nn.Parameter | transformers.Trainer)


def _restore_later(value: Any, undo: ExitStack) -> None:
    if type(value) in (dict, OrderedDict, defaultdict, Counter, list, deque, set):
        undo.callback(_refill, value, value.copy())
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, torch.Generator | np.random.RandomState):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _MAX_NUMBERS:
        undo.callback(np.copyto, value, value.copy())
    elif _is_small_tensor(value):
        undo.callback(_reset_tensor, value, value.detach().clone())
    elif isinstance(value, CellType):
        with suppress(ValueError):  # the variable has no value yet
            undo.callback(setattr, value, "cell_contents", value.cell_contents)
    elif has_own_state(value):
        undo.callback(_refill, vars(value), vars(value).copy())


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(items)


def _is_small_tensor(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta
    return is_plain and value.numel() <= _MAX_NUMBERS


def _reset_tensor(tensor: Tensor, saved: Tensor) -> None:
    saved = saved.to(tensor.device)
    if not torch.equal(tensor, saved):
        tensor.data = saved

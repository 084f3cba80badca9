"""Hooks that a copy or a pickle of the model leaves behind."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_GET_STATE = "__getstate__"  # `copy` and `pickle` look this up on the instance first


class _StockState:
    """Stands in for one module's `__getstate__`, and leaves our hooks, and itself, out."""

    def __init__(self, host: nn.Module) -> None:
        self.host = host
        self.handles: list[RemovableHandle] = []

    def __call__(self) -> dict[str, Any]:
        ours = {handle.id for handle in self.handles}
        tables = {id(ref()) for handle in self.handles for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref)}
        state = dict(type(self.host).__getstate__(self.host))
        del state[_GET_STATE]
        for name, value in state.items():
            if id(value) in tables:
                state[name] = OrderedDict(item for item in value.items() if item[0] not in ours)
        return state


@contextmanager
def left_out_of_copies(host: nn.Module, handle: RemovableHandle) -> Iterator[None]:
    """Keep a hook of `host` out of its copies, and remove it at the end."""
    state = vars(host).setdefault(_GET_STATE, _StockState(host))
    state.handles.append(handle)
    try:
        yield
    finally:
        handle.remove()
        state.handles.remove(handle)
        if not state.handles:
            del vars(host)[_GET_STATE]

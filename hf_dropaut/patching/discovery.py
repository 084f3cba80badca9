"""Finding the sites of a model that has no table row, by watching one forward pass."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..batches import eval_mode, run
from ..layers import AutoDropout
from ..sites.blocks import find_blocks
from ..sites.conventions import block_places
from ..sites.families import entry_places
from ..sites.modules import CHANNELS_FIRST, CONVOLUTIONS
from ..sites.replaceable import with_replaceable_rates
from ..sites.site import HEAD, Site, with_kinds
from .attach import SLOT

_LINEAR_MAPS = (nn.Linear, *CONVOLUTIONS)
_AFFINE_OUTPUTS = (*_LINEAR_MAPS, nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class _Call:
    path: str
    module: nn.Module
    input: Tensor
    output: Tensor
    dim: int
    is_attention: bool = False
    is_repeat: bool = False  # its parent has run before


class _Trace(TorchFunctionMode):
    """Records module calls, and how many operations read each of their tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.dropouts: list[_Call] = []
        self.layers: list[_Call] = []
        self.reads: Counter[int] = Counter()
        self.passes: Counter[str] = Counter()  # of each module
        self.inside_dropout = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_read = func is Tensor.__setitem__ or bool(_tensors(result))
        if is_read and not self.inside_dropout:
            self.reads.update(map(id, _tensors((args, kwargs))))
        return result

    def enter(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.passes[path] += 1

    def enter_dropout(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.inside_dropout = True

    def leave_dropout(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        output = output.clone()  # in eval mode the output is the input, and the two must be told apart
        if args and args[0].ndim > 1:
            dim = module.dim if isinstance(module, AutoDropout) else self._feature_axis(args[0])
            is_attention = not isinstance(module, AutoDropout) and _is_attention(args[0])
            is_repeat = self.passes[path.rpartition(".")[0]] > 1
            self.dropouts.append(_Call(path, module, args[0], output, dim, is_attention, is_repeat))
        self.reads[id(output)] = 0  # the id may have been a freed tensor's
        self.inside_dropout = False
        return output

    def leave_layer(self, path: str, module: Any, args: tuple[Any, ...], output: Any) -> None:
        if args and isinstance(output, Tensor):
            width = module.weight.shape[0]
            channels_first = isinstance(module, CHANNELS_FIRST) or (output.ndim > 3 and output.shape[-1] != width)
            self.layers.append(_Call(path, module, args[0], output, 1 if channels_first and output.ndim > 2 else -1))
            self.reads[id(output)] = 0

    def _feature_axis(self, x: Tensor) -> int:
        """Channels come first after a convolution, and in an image that no layer has seen yet."""
        if not self.layers:
            return 1 if x.ndim > 3 else -1
        last = self.layers[-1]
        return 1 if last.dim == 1 and x.ndim == last.output.ndim and x.shape[1] == last.output.shape[1] else -1

    def _absorbs(self, call: _Call, site: _Call, kinds: tuple[type, ...]) -> bool:
        """Whether the module is a stock one, along the site's axis, whose weight serves this call alone."""
        ndim = site.input.ndim
        return (
            type(call.module) in kinds
            and call.dim % ndim == site.dim % ndim
            and self.reads[id(call.module.weight)] == 1
        )

    def sink(self, site: _Call) -> str | None:
        readers = (c for c in self.layers if c.input is site.output and self._absorbs(c, site, _LINEAR_MAPS))
        return next((call.path for call in readers if self.reads[id(site.output)] == 1), None)

    def source(self, site: _Call) -> tuple[str, ...]:
        writers = (c for c in self.layers if c.output is site.input and self._absorbs(c, site, _AFFINE_OUTPUTS))
        shared = self.reads[id(site.input)] > 0 or sum(other.input is site.input for other in self.dropouts) > 1
        return () if shared else tuple(call.path for call in writers)


def discover_sites(model: nn.Module, batch: Any) -> list[Site]:
    """A site for each call of a dropout module, attention probabilities aside, and one for the classifier's input.

    The classifier is the last linear layer to run. If no dropout feeds it, its site is named "head" and
    is patched on request only.
    """
    trace = _watch(model, batch)
    classifier = next((call for call in reversed(trace.layers) if isinstance(call.module, nn.Linear)), None)
    hidden = {call.path for call in trace.dropouts if not call.is_attention}
    trace.dropouts = [call for call in trace.dropouts if call.path in hidden]  # a shared module counts every call
    calls = Counter(call.path for call in trace.dropouts)
    seen = Counter[str]()
    sites: list[Site] = []
    for call in trace.dropouts:
        is_layer = isinstance(call.module, AutoDropout)
        if is_layer and seen[call.path]:
            continue
        is_shared = calls[call.path] > 1
        is_split = is_shared and not is_layer
        can_fold = not (is_shared and is_layer)
        sites.append(
            Site(
                name=f"{call.path}.{seen[call.path]}" if is_split else call.path,
                order=len(sites),
                path=call.path,
                side="self" if is_layer else "output",
                width=call.input.shape[call.dim],
                dim=call.dim,
                dropout=None if is_layer else call.path,
                call=seen[call.path],
                calls=calls[call.path] if is_split else 1,
                sink=trace.sink(call) if can_fold else None,
                source=trace.source(call) if can_fold else (),
                head=classifier is not None and classifier.input is call.output,
                default=not call.is_attention,
                idle=is_split and call.is_repeat,
            )
        )
        seen[call.path] += 1
    if classifier is not None and not any(site.head for site in sites):
        path = classifier.path
        width = classifier.input.shape[-1]
        sites.append(Site(HEAD, len(sites), path, "input", width, sink=path, head=True, default=False))
    is_from_a_library = "pretrained_cfg" in vars(model) or hasattr(model, "config")
    unseen = _unseen_places(model, sites) if is_from_a_library else []
    return with_kinds([*entry_places(model), *unseen, *sites])


def _unseen_places(model: nn.Module, seen: Sequence[Site]) -> list[Site]:
    """Where dropout is functional there was nothing to see, and the conventions decide."""
    blocks = find_blocks(model)
    paths = [f"{site.path}." for site in seen if site.default]
    bare = tuple(f"{block}." for block in blocks if not any(path.startswith(f"{block}.") for path in paths))
    places = with_replaceable_rates(model, list(block_places(model, blocks)))
    return [replace(site, optional=True) for site in places if f"{site.path}.".startswith(bare)]


def _watch(model: nn.Module, batch: Any) -> _Trace:
    trace = _Trace()
    with torch.no_grad(), eval_mode(model), ExitStack() as hooks:
        for path, module in model.named_modules():
            if any(isinstance(child, nn.Dropout) for child in module.children()):
                hooks.enter_context(module.register_forward_pre_hook(partial(trace.enter, path)))
            is_free_dropout = isinstance(module, nn.Dropout) and not hasattr(module, SLOT)
            if is_free_dropout or isinstance(module, AutoDropout):
                hooks.enter_context(module.register_forward_pre_hook(trace.enter_dropout))
                hooks.enter_context(module.register_forward_hook(partial(trace.leave_dropout, path)))
            elif isinstance(module, (*_AFFINE_OUTPUTS, nn.GroupNorm)) and module.weight is not None:
                hooks.enter_context(module.register_forward_hook(partial(trace.leave_layer, path)))
        with trace:
            run(model, batch)
    return trace


def _tensors(value: Any) -> list[Tensor]:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [value] if isinstance(value, Tensor) else [tensor for item in items for tensor in _tensors(item)]


def _is_attention(x: Tensor) -> bool:
    """Attention probabilities: rows that are non-negative and sum to 1, or to 0 where they are masked out."""
    sums = x.float().sum(-1)
    return x.ndim > 2 and bool((x >= 0).all() and sums.any() and (((sums - 1).abs() < 0.02) | (sums == 0)).all())

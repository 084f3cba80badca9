"""The hooks that hand an encoder's blocks fewer tokens, and give its output the full length back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import DropAutError
from ..layers.tokens import Cut, Kept, take
from .encoders import Encoder

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Hooks = list[tuple[nn.Module, RemovableHandle]]
_ROTARY_TABLES = "position_embeddings"


@dataclass(frozen=True)
class _Step:
    """What one call of a block does to its tokens.

    Attributes:
        arriving: The slots to take from its input, if that has the full length.
        cut: The cut that is made before it.
        kept: The slots that it computes. None while those are all the tokens.
        lengthens: Whether its output gets the full length back.
        masks_only_padding: Whether its mask says no more than the slots' sizes do.
    """

    arriving: Kept | None = None
    cut: Cut | None = None
    kept: Kept | None = None
    lengthens: bool = False
    masks_only_padding: bool = False


@dataclass
class _Pass:
    """One thread's way through the blocks. Unless the backbone's call allows otherwise, rows leave each block full."""

    stays_short: bool = False
    masks_only_padding: bool = False
    next_index: int = 0
    kept: Kept | None = None
    step: _Step = field(default_factory=_Step)


class Shortener:
    """Hooks on an encoder. A subclass says where to cut, and which tokens to keep.

    Activation checkpointing calls a block again during the backward pass, perhaps after other forward passes. So
    each call's step is kept for as long as the memory of its input, which is what checkpointing holds on to.
    """

    is_in_use = True  # until it is, compiled code need not break at the hooks

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.depth = len(encoder.blocks)
        self.last_index = self.depth if encoder.last_norm else self.depth - 1
        self.mask_name = encoder.mask_name
        self._forget_calls()

    def cut(self, index: int, x: Tensor, slots: Callable[[], Kept]) -> Cut | None:
        """The cut to make before block `index`, if any. `slots()` describes those of `x`."""
        raise NotImplementedError

    def install(self) -> Hooks:
        backbone = self.encoder.backbone
        hooks = [
            (backbone, backbone.register_forward_pre_hook(self._before_backbone, with_kwargs=True)),
            (backbone, backbone.register_forward_hook(self._after_backbone, always_call=True)),
        ]
        for index, module in enumerate([*self.encoder.blocks, self.encoder.last_norm][: self.last_index + 1]):
            assert module is not None
            before = partial(self._before, index)  # first of all hooks, to see the input that checkpointing holds
            hooks.append((module, module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)))
            hooks.append((module, module.register_forward_hook(self._after, prepend=True)))
        return hooks

    def _before_backbone(self, backbone: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self.is_in_use:
            stays_short = not asks_for(backbone, kwargs, "output_hidden_states")
            self._start_pass(stays_short=stays_short, masks_only_padding=self._masks_only_padding(args, kwargs))

    def _masks_only_padding(self, args: Args, kwargs: Kwargs) -> bool:
        """Then one row of mask does for all queries, which spares each block a mask of tokens by tokens."""
        layout = self.encoder.layout
        mask = _mask_in(args, kwargs, self.mask_name)
        return layout.reads_text and not layout.has_windows and isinstance(mask, Tensor) and mask.ndim == 2

    def _after_backbone(self, backbone: nn.Module, args: Args, output: Any) -> None:
        if self.is_in_use:
            self._start_pass(stays_short=False, masks_only_padding=False)

    def _before(self, index: int, block: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        return self._shorten(index, args, kwargs) if self.is_in_use else None

    def _after(self, block: nn.Module, args: Args, output: Tensor) -> Tensor | None:
        return self._lengthen(output) if self.is_in_use else None

    @torch.compiler.disable
    def _start_pass(self, *, stays_short: bool, masks_only_padding: bool) -> None:
        self._passes[threading.get_ident()] = _Pass(stays_short, masks_only_padding)

    @torch.compiler.disable
    def _shorten(self, index: int, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        current = self._passes.setdefault(threading.get_ident(), _Pass())
        x, mask = block_inputs(args, kwargs, self.mask_name)
        is_replay = ModuleTracker().is_bw
        step = current.step = self._recall(index, x) if is_replay else self._decide(current, index, x, mask)
        if step.kept is None:
            return None
        if step.arriving:
            x = step.arriving.shorten(x)
        if step.cut:
            x = step.cut.apply(x)
        args, kwargs = _with_argument(args, kwargs, 0, "hidden_states", x)
        if index == self.depth:
            return args, kwargs
        if (mask := step.kept.attention_mask(None if step.masks_only_padding else mask, x.dtype)) is not None:
            args, kwargs = _with_argument(args, kwargs, 1, self.mask_name, mask.to(x.device))
        if tables := kwargs.get(_ROTARY_TABLES):
            rows = tuple(take(table.expand(len(x), -1, -1), step.kept.positions) for table in tables)
            kwargs = kwargs | {_ROTARY_TABLES: rows}
        return args, kwargs

    @torch.compiler.disable
    def _lengthen(self, output: Tensor) -> Tensor | None:
        step = self._passes[threading.get_ident()].step
        return step.kept.lengthen(output) if step.kept and step.lengthens else None

    def _decide(self, current: _Pass, index: int, x: Tensor, mask: Tensor | None) -> _Step:
        is_in_turn = index in (0, current.next_index)  # a user may call the last norm on a hidden state
        step = self._advance(current, index, x, mask) if is_in_turn else _Step()
        self._has_cut = current.kept is not None
        self._steps.setdefault(x.untyped_storage(), {})[index] = step
        return step

    @torch.no_grad()
    def _advance(self, current: _Pass, index: int, x: Tensor, mask: Tensor | None) -> _Step:
        before = current.kept if index else None
        arriving = None if current.stays_short else before
        cut = self.cut(index, arriving.shorten(x) if arriving else x, lambda: before or Kept.whole(x, mask))
        current.kept = cut.kept if cut else before
        current.next_index = index + 1
        lengthens = index == self.last_index or not current.stays_short
        return _Step(arriving, cut, current.kept, lengthens, current.masks_only_padding)

    def _recall(self, index: int, x: Tensor) -> _Step:
        step = self._steps.get(x.untyped_storage(), {}).get(index)
        if step is None and self._has_cut:
            raise DropAutError(
                "Activation checkpointing ran a block again on a copy of its input, so the tokens that it kept are "
                "not known. Checkpoint each block on its own, and do not offload the activations."
            )
        return step or _Step()

    def _forget_calls(self) -> None:
        self._passes: dict[int, _Pass] = {}  # by thread
        self._steps = WeakIdKeyDictionary()
        self._has_cut = False  # in the latest pass

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_passes", "_steps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_calls()


def asks_for(model: nn.Module, kwargs: Kwargs, output: str) -> bool:
    """Whether a call or the model's config asks for such as "output_hidden_states"."""
    return bool(kwargs.get(output) or getattr(getattr(model, "config", None), output, False))


def block_inputs(args: Args, kwargs: Kwargs, mask_name: str) -> tuple[Tensor, Tensor | None]:
    """The hidden states and the attention mask in a block's arguments."""
    return args[0] if args else kwargs["hidden_states"], _mask_in(args, kwargs, mask_name)


def _mask_in(args: Args, kwargs: Kwargs, name: str) -> Tensor | None:
    """Blocks and text backbones both take it second."""
    return args[1] if len(args) > 1 else kwargs.get(name)


def _with_argument(args: Args, kwargs: Kwargs, position: int, name: str, value: Tensor) -> tuple[Args, Kwargs]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}

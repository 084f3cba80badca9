"""`LevelDropout`: dropout of any kind, at a rate that steering can move."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from .fast import drop_elements
from .kinds import DENSE, KINDS, UNLISTED_MAX_RATE, drop
from .noise import MAX_RATE
from .reference import rate_of

PATIENCE = 100  # training passes without steering before the warning


def logit(rate: float) -> float:
    return math.log(rate / (1 - rate)) if rate > 0 else -128.0  # finite, and its sigmoid is 0 in fp32


class LevelDropout(nn.Module):
    """The identity at inference. Its one tensor is the buffer `level`, the logit of the rate, always in fp32."""

    level: Tensor
    own_rate = 0.0  # the rate at strength 0: the one that the model came with, or that the user gave
    is_lifted = False  # whether `own_rate` is the settings' `rate_if_zero`, in place of the model's 0
    is_chosen = False  # whether the user asked for this kind by name
    dim = -1  # the feature axis
    prefix_tokens = 0  # how many tokens at the start are never dropped
    fills = False  # whether a dropped token becomes a fixed vector, and not zeros

    def __init__(self, kind: str, rate: float, bounds: tuple[float, float] = (0.0, 1.0), *, steered: bool) -> None:
        super().__init__()
        self.kind = kind
        self.steered = steered
        self.max_rate = KINDS[kind].max_rates.get(DENSE, UNLISTED_MAX_RATE)  # the rate at full strength
        self.bounds = (min(bounds[0], MAX_RATE), min(bounds[1], MAX_RATE))
        self.starting_rate = self.clamped(rate)
        self.site: Any = None  # set by whoever places the layer
        self.patience: int | None = PATIENCE if steered else None
        self.register_buffer("level", torch.tensor([logit(self.starting_rate)], dtype=torch.float32))
        self._known_rate: float | None = self.starting_rate  # so that nothing has to wait for a device
        self._known_level: float | None = None  # that it was computed from
        self.register_load_state_dict_pre_hook(_before_loading)

    def clamped(self, rate: float) -> float:
        return min(max(rate, self.bounds[0]), self.bounds[1])

    @property
    def rate(self) -> float:
        """On a CPU, where looking is free, this also follows any direct write to `level`."""
        level = self.level.item() if self.level.is_cpu else self._known_level
        if self._known_rate is None or level != self._known_level:
            self._known_rate, self._known_level = float(rate_of(self.level.float(), self.bounds)), level
        return self._known_rate

    def set_rate(self, rate: float) -> None:
        if self.level.dtype != torch.float32:  # FSDP's mixed precision casts buffers without `_apply`
            self.level = self.level.float()
        self._known_rate, self._known_level = self.clamped(rate), None
        self.level.fill_(logit(self._known_rate))

    def reset_parameters(self, names: Collection[str] | None = None) -> None:
        """Initialise the named tensors, or all of them."""
        if names is None or "level" in names:
            self.set_rate(self.starting_rate)
        else:
            self._known_rate = None

    def forward(self, x: Tensor) -> Tensor:
        return self._drop(x) if self.training else x

    def _drop(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            if not (rate := self.rate):
                return x
            if KINDS[self.kind].mask_shape is tuple:
                return drop_elements(x, rate)
        features = x.movedim(self.dim, -1)
        chance = rate_of(self.level.to(x.device), self.bounds)
        return drop(features, chance, KINDS[self.kind], self.prefix_tokens, fills=self.fills).movedim(-1, self.dim)

    def remind_to_steer(self) -> None:
        """Count one training pass, and warn once if many go by with no steering."""
        if torch.compiler.is_compiling() or self.patience is None:
            return
        self.patience = self.patience - 1 or None
        if self.patience is None:
            warnings.warn(
                "Dropout levels are not being steered, so they stay at their starting rate. Call hf_dropaut.steer "
                "on your trainer or around your loop, or choose variant='fixed'.",
                stacklevel=2,
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to any device, but not to another dtype: bf16 would lose small steering steps."""
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, before in buffers.items():
            if (after := self.get_buffer(name)).dtype != before.dtype:
                setattr(self, name, before.to(after.device))
        return self

    def extra_repr(self) -> str:
        return repr(self.kind) + ("" if self.level.is_meta else f", rate={self.rate:.4f}")


def _before_loading(layer: LevelDropout, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A file that lacks the whole layer was saved before it became a default. The layer is the identity there."""
    layer._known_rate = None
    if layer.site is not None and layer.site.optional and not any(key.startswith(prefix) for key in state_dict):
        state_dict.update(layer.state_dict(prefix=prefix))

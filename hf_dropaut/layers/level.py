"""`LevelDropout`: dropout of any kind, at a rate that steering can move."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from .kinds import KINDS, drop
from .noise import MAX_RATE
from .reference import rate_of

PATIENCE = 500  # training passes without steering before the warning


def logit(rate: float) -> float:
    return math.log(rate / (1 - rate)) if rate > 0 else -128.0  # finite, and its sigmoid is 0 in fp32


class LevelDropout(nn.Module):
    """The identity at inference. Its one tensor is the buffer `level`, the logit of the rate, always in fp32."""

    level: Tensor

    def __init__(self, kind: str, rate: float, bounds: tuple[float, float] = (0.0, 1.0), *, steered: bool) -> None:
        super().__init__()
        self.kind, self.steered = kind, steered
        self.bounds = (min(bounds[0], MAX_RATE), min(bounds[1], MAX_RATE))
        self.starting_rate = self.clamped(rate)
        self.site: Any = None  # set by `sites.attach`
        self.patience: int | None = PATIENCE if steered else None
        self.register_buffer("level", torch.tensor([logit(self.starting_rate)], dtype=torch.float32))

    def clamped(self, rate: float) -> float:
        return min(max(rate, self.bounds[0]), self.bounds[1])

    @property
    def rate(self) -> float:
        return float(rate_of(self.level, self.bounds))

    def set_rate(self, rate: float) -> None:
        self.level.fill_(logit(self.clamped(rate)))

    def reset_parameters(self, names: Collection[str] | None = None) -> None:
        """Initialise the named tensors, or all of them."""
        if names is None or "level" in names:
            self.set_rate(self.starting_rate)

    def forward(self, x: Tensor) -> Tensor:
        return drop(x, rate_of(self.level, self.bounds), KINDS[self.kind]) if self.training else x

    def remind_to_steer(self) -> None:
        """Count one training pass, and warn once if many go by with no steering."""
        if torch.compiler.is_compiling() or self.patience is None:
            return
        self.patience = self.patience - 1 or None
        if self.patience is None:
            warnings.warn(
                "Dropout levels are not being steered, so they stay at their starting rate. Add DropAutCallback "
                "to your Trainer, call RateSteering.update in your loop, or choose variant='fixed'.",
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

"""The three AD networks of "DropAut: Automatic Dropout Approaches to Learn and Adapt Drop Rates".

Their weights are bare parameters, so that tools which look for `nn.Linear` (weight initialisers, quantisers,
LoRA's "all-linear") leave them alone.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..config import DropAutConfig
from . import fast, reference
from .base import AutoDropout


class _NetworkDropout(AutoDropout):
    has_network = True
    variant: str
    weight: nn.Parameter
    bias: nn.Parameter

    def __init__(
        self,
        width: int,
        *,
        rate: float | None = None,
        constraint: tuple[float, float] | None = None,
        reduction_ratio: int = 16,
        scaling: str = "train",
        mode: str = "steered",
        dim: int = -1,
    ) -> None:
        """`width` is the size of the feature axis `dim`. The other options are those of `DropAutConfig`."""
        settings = DropAutConfig(
            self.variant, rate=rate, constraint=constraint, reduction_ratio=reduction_ratio, scaling=scaling, mode=mode
        )
        super().__init__(width, settings, dim)
        for name, shape in self._shapes().items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.reset_parameters()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def _features(self, x: Tensor) -> Tensor:
        """What the network's last layer reads."""
        return x

    def _scores(self, x: Tensor) -> Tensor:
        features = self._features(x)
        return linear(features, self.weight.to(features.dtype), self.bias.to(features.dtype))

    def _paper_rate(self, x: Tensor) -> Tensor:
        return reference.widen(self._scores(x)).sigmoid()  # eq. 7, 11 and 15


class DropAut(_NetworkDropout):
    """Dropout whose rate is a linear function of the input (eq. 7 to 10).

    Steered, each token has its own rate. In paper mode one rate is averaged over the whole batch.
    """

    variant = "dropaut"

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (1, self.width), "bias": (1,)}

    def _logit(self, x: Tensor) -> Tensor:
        return self.level + reference.token_offset(self._scores(x.detach()))  # (..., 1)

    def _fast_drop(self, x: Tensor) -> Tensor:
        return fast.TokenDropout.apply(x, self.weight.to(x.dtype), self.bias.to(x.dtype), self.level, self.bounds)

    def _paper_rate(self, x: Tensor) -> Tensor:
        return super()._paper_rate(x).mean()


class _PerUnitDropout(_NetworkDropout):
    def _logit(self, x: Tensor) -> Tensor:
        return self.level + reference.unit_offset(x, self._scores(x.detach()))  # (..., width)

    def _fast_drop(self, x: Tensor) -> Tensor:
        features = self._features(x.detach())
        if torch.is_autocast_enabled(x.device.type):
            features = features.to(torch.get_autocast_dtype(x.device.type))
        weight, bias = self.weight.to(features.dtype), self.bias.to(features.dtype)
        return fast.UnitDropout.apply(x, features, weight, bias, self.level, self.bounds)


class UnitsDropAut(_PerUnitDropout):
    """Dropout with a rate for each unit, from one square linear layer (eq. 11 to 13)."""

    variant = "units"

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.width, self.width), "bias": (self.width,)}


class BottleneckDropAut(_PerUnitDropout):
    """Dropout with a rate for each unit, through a ReLU layer `reduction_ratio` times narrower (eq. 14 and 15)."""

    variant = "bottleneck"
    hidden_weight: nn.Parameter
    hidden_bias: nn.Parameter

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = max(1, self.width // self.settings.reduction_ratio)
        return {
            "hidden_weight": (hidden, self.width),
            "hidden_bias": (hidden,),
            "weight": (self.width, hidden),
            "bias": (self.width,),
        }

    def _features(self, x: Tensor) -> Tensor:
        return linear(x, self.hidden_weight.to(x.dtype), self.hidden_bias.to(x.dtype)).relu()  # eq. 14


def build_layer(width: int, settings: DropAutConfig, dim: int = -1) -> AutoDropout:
    """The layer that `settings` describes."""
    for cls in (DropAut, UnitsDropAut, BottleneckDropAut):
        if cls.variant == settings.variant:
            return cls(
                width,
                rate=settings.rate,
                constraint=settings.constraint,
                reduction_ratio=settings.reduction_ratio,
                scaling=settings.scaling,
                mode=settings.mode,
                dim=dim,
            )
    return AutoDropout(width, settings, dim)

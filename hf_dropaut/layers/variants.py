"""The three AD networks of "DropAut: Automatic Dropout Approaches to Learn and Adapt Drop Rates".

Their weights are bare parameters, so that tools which look for `nn.Linear` (weight initialisers, quantisers,
LoRA's "all-linear") leave them alone.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from . import fast, paper, reference
from .config import DropAutConfig
from .element import AutoDropout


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

    @torch.no_grad()
    def reset_parameters(self, names: Collection[str] | None = None) -> None:
        super().reset_parameters(names)
        for name, parameter in self.named_parameters():
            # With test scaling the paper gives its AD network no gradient. DDP would wait for one.
            parameter.requires_grad_(not ((self.paper and self.test_scaling) or (self.site and self.site.idle)))
            if names is not None and name not in names:
                continue
            if name == "hidden_weight" or (name == "weight" and self.paper):
                bound = math.sqrt(6 / sum(parameter.shape))  # Glorot
                parameter.uniform_(-bound, bound)
            elif name == "hidden_bias" and not self.paper and len(parameter) < 4:
                parameter.fill_(1)  # so few ReLUs could all start dead, and would never learn
            else:
                parameter.zero_()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def _logit(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _fast_drop(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _features(self, x: Tensor) -> Tensor:
        """What the network's last layer reads."""
        return x

    def _scores(self, x: Tensor) -> Tensor:
        features = self._features(x)
        return linear(features, self.weight.to(features.dtype), self.bias.to(features.dtype))

    def _rate(self, x: Tensor) -> Tensor:
        if self.paper:
            return paper.rate(self._scores(x), self.bounds, shared=self.variant == "dropaut")
        return reference.rate_of(self._logit(x), self.bounds)

    def _level_keep(self) -> Tensor:
        return 1 - reference.rate_of(self.level, self.bounds)

    def _infer(self, x: Tensor) -> Tensor:
        if not self.test_scaling:
            return x
        features = self._features_last(x)
        keep = 1 - self._rate(features)  # eq. 10
        return self._laid_out_as(x, (features * (keep if self.paper else keep / self._level_keep())).to(x.dtype))

    def _drop(self, x: Tensor) -> Tensor:
        features = self._features_last(x)
        if not (self.paper or torch.compiler.is_compiling() or self.rate):
            return self._pass_on(x)
        if self.paper:
            y = paper.drop(features, self._rate(features), rescaled=not self.test_scaling)
        elif self.test_scaling or torch.compiler.is_compiling():
            y = self._reference_drop(features)
        else:
            y = self._fast_drop(features.reshape(-1, self.width)).view(features.shape)
        return self._laid_out_as(x, y)

    def _pass_on(self, x: Tensor) -> Tensor:
        """At rate 0 the network does not run. It still gets gradients, all zero, since DDP waits for them."""
        zero = sum(parameter[:0].sum() for parameter in self.parameters())
        return x + zero

    def _reference_drop(self, x: Tensor) -> Tensor:
        return reference.drop(x, self._logit(x), self.bounds, self._level_keep() if self.test_scaling else None)

    def _laid_out_as(self, x: Tensor, y: Tensor) -> Tensor:
        return y if self.dim in (-1, x.ndim - 1) else torch.empty_like(x).copy_(y.movedim(-1, self.dim))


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
        return fast.RowRateDropout.apply(x, self.weight.to(x.dtype), self.bias.to(x.dtype), self.level, self.bounds)


class _PerUnitDropout(_NetworkDropout):
    def _logit(self, x: Tensor) -> Tensor:
        return self.level + reference.unit_offset(x, self._scores(x.detach()))  # (..., width)

    def _fast_drop(self, x: Tensor) -> Tensor:
        features = self._features(x.detach())
        if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
            features = features.to(torch.get_autocast_dtype(x.device.type))
        weight, bias = self.weight.to(features.dtype), self.bias.to(features.dtype)
        return fast.UnitRateDropout.apply(x, features, weight, bias, self.level, self.bounds)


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
    classes = {cls.variant: cls for cls in (DropAut, UnitsDropAut, BottleneckDropAut)}
    if settings.variant not in classes:
        return AutoDropout(width, settings, dim)
    names = ("rate", "constraint", "reduction_ratio", "scaling", "mode")
    layer = classes[settings.variant](width, dim=dim, **{name: getattr(settings, name) for name in names})
    layer.is_lifted = bool(settings.rate_if_zero)
    return layer

"""`SkipNetworks`: a DropAut network for each site, which scores how much the model needs each token."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from ..layers.tokens import without_autocast
from .plan import WAYS, WHOLE, Plan, Setting


def features_of(x: Tensor) -> Tensor:
    """What a network reads of each token: its layer-normed state, in fp32."""
    return layer_norm(x.detach().float(), x.shape[-1:])


class SkipNetworks(nn.Module):
    """Each network has n + 1 weights. They are buffers: a `Teacher` trains them, and the user's optimiser must not.

    Attributes:
        weight: (sites, width).
        bias: (sites,).
        keep: (sites,). The setting's, which is saved with the weights that it was chosen for.
        way: (1,). The setting's, as its place in `WAYS`.
    """

    weight: Tensor
    bias: Tensor
    keep: Tensor
    way: Tensor

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        self.plan = plan
        sites = len(plan.blocks)
        self.register_buffer("weight", torch.zeros(sites, width, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(sites, dtype=torch.float32))
        self.register_buffer("keep", torch.full((sites,), WHOLE))
        self.register_buffer("way", torch.tensor([WAYS.index(Setting().way)]))
        self._known_setting: Setting | None = None  # so that nothing has to wait for a device
        self.register_load_state_dict_pre_hook(_forget_setting)

    @property
    def active(self) -> Self:
        """Itself. PEFT's wrapper hands this question to the active adapter's copy."""
        return self

    @property
    def setting(self) -> Setting:
        if self.keep.is_cpu or (self._known_setting is None and not self.keep.is_meta):
            self._known_setting = Setting(tuple(self.keep.tolist()), WAYS[int(self.way)])
        return self._known_setting or Setting()

    @property
    def skips(self) -> bool:
        """False until the networks have learned."""
        return self.setting.skips

    def use(self, setting: Setting) -> None:
        self.keep.copy_(torch.tensor(setting.keep or WHOLE))
        self.way.fill_(WAYS.index(setting.way))
        self._known_setting = setting

    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.bias.zero_()
        self.use(Setting())

    def forward(self, site: int, x: Tensor) -> Tensor:
        """(batch, tokens): the log of how much the model needs each token, over its row's mean."""
        weight, bias = (values[site].to(x.device, torch.float32) for values in (self.weight, self.bias))
        with without_autocast(x):
            return features_of(x) @ weight + bias

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to any device, but not to another dtype."""
        return super()._apply(lambda values: _moved_only(values, fn(values)), recurse)

    def extra_repr(self) -> str:
        return f"blocks={self.plan.blocks}, {self.setting}"


def _moved_only(before: Tensor, after: Tensor) -> Tensor:
    return after if after.dtype == before.dtype else before.to(after.device)


def _forget_setting(networks: SkipNetworks, *_: Any) -> None:
    networks._known_setting = None

"""`TokenScorers`: a linear scorer for each site, which says how much the model needs each token."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from ..errors import DropAutError
from .config import MERGE_METHODS, WHOLE, KeepRates, SkipConfig


class TokenScorers(nn.Module):
    """Each has n + 1 weights. They are buffers: a `Teacher` trains them, and the user's optimiser must not."""

    weight: Tensor  # (sites, width)
    bias: Tensor  # (sites,)
    keep: Tensor  # (sites,): the keep rates, which are saved with the weights that they were chosen for
    way: Tensor  # (1,): the index of the merge method. Both are floats, so that a moving average of them converges.

    def __init__(self, config: SkipConfig, width: int) -> None:
        super().__init__()
        self.skip_config = config
        sites = len(config.blocks)
        for name, shape in {"weight": (sites, width), "bias": (sites,), "keep": (sites,), "way": (1,)}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))
        self.reset_parameters()
        self.register_load_state_dict_post_hook(_after_loading)

    @property
    def active(self) -> Self:
        """Itself. PEFT's wrapper hands this question to the active adapter's copy."""
        return self

    @property
    def rates(self) -> KeepRates:
        """A copy on the host, so that no pass waits for the device. It is read again after a write to the buffers."""
        if not torch.compiler.is_compiling() and self._source[0] is self.keep and self._source[1] != self._writes():
            self._read_rates()
        return self._rates

    @property
    def skips(self) -> bool:
        return self.rates.skips

    @property
    def has_learned(self) -> bool:
        """This waits for the device."""
        return bool(self.weight.any(1).all())

    def use(self, rates: KeepRates) -> None:
        self.keep.copy_(torch.tensor(rates.keep or WHOLE))
        self.way.fill_(MERGE_METHODS.index(rates.merge_method))
        self._rates, self._source = rates, (self.keep, self._writes())

    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.bias.zero_()
        self.use(KeepRates(merge_method=self.skip_config.merge_method))

    def check(self) -> None:
        """Refuse loaded values that no fit can have given, and use the others."""
        if self.keep.is_meta:
            return
        self.keep, self.way = self.keep.float(), self.way.float()  # format 4 has integers
        is_valid = {
            "weight": self.weight.isfinite(),
            "bias": self.bias.isfinite(),
            "keep": (self.keep >= 0) & (self.keep.round() <= WHOLE) & (self.keep.diff() < 1).all(),
            "way": (self.way >= 0) & (self.way.round() < len(MERGE_METHODS)),
        }
        if damaged := [f"dropaut_skipping.{name}" for name, values in is_valid.items() if not values.all()]:
            raise DropAutError(f"The token scorers' {damaged[0]} has impossible values. Restore the original file.")
        self._read_rates()
        if self.skips and not self.has_learned:
            self.reset_parameters()
            warnings.warn("The stored token scorers are zeros, so all tokens are read. Fit them again.", stacklevel=2)

    def forward(self, site: int, x: Tensor) -> Tensor:
        """(batch, tokens): the log of how much the model needs each token, up to the site's bias.

        It is no matrix product, which autocast and quantisers would make too coarse to rank by.
        """
        return layer_norm(x.float(), x.shape[-1:], self.weight[site].to(x.device, torch.float32)).sum(-1)

    def train(self, mode: bool = True) -> Self:
        """Compiled code cannot see a write to the buffers, and no code sees one through `.data`. So `eval` looks."""
        if self.training and not mode:
            self._read_rates()
        return super().train(mode)

    def _writes(self) -> int:
        """PyTorch's count of writes in place, which has no public name."""
        return 0 if self.keep.is_inference() else self.keep._version + self.way._version

    def _read_rates(self) -> None:
        if not self.keep.is_meta:
            *keep, method = torch.cat([self.keep, self.way]).round().int().tolist()
            self._rates = KeepRates(tuple(keep), MERGE_METHODS[method])
        self._source = (self.keep, self._writes())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to any device, but not to another dtype."""
        rates = self.rates
        super()._apply(lambda values: _moved_only(values, fn(values)), recurse)
        self._rates, self._source = rates, (self.keep, self._writes())
        return self

    def extra_repr(self) -> str:
        return f"blocks={self.skip_config.blocks}, {self.rates}"


def _moved_only(before: Tensor, after: Tensor) -> Tensor:
    return after if after.dtype == before.dtype else before.to(after.device)


def _after_loading(scorers: TokenScorers, _: Any) -> None:
    scorers.check()

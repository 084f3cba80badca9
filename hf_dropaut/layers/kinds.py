"""The kinds of dropout. A kind is a mask shape at a place, and a new one is an entry in `KINDS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .noise import sample_kept

ELEMENT, TOKEN, PATH, INPUT = "element", "token", "path", "input"
# The families of architectures; see `sites.families`.
TEXT, LANGUAGE, PATCHES, CONVOLUTIONAL, DENSE = "text", "language", "patches", "convolutional", "dense"
UNLISTED_MAX_RATE = 0.2  # for a kind that is asked for in a family that does not have it by default


@dataclass(frozen=True)
class Kind:
    """`mask_shape` takes the input's shape, with the features last. Values that share an entry are dropped together."""

    place: str  # where in a model it goes; see `sites.Site`
    mask_shape: Callable[[Sequence[int]], Sequence[int]]
    rescaled: bool = True  # whether what is kept is divided by the keep rate, which preserves the mean
    max_rates: Mapping[str, float] = field(default_factory=dict)  # at full strength, in each family that has this kind
    on_request: tuple[str, ...] = ()  # those where it rises only if named. State dicts hold its sites all the same.


KINDS = {
    # Srivastava et al. 2014
    ELEMENT: Kind(
        "hidden", tuple, max_rates={TEXT: 0.3, LANGUAGE: 0.35, PATCHES: 0.05, CONVOLUTIONAL: 0.1, DENSE: 0.5}
    ),
    # Word dropout, Iyyer et al. 2015. Rescaling would outweigh the position, which is added afterwards.
    TOKEN: Kind(
        "embedding",
        lambda shape: (*shape[:-1], 1),
        rescaled=False,
        max_rates={TEXT: 0.7, LANGUAGE: 0.05, PATCHES: 0.7},
    ),
    # Stochastic depth, Huang et al. 2016
    PATH: Kind(
        "branch",
        lambda shape: (shape[0], *[1] * (len(shape) - 1)),
        max_rates={PATCHES: 0.1, CONVOLUTIONAL: 0.05},
        on_request=(CONVOLUTIONAL,),
    ),
    INPUT: Kind("input", tuple, max_rates={DENSE: 0.6}),
}


def drop(x: Tensor, rate: Tensor, kind: Kind, prefix_tokens: int = 0, *, fills: bool = False) -> Tensor:
    """Zero each part of `x` with probability `rate`, a tensor of one fp32 value. The first `prefix_tokens` tokens stay.

    With `fills`, a dropped token becomes one fixed direction at its own length. Where no position is added, a zero
    at the start of a document would stay zero, and each layer's norm would multiply its gradient by 1 / sqrt(eps).
    """
    kept = sample_kept(kind.mask_shape(x.shape), rate)
    if prefix_tokens and x.ndim > 2:  # (batch, tokens, width)
        kept[:, :prefix_tokens] = True
    if fills:
        signs = 1 - 2 * (torch.arange(x.shape[-1], device=x.device) % 2)
        size = x.detach().float().square().mean(-1, keepdim=True).sqrt()
        return torch.where(kept, x, (signs * size).to(x.dtype))
    return (x * (kept / (1 - rate) if kind.rescaled else kept)).to(x.dtype)

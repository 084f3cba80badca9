"""The kinds of dropout. A kind is a mask shape at a place, and a new one is an entry in `KINDS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .noise import sample_kept

ELEMENT = "element"


@dataclass(frozen=True)
class Kind:
    """Attributes:
    place: Where in a model it goes; see `sites.Site`.
    mask_shape: From the input's shape. Values that share an entry of the mask are dropped together.
    rescaled: Whether what is kept is divided by the keep rate, which preserves the mean.
    """

    place: str
    mask_shape: Callable[[Sequence[int]], Sequence[int]]
    rescaled: bool = True


KINDS = {ELEMENT: Kind("hidden", tuple)}


def drop(x: Tensor, rate: Tensor, kind: Kind) -> Tensor:
    """Zero each part of `x` with probability `rate`, a tensor of one fp32 value."""
    kept = sample_kept(kind.mask_shape(x.shape), rate)
    return (x * (kept / (1 - rate) if kind.rescaled else kept)).to(x.dtype)

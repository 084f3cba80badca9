"""Paper mode: "DropAut: Automatic Dropout Approaches to Learn and Adapt Drop Rates", as written."""

from torch import Tensor

from .noise import sample_kept
from .reference import widen

STARTING_RATE = 0.5  # what a fresh AD network gives


def rate(scores: Tensor, bounds: tuple[float, float], *, shared: bool) -> Tensor:
    """The drop rate from an AD network's scores. If `shared`, the whole batch has one."""
    rates = widen(scores).sigmoid()  # eq. 7, 11 and 15
    return (rates.mean() if shared else rates).clamp(*bounds)  # eq. 8 and 12


def drop(x: Tensor, rate: Tensor, *, rescaled: bool) -> Tensor:
    y = x * sample_kept(x.shape, rate)  # eq. 3, 4 and 13
    return (y / (1 - rate)).to(x.dtype) if rescaled else y  # eq. 6

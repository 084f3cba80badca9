"""Telling the rows of a head that were just initialised from trained ones, by the weights alone."""

import math

import torch
from torch import Tensor, nn

_CHANCE = 8.0  # standard errors of a row's root mean square


@torch.no_grad()
def untrained_rows(model: nn.Module, head: nn.Linear) -> Tensor:
    """Whether each row is as one of the usual initialisers leaves it.

    Transformers and timm give all rows one bias, which the first step of training changes. PyTorch draws weights and
    biases evenly within a bound, which training soon crosses. A row copied in without its bias shows by its size.
    """
    width = head.in_features
    weight = head.weight.to("cpu", torch.float32)
    bias = head.bias.to("cpu", torch.float32)
    shares_a_bias = bias == bias.mode().values
    is_even = _drawn_evenly(weight, bias, bound=(1 + torch.finfo(head.weight.dtype).eps) / math.sqrt(width))
    is_new = is_even if is_even.sum() > shares_a_bias.sum() else shares_a_bias

    sizes = weight.square().mean(1).sqrt()
    usual = sizes[is_new].median()
    factor = math.exp(_CHANCE / math.sqrt(2 * width))
    initializer_range = getattr(getattr(model, "config", None), "initializer_range", None)
    largest = max(initializer_range or 0.02, math.sqrt(2 / width))  # the second is Kaiming's
    return is_new & (sizes >= usual / factor) & (sizes <= factor * usual.clamp(max=largest))


def _drawn_evenly(weight: Tensor, bias: Tensor, bound: float) -> Tensor:
    is_within = (weight.abs().amax(1) <= bound) & (bias.abs() <= bound)
    values = weight[is_within]
    spread = float(values.square().mean().sqrt())
    return is_within & math.isclose(spread, bound / math.sqrt(3), rel_tol=3 / math.sqrt(max(values.numel(), 1)))

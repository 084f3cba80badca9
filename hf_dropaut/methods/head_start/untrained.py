"""Telling a head that was just initialised from one with a trained row, by its weights alone."""

import math

import torch
from torch import nn

_CHANCE = 8.0  # standard errors of a row's root mean square


@torch.no_grad()
def is_untrained(head: nn.Linear, initializer_range: float | None) -> bool:
    """Whether every row is as one of the usual initialisers leaves it.

    Transformers and timm give all rows one bias, which the first step of training changes. PyTorch draws weights and
    biases evenly within a bound, which training soon crosses. A row copied in without its bias shows by its size.
    """
    width = head.in_features
    weight = head.weight.float()
    bias = head.bias.float()
    bound = (1 + torch.finfo(head.weight.dtype).eps) / math.sqrt(width)
    has_one_bias = bool((bias == bias[0]).all())
    is_within_bound = bool(weight.abs().max() <= bound and bias.abs().max() <= bound)
    spread = float(weight.square().mean().sqrt())
    is_uniform = is_within_bound and math.isclose(spread, bound / math.sqrt(3), rel_tol=3 / math.sqrt(weight.numel()))

    sizes = weight.square().mean(1).sqrt()
    usual = sizes.median()
    factor = math.exp(_CHANCE / math.sqrt(2 * width))
    are_alike = bool(sizes.max() <= factor * usual <= factor**2 * sizes.min())
    largest = max(initializer_range or 0.02, math.sqrt(2 / width))  # the second is Kaiming's
    is_small = bool(usual <= factor * largest)
    return (has_one_bias or is_uniform) and are_alike and is_small

"""The set that scale vectors live in: mean 1, and every entry from 0 to `max_scale`."""

import torch
from torch import Tensor


def project(vector: Tensor, max_scale: float) -> Tensor:
    """The nearest point of the set, exactly.

    It is `clamp(vector - shift, 0, max_scale)` for the one shift that gives mean 1. The sum of that is piecewise
    linear in the shift, with a kink wherever an entry leaves `max_scale` or reaches 0, so a sort finds the piece.
    """
    values = vector.detach().to(torch.float32 if vector.is_mps else torch.float64)
    count = len(values)
    kinks, order = torch.cat([values - max_scale, values]).sort(stable=True)
    free = torch.where(order < count, 1, -1).cumsum(0)  # entries strictly inside the bounds after each kink
    sums = count * max_scale - torch.cat([kinks.new_zeros(1), (free[:-1] * kinks.diff()).cumsum(0)])
    piece = (sums >= count).sum(0, keepdim=True) - 1  # an index with no axis would wait for the device
    shift = kinks[piece] + (sums[piece] - count) / free[piece].clamp_min(1)
    return (values - shift).clamp(0, max_scale).to(vector)

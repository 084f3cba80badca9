"""Bernoulli masks from 16 random bits per element.

The bits come from PyTorch's global generator, which activation checkpointing and `set_rng_state` restore.
They are integers, so a mask is as accurate in bf16 as in fp32: rates are resolved to 1 / 65,536.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

STEPS = 1 << 16
LOWEST = -(STEPS // 2)
MAX_RATE = 0.999  # the floor under the keep rate, which train scaling divides by


def random_bits(shape: Sequence[int], device: torch.device) -> Tensor:
    """Uniform int16 values. One 64-bit draw yields four of them, and drawing is most of dropout's cost on a CPU."""
    if torch.compiler.is_compiling():
        return torch.randint(LOWEST, -LOWEST, shape, device=device)
    if device.type != "cpu":  # MPS refuses to draw from all of int64
        return torch.randint(LOWEST, -LOWEST, shape, device=device, dtype=torch.int16)
    count = math.prod(shape)
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device=device).random_(-(1 << 63), None)
    return words.view(torch.int16)[:count].view(shape)


def threshold(rate: Tensor) -> Tensor:
    """Bits below this value drop their unit."""
    return rate * STEPS + (LOWEST - 0.5)


def sample_kept(shape: Sequence[int], rate: Tensor) -> Tensor:
    """A boolean mask that is False with probability `rate`."""
    return random_bits(shape, rate.device) >= threshold(rate.detach())

"""Steered dropout in plain autograd, written to be read.

`fast.py` computes the same values and gradients from the same random bits, and is tested against this file.
This version also runs under `torch.compile`, which fuses it, and for test scaling. Features lie on the last axis.
"""

from typing import Any

import torch
from torch import Tensor

from .noise import sample_kept

TINY = 1e-20  # keeps an all-zero token from dividing by zero
PULL = 3  # an int: with dynamic shapes, torch.compile fails on a float that several backward functions share


def widen(x: Tensor) -> Tensor:
    """Rates are worked out in fp32 or better: bf16 cannot tell a keep rate of 0.99 from 0.988."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_offset(x: Tensor, scores: Tensor) -> Tensor:
    """Bound the AD network's scores, then shift them so that they move a token's noise but cannot remove it.

    Dropout at logit z gives a unit the variance x^2 * exp(z). After the shift, the variances of a token
    sum to what plain dropout at the level would give.
    """
    offset = widen(scores).tanh()
    energy = widen(x.detach()).square()
    moved = (energy * offset.exp()).sum(-1, keepdim=True)
    return offset - ((moved + TINY) / (energy.sum(-1, keepdim=True) + TINY)).log()


def pulled(grad: Tensor, offset: Tensor) -> Tensor:
    return grad + PULL * grad.abs().mean() * offset


class _PullToZero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offset: Tensor) -> Tensor:
        ctx.save_for_backward(offset)
        return offset.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return pulled(grad, *ctx.saved_tensors)


def token_offset(scores: Tensor) -> Tensor:
    """One offset per token has no other units to trade noise with, so its gradient pulls it towards zero instead.

    The pull is proportional to the gradient it opposes, so it needs no auxiliary loss and survives loss scaling.
    """
    return _PullToZero.apply(widen(scores))


def rate_of(logit: Tensor, bounds: tuple[float, float]) -> Tensor:
    return logit.sigmoid().clamp(*bounds)


def drop(x: Tensor, logit: Tensor, bounds: tuple[float, float], divisor: Tensor | None = None) -> Tensor:
    """Zero units at the rate that `logit` gives, and divide by `divisor` (by default, the keep rate).

    The mask has the derivative d mask / d keep = 1 / (2 P(sampled value)), which is exact in expectation
    for a quadratic loss. The gradient passes through the clamp as if it were not there: otherwise the AD network
    could learn to shed noise by pushing units against the ceiling.
    """
    rate = rate_of(logit.detach(), bounds)
    kept = sample_kept(x.shape, rate)
    change = -rate * (1 - rate) * (logit - logit.detach())  # zero, with the derivative d keep / d logit
    chance = torch.where(kept, 1 - rate, rate).clamp_min(TINY)
    mask = kept + change / (2 * chance)
    return (widen(x) * (mask / (1 - rate + change if divisor is None else divisor))).to(x.dtype)

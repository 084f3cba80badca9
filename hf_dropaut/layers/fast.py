"""Steered dropout with train scaling, as two hand-differentiated functions of a (tokens, width) matrix.

With y = x * mask / keep, the mask gradient of `reference.drop` reduces to dy / dlogit = (y - x) / 2.
Both functions store one byte per element for the mask, and per-unit rates are recomputed in backward.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from .noise import LOWEST, STEPS, random_bits, threshold
from .reference import TINY, rate_of, widen

BLOCK_PER_THREAD = 1 << 16  # elements; the temporaries of a block stay in the CPU's cache


def _blocks(x: Tensor) -> Iterator[slice]:
    tokens, width = x.shape
    step = BLOCK_PER_THREAD * torch.get_num_threads() // max(width, 1) if x.is_cpu else tokens
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, tokens, step))


class TokenDropout(torch.autograd.Function):
    """Dropout with one logit per token, of shape (tokens, 1)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, logit: Tensor, bounds: tuple[float, float]) -> Tensor:
        rate = rate_of(logit, bounds)
        gain = (1 - rate).reciprocal()
        kept = (random_bits(x.shape, x.device) >= threshold(rate).ceil().to(torch.int16)).view(torch.uint8)
        y = torch.empty_like(x)
        for rows in _blocks(x):
            torch.mul(x[rows], kept[rows].to(gain.dtype).mul_(gain[rows]), out=y[rows])
        ctx.save_for_backward(kept, gain, x if ctx.needs_input_grad[1] else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        kept, gain, x = ctx.saved_tensors
        grad_x, grad_logit = grad.new_empty(grad.shape), torch.empty_like(gain)
        for rows in _blocks(grad):
            factor = kept[rows].to(gain.dtype).mul_(gain[rows])
            torch.mul(grad[rows], factor, out=grad_x[rows])
            if x is not None:
                torch.sum(factor.sub_(1).mul_(grad[rows]).mul_(x[rows]), -1, keepdim=True, out=grad_logit[rows])
        return grad_x, None if x is None else grad_logit.mul_(0.5), None


def _unit_odds(x: Tensor, offset: Tensor, level: Tensor, bounds: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
    """Each unit's odds of being dropped, its unnormalised part of the token's noise, and the sum of those parts."""
    odds = offset.exp()
    share = x.square()
    energy = share.sum(-1, keepdim=True).add_(TINY)
    moved = share.mul_(odds).sum(-1, keepdim=True).add_(TINY)
    low, high = bounds
    return odds.mul_(energy.div_(moved).mul_(level.exp())).clamp_(low / (1 - low), high / (1 - high)), share, moved


class UnitDropout(torch.autograd.Function):
    """Dropout with one logit per unit: `level + reference.unit_offset(x, linear(features, weight, bias))`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, features: Tensor, weight: Tensor, bias: Tensor, level: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores = linear(features, weight, bias)
        bits = random_bits(x.shape, x.device)
        kept, y = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x)
        for rows in _blocks(x):
            block = widen(x[rows])
            gain = _unit_odds(block, widen(scores[rows]).tanh_(), level, bounds)[0].add_(1)  # 1 / keep
            # A unit is kept when a uniform number lies under its keep rate: uniform * gain <= 1.
            factor = bits[rows].to(gain.dtype).neg_().sub_(LOWEST + 0.5).mul_(gain).le_(STEPS)
            kept[rows] = factor
            torch.mul(block, factor.mul_(gain), out=y[rows])
        ctx.save_for_backward(x, features, weight, bias, level.clone(), kept)  # steering changes the level in place
        ctx.bounds = bounds
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, features, weight, bias, level, kept = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            scores = linear(features, weight, bias)  # each block is then overwritten by its gradient
            grad_x = torch.empty_like(x)
            for rows in _blocks(x):
                block, grad_y, offset = widen(x[rows]), widen(grad[rows]), widen(scores[rows]).tanh_()
                odds, share, moved = _unit_odds(block, offset, level, ctx.bounds)
                grad_block = odds.add_(1).mul_(kept[rows].to(odds.dtype)).mul_(grad_y)
                grad_x[rows] = grad_block
                grad_logit = grad_block.sub_(grad_y).mul_(block)  # twice the gradient; halved two lines on
                grad_offset = grad_logit.addcmul_(share, grad_logit.sum(-1, keepdim=True).div_(moved), value=-1)
                torch.mul(grad_offset, offset.square_().sub_(1).mul_(-0.5), out=scores[rows])
            grad_features = scores @ weight if ctx.needs_input_grad[1] else None
            return grad_x, grad_features, scores.T @ features, scores.sum(0), None, None

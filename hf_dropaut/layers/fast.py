"""Dropout with train scaling, differentiated by hand.

With y = x * mask / keep, the mask gradient of `reference.drop` reduces to dy / dlogit = (y - x) / 2.
Each function stores one byte per element for the mask, and per-unit rates are recomputed in backward.

Some operations look roundabout because the direct ones are 4 to 10 times slower on a CPU: `tanh`, `exp`, `square`,
comparisons that write booleans, and casts from float to uint8 or from bool to float.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from .noise import LOWEST, STEPS, random_bits, threshold
from .reference import TINY, pulled, rate_of, widen

BLOCK_PER_THREAD = 1 << 17  # elements; the temporaries of a block stay in the CPU's cache
_LOG2_E = math.log2(math.e)

Bounds = tuple[float, float]


def _blocks(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each matrix, a few at a time."""
    tokens, width = matrices[0].shape
    rows = max(1, BLOCK_PER_THREAD * torch.get_num_threads() // width) if matrices[0].is_cpu else tokens
    return iter([matrices]) if rows >= tokens else zip(*(matrix.split(rows) for matrix in matrices), strict=True)


class _Masked(torch.autograd.Function):
    """`x * kept * gain` in one pass. It is linear, so it is its own derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, gain: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.gain = gain
        y = torch.empty_like(x).copy_(kept)
        return torch.addcmul(x.new_zeros(()), x, y, value=gain, out=y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Masked.apply(grad, *ctx.saved_tensors, ctx.gain), None, None


def drop_elements(x: Tensor, rate: float) -> Tensor:
    """Ordinary dropout. PyTorch's is one fused kernel on CUDA, but slow at drawing on a CPU."""
    if not x.is_cpu:
        return torch.nn.functional.dropout(x, rate)
    kept = random_bits(x.shape, x.device).ge_(math.ceil(rate * STEPS + LOWEST - 0.5)).to(torch.uint8)
    return _Masked.apply(x, kept, 1 / (1 - rate))


class RowRateDropout(torch.autograd.Function):
    """Dropout with one logit per row of a matrix: `level + reference.token_offset(linear(x, weight, bias))`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, level: Tensor, bounds: Bounds) -> Tensor:
        offset = widen(linear(x, weight, bias))
        rate = rate_of(level.to(offset.dtype) + offset, bounds)
        gain = (1 - rate).reciprocal_()
        kept = random_bits(x.shape, x.device).ge_(threshold(rate).ceil_().to(torch.int16)).to(torch.uint8)
        y = torch.empty_like(x)
        for x_part, kept_part, gain_part, y_part in _blocks(x, kept, gain, y):
            torch.mul(x_part, kept_part.to(gain.dtype).mul_(gain_part), out=y_part)
        ctx.save_for_backward(kept, gain, offset, x if any(ctx.needs_input_grad[1:3]) else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, gain, offset, x = ctx.saved_tensors
        grad_x, sums = grad.new_empty(grad.shape), []
        for grad_y, kept_part, gain_part, out, x_part in _blocks(grad, kept, gain, grad_x, grad if x is None else x):
            grad_y = widen(grad_y)
            out.copy_(grad_part := kept_part.to(gain.dtype).mul_(gain_part).mul_(grad_y))
            if x is not None:
                sums.append(grad_part.sub_(grad_y).mul_(x_part).sum(-1, keepdim=True))
        if x is None:
            return grad_x, None, None, None, None
        grad_scores = pulled(torch.cat(sums).mul_(0.5), offset).to(x.dtype)
        return grad_x, grad_scores.T @ x, grad_scores.sum(0), None, None


def _as_given(x: Tensor) -> AbstractContextManager[Any]:
    """No autocast, on a device that has it."""
    return (
        torch.autocast(x.device.type, enabled=False)
        if torch.amp.is_autocast_available(x.device.type)
        else nullcontext()
    )


def _doubled_scores(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Twice the AD network's scores, since tanh(s) = 2 * sigmoid(2 * s) - 1."""
    with _as_given(features):
        return torch.addmm(bias, features, weight.T, beta=2, alpha=2)


def _odds(squashed: Tensor) -> Tensor:
    """exp(tanh(score)), from the sigmoid of twice the score."""
    return torch.rsub(squashed, -_LOG2_E, alpha=-2 * _LOG2_E).exp2_()


def _gain(odds: Tensor, ratio: Tensor, bounds: Bounds) -> Tensor:
    """Each unit's 1 / keep, in place of `odds`. A token's `ratio` makes them odds of dropping."""
    low, high = bounds
    return odds.mul_(ratio).clamp_(low / (1 - low), high / (1 - high)).add_(1)


class UnitRateDropout(torch.autograd.Function):
    """Dropout with one logit per unit: `level + reference.unit_offset(x, linear(features, weight, bias))`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, features: Tensor, weight: Tensor, bias: Tensor, level: Tensor, bounds: Bounds
    ) -> Tensor:
        scores, level_odds = _doubled_scores(features, weight, bias), level.exp()
        bits = random_bits(x.shape, x.device)
        kept, y, sums = torch.empty_like(x, dtype=torch.bool), torch.empty_like(x), []
        for x_part, scores_part, bits_part, kept_part, y_part in _blocks(x, scores, bits, kept, y):
            x_part, odds = widen(x_part), _odds(widen(scores_part).sigmoid())
            share = x_part * x_part
            energy = share.sum(-1, keepdim=True).add_(TINY)
            moved = share.mul_(odds).sum(-1, keepdim=True).add_(TINY)
            sums.append((ratio := energy.div_(moved).mul_(level_odds), moved))
            gain = _gain(odds, ratio, bounds)
            # `bits >= threshold(1 - 1 / gain)`, rearranged
            factor = share.copy_(bits_part).addcdiv_(gain.new_ones(()), gain, value=STEPS).ge_(STEPS + LOWEST - 0.5)
            kept_part.copy_(factor)
            torch.mul(factor.mul_(gain), x_part, out=y_part)
        ratio, moved = map(torch.cat, zip(*sums, strict=True))  # each (tokens, 1)
        # Through a bottleneck the scores are cheap to recompute. A square layer would add 6% to a training step.
        stored = scores if features.shape == x.shape else None
        ctx.save_for_backward(x, features, weight, bias, ratio, moved, kept.view(torch.uint8), stored)
        ctx.bounds = bounds
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, features, weight, bias, ratios, moved, kept, stored = ctx.saved_tensors
        scores = _doubled_scores(features, weight, bias) if stored is None else stored
        grad_x, halves = torch.empty_like(x), scores if stored is None else torch.empty_like(scores)
        blocks = _blocks(x, scores, ratios, moved, kept, grad, grad_x, halves)
        for x_part, scores_part, ratio, moved_part, kept_part, grad_y, out, half in blocks:
            x_part, grad_y, squashed = widen(x_part), widen(grad_y), widen(scores_part).sigmoid()
            odds = _odds(squashed)
            share = torch.mul(x_part, odds).mul_(x_part)  # each unit's part of `moved`
            factor = _gain(odds, ratio, ctx.bounds).mul_(kept_part.to(odds.dtype))
            if out.dtype == factor.dtype:
                grad_part = torch.mul(factor, grad_y, out=out)
            else:  # the rest needs it unrounded
                out.copy_(grad_part := factor.mul_(grad_y))
            # Twice the gradient of the logits, and next of the offsets.
            twice = torch.sub(grad_part, grad_y, out=factor).mul_(x_part)
            twice.addcmul_(share, twice.sum(-1, keepdim=True).div_(moved_part), value=-1)
            torch.ops.aten.sigmoid_backward(twice, squashed, grad_input=half)  # the sigmoid's slope is tanh' / 4
        with _as_given(x):
            grad_features = (halves @ weight).mul_(2) if ctx.needs_input_grad[1] else None
            return grad_x, grad_features, (halves.T @ features).mul_(2), halves.sum(0).mul_(2), None, None

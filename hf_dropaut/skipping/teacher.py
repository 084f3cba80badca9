"""How the token scorers learn, from passes that read all tokens.

Choosing has no gradient, so the scorers have a loss of their own. A token's need is the norm of the gradient at its
state, times that state's standard deviation, over its row's mean. The loss is the squared error of the scores against
the log of the needs, with each row's mean taken out. It is quadratic, so its optimiser is a damped Newton step.
Neither the scale of the model's loss nor a label of any token enters it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .. import processes
from .cuts import without_autocast
from .loop import Step
from .scorers import TokenScorers
from .slots import Slots

LEAST_NEED = 0.01  # tokens that are needed less than this are all alike
DAMPING = 0.01
LEAST_RATE = 0.2  # so that the scorers follow a model that is still changing


class Teacher:
    """Passes that take its `steps` gather evidence as they go backward. `teach` turns that into one Newton step."""

    def __init__(self, scorers: TokenScorers, prefix_tokens: int) -> None:
        self.scorers = scorers
        self.prefix_tokens = prefix_tokens
        self.lessons = 0  # how many Newton steps the scorers have taken
        blocks = scorers.skip_config.blocks
        self.steps: dict[int, Step] = {block: partial(self._watch, site) for site, block in enumerate(blocks)}
        self._forget()

    def row_lengths(self) -> list[int]:
        """Those of each process's latest batch since the last lesson. This waits for the device."""
        own = [] if self._lengths is None else self._lengths.flatten().tolist()
        return [length for part in processes.gathered(own) for length in part]

    @torch.no_grad()
    def teach(self) -> None:
        """One step on all processes' evidence. The first steps are averaged, and later ones replace them slowly."""
        scorers = self.scorers
        moments = torch.stack([sink if sink.grad is None else sink.grad for sink in self._sinks])
        moments = moments.to(scorers.weight.device)
        self._forget()
        if processes.count() > 1:
            distributed.all_reduce(moments)
        self.lessons += 1
        rate = max(1 / self.lessons, LEAST_RATE)
        with without_autocast(moments):
            weight_step, bias_step = _newton_step(moments, scorers.weight.float(), scorers.bias.float())
        scorers.weight.add_(weight_step, alpha=rate)
        scorers.bias.add_(bias_step, alpha=rate)

    def _forget(self) -> None:
        weight = self.scorers.weight
        size = weight.shape[1] + 2
        self._sinks = [weight.new_zeros(size, size, dtype=torch.float32, requires_grad=True) for _ in weight]
        self._lengths: Tensor | None = None

    def _watch(self, site: int, x: Tensor, slots: Slots) -> tuple[Tensor, Slots]:
        self._lengths = slots.lengths
        is_scored = slots.sizes > 0
        is_scored[:, : self.prefix_tokens] = False
        return _Witness.apply(x, is_scored, self._sinks[site].to(x.device)), slots


class _Witness(torch.autograd.Function):
    """The identity on `x`. It gives the evidence as the gradient of `sink`, so that autograd adds it up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_scored: Tensor, sink: Tensor) -> Tensor:
        ctx.save_for_backward(x, is_scored)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        x, is_scored = ctx.saved_tensors
        with without_autocast(x):
            return gradient, None, _moments_of(x.detach().float(), gradient.detach().float(), is_scored)


def _moments_of(x: Tensor, gradient: Tensor, is_scored: Tensor) -> Tensor:
    """(width + 2, width + 2): all that the loss needs of a batch. These add up over batches and processes.

    It holds the products of the centred features and target. Its last row has their plain sums, and the count.
    A row whose gradient overflowed or is zero, as under loss scaling, is left out.
    """
    need = torch.where(is_scored, gradient.norm(dim=-1) * x.std(-1), 0)
    counts = is_scored.sum(1, keepdim=True)
    need = need * counts / need.sum(1, keepdim=True)
    is_used = (is_scored & need.isfinite().all(1, keepdim=True))[..., None]
    features = nn.functional.layer_norm(x, x.shape[-1:])
    values = torch.where(is_used, torch.cat([features, (need + LEAST_NEED).log()[..., None]], dim=-1), 0)
    sums = values.sum(1, keepdim=True)
    centred = torch.where(is_used, values - sums / counts[..., None], 0).flatten(0, 1)
    moments = nn.functional.pad(centred.T @ centred, (0, 1, 0, 1))
    moments[-1, :-1] = sums.sum((0, 1))
    moments[-1, -1] = is_used.sum()
    return moments


def _newton_step(moments: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Towards each site's least-squares fit. With few tokens it is damped more, and with none it is 0."""
    width = weight.shape[1]
    count = moments[:, -1, -1]
    curvature, correlation = moments[:, :width, :width], moments[:, :width, width]
    damping = (DAMPING * count + width / 10)[:, None, None] * torch.eye(width, device=weight.device)
    slope = correlation - (curvature @ weight[..., None])[..., 0]
    weight_step = torch.linalg.solve_ex(curvature + damping, slope[..., None]).result[..., 0]
    errors = moments[:, -1, width] - (moments[:, -1, :width] * (weight + weight_step)).sum(1) - bias * count
    return weight_step, errors / count.clamp(min=1)

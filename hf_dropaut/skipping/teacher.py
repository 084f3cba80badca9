"""How the networks learn, from passes that read all tokens.

Choosing has no gradient, so the networks have a loss of their own. A token's need is the norm of the gradient at its
state, times that state's standard deviation, over its row's mean. The loss is the squared error of the scores against
the log of the needs, with each row's mean taken out. It is quadratic, so its optimiser is a damped Newton step.
Neither the scale of the model's loss nor a label of any token enters it.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .. import processes
from ..layers.tokens import Kept, without_autocast
from ..sites.shortening import block_inputs
from ..sites.transient_hooks import left_out_of_copies
from .networks import features_of
from .skipper import Skipper

LEAST_NEED = 0.01  # tokens that are needed less than this are all alike
DAMPING = 0.01
LEAST_RATE = 0.2  # so that the networks follow a model that is still changing


class Teacher:
    """Gathers evidence in the backward passes that follow while `is_watching`. `teach` turns it into one step.

    Attributes:
        lessons: How many steps the networks have taken.
    """

    def __init__(self, skipper: Skipper, cleanup: ExitStack) -> None:
        self.skipper = skipper
        self.is_watching = False
        self.lessons = 0
        self._moments: dict[int, Tensor] = {}  # by site; see `_moments_of`
        self._lengths: list[Tensor] = []
        for site, index in enumerate(skipper.networks.plan.blocks):
            block = skipper.encoder.blocks[index]
            handle = block.register_forward_pre_hook(partial(self._before, site), with_kwargs=True)
            cleanup.enter_context(left_out_of_copies(block, handle))

    def row_lengths(self) -> list[int]:
        """Those of the rows that all processes have seen since the last lesson. This waits for the device."""
        own = [length for part in self._lengths for length in part.tolist()]
        return [length for part in processes.gathered(own) for length in part]

    @torch.no_grad()
    def teach(self) -> None:
        """One step on all processes' evidence. The first steps are averaged, and later ones replace them slowly."""
        networks = self.skipper.networks
        sites, width = networks.weight.shape
        moments = networks.weight.new_zeros(sites, width + 2, width + 2, dtype=torch.float32)
        for site, part in self._moments.items():
            moments[site] = part
        self._moments = {}
        self._lengths = []
        if processes.count() > 1:
            distributed.all_reduce(moments)
        self.lessons += 1
        rate = max(1 / self.lessons, LEAST_RATE)
        with without_autocast(moments):
            weight_step, bias_step = _newton_step(moments, networks.weight.float(), networks.bias.float())
        networks.weight.add_(weight_step, alpha=rate)
        networks.bias.add_(bias_step, alpha=rate)

    def _before(self, site: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._watch(site, args, kwargs) if self.is_watching and torch.is_grad_enabled() else None

    @torch.compiler.disable
    def _watch(self, site: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The hook goes on a view, so that a block which checkpointing runs twice is still counted once."""
        x, mask = block_inputs(args, kwargs, self.skipper.mask_name)
        watched = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        watched.register_hook(_Witness(self, site, x.detach(), Kept.whole(x, mask)))
        return ((watched, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": watched})

    def note(self, site: int, x: Tensor, kept: Kept, gradient: Tensor) -> None:
        is_scored = (kept.sizes > 0) & ~kept.leading(self.skipper.prefix_tokens)
        with without_autocast(x):
            moments = _moments_of(x, gradient.detach(), is_scored)
        earlier = self._moments.get(site)
        self._moments[site] = moments if earlier is None else earlier + moments.to(earlier.device)
        if site == 0:
            self._lengths.append(kept.lengths)


class _Witness:
    """A tensor's hook. It lets go of the states once it has run, since a kept loss would keep them alive."""

    def __init__(self, teacher: Teacher, site: int, x: Tensor, kept: Kept) -> None:
        self._note = [partial(teacher.note, site, x, kept)]

    def __call__(self, gradient: Tensor) -> None:
        if self._note:
            self._note.pop()(gradient)


def _moments_of(x: Tensor, gradient: Tensor, is_scored: Tensor) -> Tensor:
    """(width + 2, width + 2): all that the loss needs of a batch. These add up over batches and processes.

    It holds the products of the centred features and target. Its last row has their plain sums, and the count.
    A row whose gradient overflowed or is zero, as under loss scaling, is left out.
    """
    need = torch.where(is_scored, gradient.float().norm(dim=-1) * x.float().std(-1), 0)
    counts = is_scored.sum(1, keepdim=True)
    need = need * counts / need.sum(1, keepdim=True)
    is_used = (is_scored & need.isfinite().all(1, keepdim=True))[..., None]
    values = torch.where(is_used, torch.cat([features_of(x), (need + LEAST_NEED).log()[..., None]], dim=-1), 0)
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

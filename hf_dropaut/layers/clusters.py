"""Shortening rows by clustering their tokens around density peaks (Rodriguez and Laio 2014), with need as the density.

A slot is worth keeping if it is needed, and also far from every slot that is needed more, since otherwise that one
could stand for it. Nothing here waits for a device.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from .tokens import Cut, Kept, best_slots, cut_to, without_autocast

_TINY = 1e-12


def cluster(x: Tensor, kept: Kept, log_needs: Tensor, counts: Tensor, *, prefix_tokens: int, width: int) -> Cut:
    """Keep `counts` peaks of each row in `width` slots. Each other slot joins the nearest that is not of the prefix."""
    x = x.float()
    with without_autocast(x):
        distances = _squared_distances(x)
    is_host = (kept.sizes > 0) & ~kept.leading(prefix_tokens)
    distances = distances.masked_fill(~is_host[:, None], torch.inf)

    heights = log_needs / 2 + kept.sizes.log()  # the root of the need, which is only an estimate
    ranks = heights.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    gaps = distances.masked_fill(ranks[:, None] >= ranks[..., None], torch.inf).amin(-1)
    chosen = best_slots(heights + gaps.log(), kept, prefix_tokens, width)

    is_peak = torch.arange(width, device=x.device) < counts[:, None]
    to_chosen = distances.gather(2, chosen[:, None].expand(-1, x.shape[1], -1))
    hosts = to_chosen.masked_fill(~is_peak[:, None], torch.inf).argmin(-1)
    weights = kept.sizes * log_needs.clamp(-20, 20).exp()
    return _keeping_norms(cut_to(kept, chosen, counts, hosts, weights), x)


def _squared_distances(x: Tensor) -> Tensor:
    """(batch, slots, slots)."""
    products = x @ x.mT
    squares = products.diagonal(dim1=1, dim2=2)
    return (squares[..., None] + squares[:, None] - 2 * products).clamp(min=_TINY)


def _keeping_norms(cut: Cut, x: Tensor) -> Cut:
    """A mean is shorter than its parts, and would count for less in the residual stream. This gives it their norm."""
    assert cut.shares is not None
    wanted = cut.apply(vector_norm(x, dim=-1, keepdim=True))[..., 0]
    gains = wanted / vector_norm(cut.apply(x), dim=-1).clamp(min=_TINY)
    return replace(cut, shares=cut.shares * pad(gains, (0, 1)).gather(1, cut.destination))

"""Taking tokens out of a batch of rows, and giving the rows their length back. Nothing here waits for a device.

A shortened row is a list of slots. A slot holds one token, or the mean of several that were joined. Attention counts
it once for each of them, as in Token Merging (Bolya et al. 2023).
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad


@dataclass(frozen=True)
class Kept:
    """What is left of each row.

    Attributes:
        positions: (batch, slots). Where each slot's own token stood in the full row.
        sizes: (batch, slots). How many tokens each slot stands for. Padding stands for none.
        slot_of: (batch, tokens). The slot that stands for each token. One past the last, if it was dropped.
        lengths: (batch,). The number of tokens in each full row, without its padding.
        is_uneven: Whether any size may differ from 1.
    """

    positions: Tensor
    sizes: Tensor
    slot_of: Tensor
    lengths: Tensor
    is_uneven: bool

    @classmethod
    def whole(cls, x: Tensor, mask: Tensor | None) -> Self:
        """All the tokens of `x`, given the attention mask that a block gets with it."""
        positions = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        is_real = real_tokens(x, mask)
        return cls(positions, is_real.float(), positions, is_real.sum(1), is_uneven=mask is not None)

    def leading(self, count: int) -> Tensor:
        """(batch, slots): whether each slot is one of its row's first `count` that are not padding."""
        is_real = self.sizes > 0
        return is_real & (is_real.cumsum(1) <= count)

    def shorten(self, x: Tensor) -> Tensor:
        """The slots of full rows."""
        return take(x, self.positions)

    def lengthen(self, x: Tensor) -> Tensor:
        """Full rows. A joined token has its slot's state, and a dropped one the mean state of those that are left."""
        shares = self.sizes / self.sizes.sum(1, keepdim=True).clamp(min=1)
        mean = (x * shares[..., None].to(x.dtype)).sum(1, keepdim=True, dtype=x.dtype)
        return take(torch.cat([x, mean], dim=1), self.slot_of)

    def attention_mask(self, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """The additive mask for the slots, from the one for the full rows."""
        if mask is None and not self.is_uneven:
            return None
        added = self.sizes.log()[:, None, None, :]
        if mask is not None:
            pairs = _between(mask, self.positions)
            added = torch.where(pairs, added, -torch.inf) if pairs.dtype == torch.bool else added + pairs
        return added.to(dtype).clamp(min=torch.finfo(dtype).min)


@dataclass(frozen=True)
class Cut:
    """One shortening of a batch.

    Attributes:
        chosen: (batch, new slots). The old slot that each new one continues.
        destination: (batch, old slots). The new slot that each old one goes to, or one past the last.
        shares: (batch, old slots). Each old slot's weight in its new one. None if no tokens are joined.
        kept: What is left afterwards.
    """

    chosen: Tensor
    destination: Tensor
    shares: Tensor | None
    kept: Kept

    def apply(self, x: Tensor) -> Tensor:
        if self.shares is None:
            return take(x, self.chosen)
        batch, slots = self.chosen.shape
        weighted = (x * self.shares.to(x.device)[..., None]).flatten(0, 1)  # in fp32 at least
        sums = weighted.new_zeros(batch * (slots + 1), x.shape[-1])
        sums.index_add_(0, _flat(self.destination.to(x.device), slots + 1), weighted)
        return sums.view(batch, slots + 1, -1)[:, :slots].to(x.dtype).contiguous()


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """(batch, tokens): which tokens are not padding. Those are the ones that a block's mask lets see themselves."""
    batch, tokens = x.shape[:2]
    if mask is None:
        return torch.ones(batch, tokens, dtype=torch.bool, device=x.device)
    own = _four_axes(mask).expand(batch, -1, tokens, tokens)[:, 0].diagonal(dim1=1, dim2=2).to(x.device)
    return own if own.dtype == torch.bool else own > -1e3


def best_slots(scores: Tensor, kept: Kept, prefix_tokens: int, width: int) -> Tensor:
    """(batch, width): each row's first `prefix_tokens` slots, and then its others from the highest score down."""
    scores = scores.masked_fill(kept.sizes == 0, -torch.inf).masked_fill(kept.leading(prefix_tokens), torch.inf)
    return scores.argsort(dim=1, descending=True, stable=True)[:, :width]


def most_alike(x: Tensor, kept: Kept, chosen: Tensor, can_host: Tensor) -> Tensor:
    """(batch, old slots): for each, the new slot that can host it and is nearest by the cosine of centred states."""
    mean = (x * kept.sizes[..., None]).sum(1, keepdim=True) / kept.sizes.sum(1).clamp(min=1)[:, None, None]
    centred = x - mean.to(x.dtype)
    likeness = centred @ normalize(take(centred, chosen), dim=-1).mT
    return likeness.masked_fill(~can_host[:, None], -torch.inf).argmax(-1)


def cut_to(
    kept: Kept, chosen: Tensor, counts: Tensor, hosts: Tensor | None = None, weights: Tensor | None = None
) -> Cut:
    """Keep the first `counts` of each row's `chosen` slots. The others are dropped, or join the new slots `hosts`.

    Slots that join are averaged by their `weights`, or else by their sizes.
    """
    batch, width = chosen.shape
    ranks = torch.arange(width, device=chosen.device).expand(batch, width)
    own = torch.full_like(kept.positions, width).scatter(1, chosen, ranks)
    destination = torch.where(own < counts[:, None], own, width if hosts is None else hosts)
    destination = destination.masked_fill(kept.sizes == 0, width)
    sizes = kept.sizes.new_zeros(batch, width + 1).scatter_add(1, destination, kept.sizes)
    after = Kept(
        positions=kept.positions.gather(1, chosen),
        sizes=sizes[:, :width],
        slot_of=pad(destination, (0, 1), value=width).gather(1, kept.slot_of),
        lengths=kept.lengths,
        is_uneven=kept.is_uneven or hosts is not None,
    )
    if hosts is None:
        return Cut(chosen, destination, None, after)
    if weights is None:
        weights, totals = kept.sizes, sizes
    else:
        totals = torch.zeros_like(sizes).scatter_add(1, destination, weights)
    shares = weights / totals.gather(1, destination)
    return Cut(chosen, destination, shares.masked_fill(kept.sizes == 0, 0), after)


def take(x: Tensor, slots: Tensor) -> Tensor:
    """`x[row, slots[row]]` for each row. Copying whole states is far quicker than `gather`."""
    states = x.flatten(0, 1).index_select(0, _flat(slots.to(x.device), x.shape[1]))
    return states.view(*slots.shape, *x.shape[2:])


def without_autocast(x: Tensor) -> torch.autocast:
    """For products on the device of `x` that must stay in fp32."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def _flat(slots: Tensor, width: int) -> Tensor:
    return (slots + width * torch.arange(len(slots), device=slots.device)[:, None]).flatten()


def _four_axes(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.ndim)]


def _between(mask: Tensor, positions: Tensor) -> Tensor:
    """The entries of a mask for the queries and keys at `positions`. One that all queries share stays one row."""
    mask = _four_axes(mask).to(positions.device).expand(len(positions), -1, -1, -1)
    if mask.shape[2] == 1 or mask.stride(2) == 0:
        mask = mask[:, :, :1]
    else:
        mask = take(mask.transpose(1, 2), positions).transpose(1, 2)
    return mask.gather(3, positions[:, None, None, :].expand(*mask.shape[:3], -1))

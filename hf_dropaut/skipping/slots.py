"""`Slots`: what is left of a batch of rows, and how to give them their length back.

A shortened row is a list of slots. A slot holds one token, or the mean of several that were joined. Attention counts
it once for each of them, as in Token Merging (Bolya et al. 2023).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

UNSEEN = 1e-30  # the size of a slot that is kept, though attention gives it no weight


class Slots(NamedTuple):
    sizes: Tensor  # (batch, slots): how many tokens each slot stands for. Padding stands for none.
    log_sizes: Tensor  # their logs, which are the additive attention mask
    positions: Tensor  # (batch, slots): where each slot's own token stood in the full row
    slot_of: Tensor | None  # (batch, tokens): the slot of each token. None once tokens have been dropped.
    lengths: Tensor  # (batch, 1): the number of tokens in each full row, without its padding
    tokens: int  # the width of the full batch
    is_uneven: bool  # whether any size may differ from 1
    is_whole: bool = True  # whether the slots are still the full row's tokens, in their order

    def after_cut(self, chosen: Tensor, sizes: Tensor, destination: Tensor | None, *, is_uneven: bool) -> "Slots":
        """The new slots continue the old ones `chosen`. Each old one goes to its `destination`, if tokens join."""
        slot_of = None if destination is None or self.slot_of is None else destination.gather(1, self.slot_of)
        positions = self.positions.gather(1, chosen)
        return Slots(sizes, sizes.log(), positions, slot_of, self.lengths, self.tokens, is_uneven, is_whole=False)

    def to(self, device: torch.device) -> "Slots":
        """For a model that spans devices."""
        return Slots(*(value.to(device) if isinstance(value, Tensor) else value for value in self))  # type: ignore[arg-type]

    def attention_mask(self, dtype: torch.dtype) -> Tensor | None:
        return self.log_sizes[:, None, None].to(dtype) if self.is_uneven else None

    def lengthen(self, x: Tensor) -> Tensor:
        """Full rows. A joined token has its slot's state, and a dropped one the mean state of those that are left."""
        if self.is_whole:
            return x
        if self.slot_of is None:
            shares = self.sizes / self.sizes.sum(1, keepdim=True)
            x = torch.cat([x, (shares[:, None].to(x) @ x).to(x.dtype)], dim=1)
        return take(x, self._index())

    def lengthen_attention(self, maps: Tensor, first: "Slots") -> Tensor:
        """Joined tokens share their slot's weight. Dropped ones have none, nor has the padding among the `first`."""
        if self.is_whole:
            return maps
        index = self._index()[:, None].to(maps.device)
        maps = pad(maps / self.sizes.clamp(min=1)[:, None, None].to(maps), (0, 1, 0, 1))
        is_real = first.lengthen(first.sizes[..., None]).mT[:, None].to(maps.device) >= 1
        return maps.take_along_dim(index[..., None], 2).take_along_dim(index[:, :, None], 3) * is_real

    def _index(self) -> Tensor:
        """`slot_of`, with one past the last slot for a dropped token."""
        if self.slot_of is not None:
            return self.slot_of
        batch, width = self.sizes.shape
        own = torch.where(self.sizes > 0, torch.arange(width, device=self.sizes.device), width)
        return own.new_full((batch, self.tokens), width).scatter_(1, self.positions, own)


def all_slots(x: Tensor, is_real: Tensor | None) -> Slots:
    """A slot for each token of `x`. The first stays even if it is padding, since the head reads it."""
    batch, tokens = x.shape[:2]
    positions = torch.arange(tokens, device=x.device).expand(batch, tokens)
    if is_real is None:
        sizes = torch.ones(batch, tokens, device=x.device)
    else:
        sizes = torch.maximum(is_real, (positions == 0) * UNSEEN)
    lengths = (sizes > 0).sum(1, keepdim=True)
    return Slots(sizes, sizes.log(), positions, positions, lengths, tokens, is_uneven=is_real is not None)


def padding_last(x: Tensor, is_real: Tensor) -> tuple[Tensor, Slots]:
    """Rotate each row until it starts with a real token, for a head that reads the mean and no one position."""
    tokens = x.shape[1]
    ranks = torch.arange(tokens, device=x.device)
    first = is_real.int().argmax(1, keepdim=True)
    positions = (ranks + first) % tokens
    slots = all_slots(x, is_real.gather(1, positions))
    return take(x, positions), slots._replace(positions=positions, slot_of=(ranks - first) % tokens, is_whole=False)


def take(x: Tensor, slots: Tensor) -> Tensor:
    """`x[row, slots[row]]` for each row."""
    return x.gather(1, slots.to(x.device)[..., None].expand(-1, -1, x.shape[-1]))

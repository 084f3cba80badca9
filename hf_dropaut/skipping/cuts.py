"""Pure functions that shorten rows: each returns the states that are left, and their slots.

| Merge method | Kept | A skipped token |
| --- | --- | --- |
| drop | The best-scored tokens | Leaves the row |
| pool | The same | Joins the last kept token |
| merge | The same | Joins the most similar token in the lower-scored half of those kept |
| cluster | Density peaks (Rodriguez and Laio 2014), with need as the density | Joins the nearest peak |

Nothing here reads a tensor on the host. Nothing slices by an open size either, which would tie an exported graph to
its example.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from .slots import UNSEEN, Slots, take

_FAR = 1e30
_TINY = 1e-12
_MOST_PAIRS = 512**2  # of tokens that are compared at one time, for each row
_CUDA_MULTIPLE = 16  # cuDNN's attention takes about 40 ms to plan each new shape


class Room(NamedTuple):
    """The slots that a cut leaves."""

    width: Any  # how many the batch has. In a graph it is symbolic.
    ranks: Tensor  # (width,): their numbers
    counts: Tensor  # (batch, 1): how many each row uses
    is_used: Tensor  # (batch, width)
    is_full: bool  # whether every row is known to use them all
    prefix: int  # how many at the start hold the tokens that the head reads


def room_for(slots: Slots, share: tuple[int, int], floor: int, prefix: int, *, rounds: bool = False) -> Room:
    """A row keeps the fraction `share` of its own length, and at least `floor` tokens. So its batch plays no part."""
    keep, out_of = share
    # Dynamo makes the built-in functions symbolic by itself, and PyTorch 2.11's refuses the others on fixed sizes.
    bounds: Any = (max, min) if torch.compiler.is_dynamo_compiling() else (torch.sym_max, torch.sym_min)
    larger, smaller = bounds
    width = larger(floor, slots.tokens * keep // out_of)
    if rounds:
        width = (width + _CUDA_MULTIPLE - 1) // _CUDA_MULTIPLE * _CUDA_MULTIPLE
    width = smaller(slots.sizes.shape[1], width)
    if torch.compiler.is_exporting() and isinstance(width, torch.SymInt) and not torch.onnx.is_in_onnx_export():
        # The exporter cannot prove a minimum's bounds for a named `Dim`, but takes them on trust for a new symbol.
        width = torch.full((), width, device="cpu").item()
        torch._check(width >= 2)
        torch._check(width <= slots.sizes.shape[1])
    counts = torch.div(slots.lengths * keep, out_of, rounding_mode="trunc").clamp(min=floor)
    ranks = torch.arange(width, device=counts.device)
    return Room(width, ranks, counts, ranks < counts, not (slots.is_uneven or rounds), prefix)


def drop(x: Tensor, slots: Slots, log_needs: Tensor, room: Room) -> tuple[Tensor, Slots]:
    chosen = _best(log_needs + slots.log_sizes, room)
    sizes = slots.sizes.gather(1, chosen) * room.is_used
    return take(x, chosen), slots.after_cut(chosen, sizes, None, is_uneven=not room.is_full)


def pool(x: Tensor, slots: Slots, log_needs: Tensor, room: Room) -> tuple[Tensor, Slots]:
    chosen = _best(log_needs + slots.log_sizes, room)  # a slot is needed once for each token that it stands for
    last = (room.counts - 1).clamp(max=room.width - 1)
    return _join(x, slots, chosen, last.expand_as(slots.positions), room)


def merge(x: Tensor, slots: Slots, log_needs: Tensor, room: Room) -> tuple[Tensor, Slots]:
    """Similarity is the cosine of centred states. The better half host no token, so that they are not diluted."""
    chosen = _best(log_needs + slots.log_sizes, room)
    states = x.detach()
    centred = states - (slots.sizes / slots.lengths)[:, None].to(x.dtype) @ states
    directions = normalize(take(centred, chosen), dim=-1, eps=torch.finfo(x.dtype).tiny).mT
    can_host = (room.is_used & (room.counts < 2 * room.ranks + 2))[:, None]
    hosts = _in_pieces(lambda part: torch.where(can_host, part @ directions, -torch.inf).argmax(-1), centred)
    return _join(x, slots, chosen, hosts, room)


def cluster(x: Tensor, slots: Slots, log_needs: Tensor, room: Room) -> tuple[Tensor, Slots]:
    """A token is kept if it is needed, and also far from all that are needed more, which could stand for it."""
    states = x.detach().float()
    norms = vector_norm(states, dim=-1)
    squares = norms.square()
    heights = torch.add(slots.log_sizes, log_needs, alpha=0.5)  # the root of the need, which is only an estimate
    heights[:, : room.prefix] = -torch.inf
    ranks = heights.argsort(dim=1).argsort(dim=1)

    def gap_to_higher(part: Tensor, own_ranks: Tensor) -> Tensor:
        return torch.where(ranks[:, None] > own_ranks[..., None], _distances(part, states, squares), _FAR).amin(-1)

    with without_autocast(x):
        gaps = _in_pieces(gap_to_higher, states, ranks) + squares
        chosen = _best(heights + gaps.clamp(min=_TINY).log(), room)
        peaks = take(states, chosen)
        peak_squares = torch.where(room.is_used, squares.gather(1, chosen), _FAR)
        peak_squares[:, : room.prefix] = _FAR
        hosts = _in_pieces(lambda part: _distances(part, peaks, peak_squares).argmin(-1), states)

    # The mean is weighted by need. It is shorter than its parts, so it gets their mean norm back.
    destination = _destination(chosen, hosts, room)
    weights = slots.sizes * log_needs.clamp(-20, 20).exp()
    sums = _add_up(x * weights[..., None], destination, room)
    totals = _add_up(torch.stack([slots.sizes, weights, weights * norms], dim=-1), destination, room)
    sizes, weight_sums, norm_sums = totals.unbind(-1)
    gains = norm_sums / (weight_sums * vector_norm(sums.detach(), dim=-1)).clamp(min=UNSEEN)
    return (sums * gains[..., None]).to(x.dtype), slots.after_cut(chosen, sizes, destination, is_uneven=True)


CUTS = {cut.__name__: cut for cut in (drop, pool, merge, cluster)}


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """For products on the device of `x` that must stay in fp32."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def _best(scores: Tensor, room: Room) -> Tensor:
    """(batch, width): the prefix, and then the other slots from the highest score down. It overwrites `scores`."""
    scores[:, : room.prefix] = torch.inf
    return scores.topk(room.width).indices


def _destination(chosen: Tensor, hosts: Tensor, room: Room) -> Tensor:
    """(batch, old slots): a kept slot goes to its own new one, and any other to its host."""
    return hosts.scatter(1, chosen, torch.where(room.is_used, room.ranks, hosts.gather(1, chosen)))


def _join(x: Tensor, slots: Slots, chosen: Tensor, hosts: Tensor, room: Room) -> tuple[Tensor, Slots]:
    """Each new slot is the mean of the tokens that go to it."""
    destination = _destination(chosen, hosts, room)
    sizes = _add_up(slots.sizes[..., None], destination, room)
    joined = _add_up(x * slots.sizes[..., None], destination, room) / sizes.clamp(min=UNSEEN)
    return joined.to(x.dtype), slots.after_cut(chosen, sizes[..., 0], destination, is_uneven=True)


def _add_up(values: Tensor, destination: Tensor, room: Room) -> Tensor:
    """From (batch, old slots, n) to (batch, new slots, n)."""
    if torch.compiler.is_exporting():  # ONNX Runtime scatters far more slowly than it multiplies
        return (destination[:, None] == room.ranks[:, None]).to(values.dtype) @ values
    sums = values.new_zeros(values.shape[0], room.width, values.shape[2])
    return sums.scatter_add_(1, destination[..., None].expand_as(values), values)


def _distances(x: Tensor, others: Tensor, their_squares: Tensor) -> Tensor:
    """(batch, tokens, others): squared distances, less the square of each token's own norm."""
    return torch.baddbmm(their_squares[:, None], x, others.mT, alpha=-2)


def _in_pieces(compare: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    """Compare a few tokens at a time with all others, so that memory is linear. A graph with open sizes cannot loop."""
    tokens = rows[0].shape[1]
    if torch.compiler.is_compiling() or tokens**2 <= _MOST_PAIRS:
        return compare(*rows)
    pieces = zip(*(values.split(max(16, _MOST_PAIRS // tokens), dim=1) for values in rows), strict=True)
    return torch.cat([compare(*piece) for piece in pieces], dim=1)

"""How the two losses differ without overfitting, as arithmetic.

In the first pass every training batch is new to the model. Whatever parts the losses then has another cause: a
harder held-out set, a sum in place of a mean, or a penalty that only training has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, stdev

LEAST_MISMATCH = 0.1  # of the smaller loss. An untrained model's two losses differ by less, or by chance:
CHANCE = 4.0  # in standard deviations of one step's loss
HARDER = 0.1  # of the training loss's fall: a held-out set that lags by more is unlike the training set
MOST_MISSED = 0.5  # of the training loss's fall. With more, dropout could hardly close a gap that it opens.


@dataclass(frozen=True)
class Baseline:
    """The map from a training loss to the held-out loss that would go with it."""

    scale: float = 1.0
    offset: float = 0.0
    ceiling: float | None = None  # the most that a held-out loss counts for, if that set is unlike the training set

    def __call__(self, loss: float) -> float:
        return loss / self.scale + self.offset

    def believed(self, held_out: float) -> float:
        return held_out if self.ceiling is None else min(held_out, self.ceiling)


def fit_baseline(
    opening: Sequence[float], opening_held_out: float | None, late: Sequence[tuple[float, float]]
) -> Baseline:
    """The baseline of one run. Where the evidence is thin, it errs towards seeing less overfitting.

    Args:
        opening: The first steps' training losses.
        opening_held_out: The held-out loss after the first step.
        late: Pairs of a training loss and a held-out loss, from the end of the first pass.
    """
    noise = math.sqrt(fmean((a - b) ** 2 for a, b in pairwise(opening)) / 2) if len(opening) > 1 else 0.0
    scale = 1.0
    penalty = 0.0
    if opening and opening_held_out is not None:
        start = (fmean(opening[:2]), opening_held_out)
        late = late or [start]
        if _are_mismatched(*start, noise):
            scale = _scale(start, late, noise)
            penalty = max(start[0] / scale - start[1], 0.0)
    if not late:
        return Baseline()
    gaps = [held_out - train / scale for train, held_out in late]
    error = (stdev(gaps) if len(gaps) > 2 else noise / scale) / math.sqrt(len(gaps))
    # The model's own dropout also raises the training loss. That is part of the signal, so it stays in.
    gap = max(fmean(gaps) - error, -penalty)
    train = fmean(pair[0] for pair in late) / scale
    fall = fmean(opening[:2] or [0.0]) / scale - train
    # A harder set gets only a share of what the model learns, so its gap goes on growing as the loss falls.
    missed = min(gap / fall, MOST_MISSED) if gap > 0 and fall > 2 * noise / scale and opening else 0.0
    baseline = Baseline(scale / (1 - missed), gap + missed * train)
    if gap > HARDER * fall > 0 and train > 0:
        # On wrong labels or shifted inputs the loss rises as a model grows sure, even one that generalises. So rows
        # like those of training are credited with another fall, by the same factor as in the first pass.
        return replace(baseline, ceiling=baseline(scale * train * train / (train + fall)))
    return baseline


def _are_mismatched(train: float, held_out: float, noise: float) -> bool:
    smaller = min(abs(train), abs(held_out))
    return abs(train - held_out) > smaller * max(LEAST_MISMATCH, CHANCE * noise / max(abs(train), 1e-12))


def _scale(start: tuple[float, float], late: Sequence[tuple[float, float]], noise: float) -> float:
    """Under a constant penalty the losses fall alike, and under a factor by their ratio. The falls tell which."""
    train, held_out = start
    if min(train, held_out) < 1e-12:
        return 1.0
    low, high = sorted((1.0, train / held_out))
    train_fall = train - fmean(pair[0] for pair in late) + noise
    held_out_fall = held_out - fmean(pair[1] for pair in late) - noise / low
    if min(train_fall, held_out_fall) <= 0:
        return high
    return min(max(train_fall / held_out_fall, low), high)

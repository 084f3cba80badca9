"""The arithmetic: each row's log-loss as a function of the temperature, its minimum, and whether that is beyond chance.

A row is kept as its loss at a few dozen temperatures, whatever the number of its classes and tokens. The loss is
smooth, so a polynomial through five of those points gives it in between, to about five digits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor

STEPS_PER_DOUBLING = 4
REACH = 4 * STEPS_PER_DOUBLING  # temperatures run from 1/16 to 16
NEIGHBOURS = np.arange(-2, 3)
STEPS = np.arange(-REACH - 2, REACH + 3)
SCALES = 2.0 ** (STEPS / STEPS_PER_DOUBLING)  # what the logits are multiplied by: 1 / temperature
UNSCALED = len(STEPS) // 2
CHI_SQUARED = 6.635  # with one degree of freedom, chance exceeds it once in a hundred times
CHUNK = 1 << 20  # logits that are worked on at a time


@dataclass(frozen=True)
class LossCurves:
    """For each labelled row, sums over its predictions: one for a classifier, one a token or a label otherwise.

    Attributes:
        losses: (rows, scales). The log-loss at each of `SCALES`.
        counts: (rows,). The number of predictions.
        margins: (rows,). How far the highest logit is above the second.
    """

    losses: np.ndarray
    counts: np.ndarray
    margins: np.ndarray

    @classmethod
    def of_classes(cls, logits: Tensor, classes: Tensor) -> "LossCurves":
        """For logits (rows, ..., classes) under a softmax. A negative class is no label."""
        rows = len(classes)
        flat_logits = logits.reshape(-1, logits.shape[-1])
        flat_classes = classes.flatten()
        sums = torch.zeros(rows, len(SCALES) + 2, dtype=torch.float64)
        for places in (flat_classes >= 0).nonzero().flatten().split(max(CHUNK // logits.shape[-1], 1)):
            chunk = flat_logits[places].float()
            chunk = chunk - chunk.gather(1, flat_classes[places, None])
            top = chunk.topk(2).values
            columns = [(chunk * scale).logsumexp(1) for scale in SCALES.tolist()]
            columns += [torch.ones_like(top[:, 0]), top[:, 0] - top[:, 1]]
            owners = places.cpu() // (len(flat_classes) // rows)
            sums.index_add_(0, owners, torch.stack(columns, 1).cpu().double())
        return cls._of_sums(sums)

    @classmethod
    def of_answers(cls, logits: Tensor, answers: Tensor) -> "LossCurves":
        """For logits (rows, ...) under sigmoids, each with a 1 or a 0. A negative answer is no label."""
        step = max(CHUNK // logits[0].numel(), 1)
        parts = []
        for chunk, truth in zip(logits.flatten(1).split(step), answers.flatten(1).split(step), strict=True):
            is_labelled = truth >= 0
            against = torch.where(truth == 1, -chunk, chunk).float().masked_fill(~is_labelled, -math.inf)
            columns = [torch.nn.functional.softplus(against * scale).sum(1) for scale in SCALES.tolist()]
            columns += [is_labelled.sum(1).float(), (chunk.float().abs() * is_labelled).sum(1)]
            parts.append(torch.stack(columns, 1).cpu().double())
        return cls._of_sums(torch.cat(parts))

    @classmethod
    def _of_sums(cls, sums: Tensor) -> "LossCurves":
        labelled = sums[sums[:, -2] > 0].numpy()
        return cls(labelled[:, :-2], labelled[:, -2], labelled[:, -1])

    @classmethod
    def joined(cls, parts: Sequence["LossCurves"]) -> "LossCurves":
        return cls(
            np.concatenate([part.losses for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.margins for part in parts]),
        )

    def is_close_to(self, other: "LossCurves") -> bool:
        """Whether both come from the same rows, in any order."""
        ours = np.sort(self.losses[:, UNSCALED])
        theirs = np.sort(other.losses[:, UNSCALED])
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-3, atol=1e-6)

    def mean_loss(self) -> float:
        """The log-loss of one prediction, at a temperature of 1."""
        return float(self.losses[:, UNSCALED].sum() / self.counts.sum())


@dataclass(frozen=True)
class TemperatureFit:
    """The best temperature, the mean log-loss with it, and whether its gain over 1 is beyond chance."""

    temperature: float
    log_loss: float
    is_clear_gain: bool


def fit_temperature(curves: LossCurves, *, powers_of_two: bool = False) -> TemperatureFit:
    """The temperature with the lowest log-loss, and a likelihood-ratio test of it against 1, at the 1% level.

    The fit counts one imaginary mistake of average margin, after Platt (1999). Without it, a set on which the model
    happens to make no mistake would send the temperature to 0.
    """
    mistake = curves.margins.sum() / curves.counts.sum() * SCALES
    objective = curves.losses.sum(0) + mistake
    is_allowed = np.abs(STEPS) <= REACH
    if powers_of_two:
        is_allowed &= STEPS % STEPS_PER_DOUBLING == 0
    nearest = int(np.where(is_allowed, objective, np.inf).argmin())
    around = nearest + NEIGHBOURS
    degree = len(NEIGHBOURS) - 1

    offset = 0.0
    if not powers_of_two:
        offsets = np.linspace(-1, 1, 201)
        offsets = offsets[np.abs(STEPS[nearest] + offsets) <= REACH]
        values = polynomial.polyval(offsets, polynomial.polyfit(NEIGHBOURS, objective[around], degree))
        offset = float(offsets[values.argmin()])

    by_row = polynomial.polyfit(NEIGHBOURS, curves.losses[:, around].T, degree)
    loss = polynomial.polyval(offset, by_row).sum()
    gain = curves.losses[:, UNSCALED].sum() - loss
    return TemperatureFit(
        temperature=float(2.0 ** (-(STEPS[nearest] + offset) / STEPS_PER_DOUBLING)),
        log_loss=float(loss / curves.counts.sum()),
        is_clear_gain=bool(2 * gain > CHI_SQUARED * _dispersion(by_row, offset)),
    )


def _dispersion(by_row: np.ndarray, offset: float) -> float:
    """How many times the gain varies more than the test assumes, as when the tokens of one text err together.

    It is the variance of the rows' slopes over the curvature (Rao and Scott 1981), and at least 1.
    """
    per_step = math.log(2) / STEPS_PER_DOUBLING
    slopes = polynomial.polyval(offset, polynomial.polyder(by_row)) / per_step
    bend = polynomial.polyval(offset, polynomial.polyder(by_row, 2)).sum() / per_step**2
    curvature = bend - slopes.sum()  # in the scale itself, where the loss is convex, and not in its logarithm
    return max(float(slopes.var() * len(slopes) / max(curvature, 1e-12)), 1.0)

"""The arithmetic: the temperature with the lowest log-loss, and whether its gain is beyond chance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MAX_LOGITS = 1 << 24  # that are kept for a fit: 64 MB
DOUBLINGS = 4  # temperatures run from 1/16 to 16
STEPS_PER_DOUBLING = 400  # a temperature is rounded to these, so that the last bits of a sum do not change it
CHI_SQUARED = 6.635  # with one degree of freedom, chance exceeds it once in a hundred times


@dataclass(frozen=True)
class Predictions:
    """The labelled predictions of some rows, on the CPU. A classifier has one a row, a tagger one a word."""

    logits: Tensor  # (predictions, classes), less the logit of the true class
    counts: Tensor  # (rows,): how many of the predictions, in their order, belong to each row

    @classmethod
    def of_classes(cls, logits: Tensor, classes: Tensor) -> Self:
        """For logits (rows, ..., classes) under a softmax. A negative class is no label."""
        is_labelled = classes >= 0
        counts = is_labelled.reshape(len(classes), -1).sum(1)
        labelled = logits[is_labelled].float()
        return cls((labelled - labelled.gather(1, classes[is_labelled][:, None])).cpu(), counts[counts > 0].cpu())

    @classmethod
    def of_answers(cls, logits: Tensor, answers: Tensor) -> Self:
        """For logits (rows, ...) under sigmoids, each with a 1 or a 0. A sigmoid of z is a softmax of (0, z)."""
        return cls.of_classes(torch.stack([torch.zeros_like(logits), logits], -1), answers.long())

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([part.logits for part in parts]), torch.cat([part.counts for part in parts]))

    @property
    def rows(self) -> int:
        return len(self.counts)

    def every(self, stride: int, start: int = 0) -> Self:
        """Those of the rows `start`, `start + stride` and so on."""
        is_kept = torch.arange(self.rows) % stride == start
        return type(self)(self.logits[is_kept.repeat_interleave(self.counts)], self.counts[is_kept])

    def losses(self, scale: float = 1.0) -> Tensor:
        """Each prediction's log-loss, with the logits multiplied by `scale`."""
        return self.map(lambda logits: (scale * logits).logsumexp(1)).double()

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to a million logits at a time, so that its temporaries stay small."""
        return torch.cat([function(part) for part in self.logits.split(max(1, (1 << 20) // self.logits.shape[1]))])

    def mean_loss(self, scale: float = 1.0) -> float:
        return float(self.losses(scale).mean())

    def is_close_to(self, other: Self) -> bool:
        """Whether both come from the same rows, in any order."""
        ours = self.losses().sort().values
        theirs = other.losses().sort().values
        return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-6)


@dataclass(frozen=True)
class TemperatureFit:
    """The best temperature, the mean log-loss with it, and whether its gain over 1 is beyond chance."""

    temperature: float
    log_loss: float
    is_clear_gain: bool


def fit_temperature(predictions: Predictions, *, powers_of_two: bool = False) -> TemperatureFit:
    """The temperature with the lowest log-loss, and a likelihood-ratio test of it against 1, at the 1% level.

    The fit counts one imaginary mistake of average margin, after Platt (1999). Without it, a set on which the model
    happens to make no mistake would send the temperature to 0.
    """
    from scipy.optimize import minimize_scalar

    first, second = predictions.logits.topk(2).values.T
    margin = float((first - second).mean())

    def objective(doublings: float) -> float:
        scale = 2.0**doublings
        return float(predictions.losses(scale).sum()) + scale * margin

    if powers_of_two:
        best = float(min(range(-DOUBLINGS, DOUBLINGS + 1), key=objective))
    else:
        found = minimize_scalar(objective, bounds=(-DOUBLINGS, DOUBLINGS), options={"xatol": 1e-4}).x
        best = round(found * STEPS_PER_DOUBLING) / STEPS_PER_DOUBLING
    scale = 2.0**best
    gain = float((predictions.losses() - predictions.losses(scale)).sum())
    is_clear_gain = 2 * gain > CHI_SQUARED * _dispersion(predictions, scale)
    return TemperatureFit(2.0**-best, predictions.mean_loss(scale), is_clear_gain)


def _dispersion(predictions: Predictions, scale: float) -> float:
    """How many times the gain varies more than the test assumes, as when the tokens of one text err together.

    It is the variance of the rows' slopes over the curvature (Rao and Scott 1981), and at least 1.
    """

    def moments(logits: Tensor) -> Tensor:
        probabilities = (scale * logits).softmax(1)
        mean = (probabilities * logits).sum(1)
        return torch.stack([mean, (probabilities * (logits - mean[:, None]).square()).sum(1)], 1)

    slopes, curvatures = predictions.map(moments).T
    by_row = torch.segment_reduce(slopes.double(), "sum", lengths=predictions.counts)
    return max(float((by_row - by_row.mean()).square().sum()) / max(float(curvatures.sum()), 1e-12), 1.0)

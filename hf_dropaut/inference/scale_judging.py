"""Whether scale vectors beat uniform scaling on validation data by more than chance, and more than a temperature can.

A vector can sharpen or soften every prediction, which a temperature does better. So each side is scored at its own
best temperature, and the two are compared row by row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..errors import DropAutError
from .calibration.apply import MIN_ROWS
from .calibration.temperature import NEIGHBOURS, SCALES, STEPS_PER_DOUBLING, UNSCALED, LossCurves, fit_temperature
from .objectives import Objective

# Chance passes this many standard errors once in 200 times. A fit has about 20 tries, which are much alike.
MIN_STANDARD_ERRORS = 2.576


@dataclass(frozen=True)
class ValidationScore:
    """Accuracy, from 0 to 1, and mean cross-entropy on the validation data: as it is, and at its best temperature."""

    accuracy: float
    loss: float
    calibrated_loss: float


@dataclass(frozen=True)
class Trial:
    """Uniform and fitted vectors on the same rows. `standard_errors` is the size of the gain in calibrated loss."""

    uniform: ValidationScore
    fitted: ValidationScore
    standard_errors: float

    def is_clear_gain(self, *, before_calibration: bool) -> bool:
        """Unless a temperature will follow, the loss must not rise as it is, either."""
        return (
            self.standard_errors > MIN_STANDARD_ERRORS
            and self.fitted.accuracy >= self.uniform.accuracy
            and (before_calibration or self.fitted.loss <= self.uniform.loss)
        )


def describe_fit(uniform: ValidationScore, fitted: ValidationScore, *, is_kept: bool, is_clear_gain: bool) -> str:
    """Say whether the fitted vectors were kept, and by how much they won or missed."""
    if is_clear_gain:
        verdict = "The fitted scale vectors were kept."
    elif is_kept:
        verdict = "The fitted scale vectors brought no clear gain, and were kept on request."
    else:
        verdict = "The fitted scale vectors brought no clear gain, and were not kept."
    return (
        f"{verdict} On validation they took accuracy from {uniform.accuracy:.2%} to {fitted.accuracy:.2%}, and "
        f"log-loss from {uniform.loss:.4f} to {fitted.loss:.4f} "
        f"({uniform.calibrated_loss:.4f} to {fitted.calibrated_loss:.4f} at the best temperature for each)."
    )


@torch.no_grad()
def run_trial(validation: Objective, vectors: Sequence[Tensor]) -> Trial:
    """One pass for both sides, so that the rows pair up even if the loader shuffles."""
    ones = [torch.ones_like(vector) for vector in vectors]
    uniform = _Tally()
    fitted = _Tally()
    for batch in validation.batches(for_training=False):
        uniform.add(*validation.predict(batch, ones))
        fitted.add(*validation.predict(batch, vectors))
    if not uniform.rows:
        raise DropAutError("validation_loader has no labelled examples.")
    uniform_score, uniform_losses = uniform.result()
    fitted_score, fitted_losses = fitted.result()
    gains = uniform_losses - fitted_losses
    if len(gains) < MIN_ROWS or not gains.std() > 0:
        return Trial(uniform_score, fitted_score, 0.0)
    return Trial(uniform_score, fitted_score, float(gains.mean() / gains.std(ddof=1) * len(gains) ** 0.5))


class _Tally:
    """One side's predictions so far. Each is kept as its loss at a few dozen temperatures, and not as its logits."""

    def __init__(self) -> None:
        self.rows = 0
        self._correct = 0
        self._parts: list[LossCurves] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        losses = torch.stack([cross_entropy(logits * scale, labels, reduction="none") for scale in SCALES.tolist()], 1)
        top = logits.topk(2).values
        margins = top[:, 0] - top[:, 1]
        self._parts.append(LossCurves(losses.cpu().numpy(), np.ones(len(labels)), margins.cpu().numpy()))
        self._correct += int((logits.argmax(-1) == labels).sum())
        self.rows += len(labels)

    def result(self) -> tuple[ValidationScore, np.ndarray]:
        """The score, and each row's loss at the best temperature."""
        curves = LossCurves.joined(self._parts)
        curves = LossCurves(curves.losses.astype(np.float64), curves.counts, curves.margins)
        step = -np.log2(fit_temperature(curves).temperature) * STEPS_PER_DOUBLING
        around = curves.losses[:, UNSCALED + round(step) + NEIGHBOURS]
        losses = polynomial.polyval(step - round(step), polynomial.polyfit(NEIGHBOURS, around.T, len(NEIGHBOURS) - 1))
        return ValidationScore(self._correct / self.rows, curves.mean_loss(), float(losses.mean())), losses

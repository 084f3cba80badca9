"""Whether scale vectors beat uniform scaling on validation data by more than chance, and more than a temperature can.

A vector can sharpen or soften every prediction, which a temperature does better. So each side is scored at its own
best temperature, and the two are compared row by row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import DropAutError
from .calibration.apply import MIN_ROWS
from .calibration.temperature import MAX_LOGITS, Predictions, fit_temperature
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
    """One side's predictions so far. Its temperature is fitted to the first 4 million logits, the most it keeps."""

    def __init__(self) -> None:
        self.rows = 0
        self._correct = 0
        self._waiting: list[Predictions] = []
        self._scale: float | None = None
        self._loss = 0.0
        self._calibrated_losses: list[Tensor] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        if not len(labels):
            return
        self._waiting.append(Predictions.of_classes(logits, labels))
        self._correct += int((logits.argmax(-1) == labels).sum())
        self.rows += len(labels)
        if self.rows * logits.shape[-1] > MAX_LOGITS // 4:
            self._score_waiting()

    def result(self) -> tuple[ValidationScore, np.ndarray]:
        """The score, and each row's loss at the best temperature."""
        if self._waiting:
            self._score_waiting()
        losses = torch.cat(self._calibrated_losses).numpy()
        return ValidationScore(self._correct / self.rows, self._loss / self.rows, float(losses.mean())), losses

    def _score_waiting(self) -> None:
        predictions = Predictions.joined(self._waiting)
        self._waiting = []
        self._scale = self._scale or 1 / fit_temperature(predictions).temperature
        self._loss += float(predictions.losses().sum())
        self._calibrated_losses.append(predictions.losses(self._scale))

"""The temperature: a classifier ends with `calibrate` on the held-out rows, unless that would change its metrics."""

import numpy as np

from .. import processes
from ..errors import brief
from ..heads.finding import why_not_change_head
from ..inference.calibration.apply import MIN_ROWS, Calibration, calibrate_unless, too_few
from .base import Method, Outlook
from .run import Run

HELD_OUT_SHARE = 0.01  # of the training set, which is set aside for a temperature alone
LEAST_SET_ASIDE = 200  # if that makes at least this many rows
# Scores of the probabilities themselves, which a temperature is meant to lower.
_MAY_FALL = ("loss", "log_loss", "nll", "cross_entropy", "brier", "brier_score", "ece", "calibration_error")


class Temperature(Method):
    name = "calibration"

    def held_out_share(self, outlook: Outlook) -> float:
        is_cheap = HELD_OUT_SHARE * outlook.rows >= LEAST_SET_ASIDE
        return HELD_OUT_SHARE if self.options.calibrate and is_cheap and not why_not_change_head(outlook.model) else 0.0

    def applies(self, run: Run) -> bool:
        return self.options.calibrate

    def begin(self, run: Run) -> None:
        """A run that cannot have a temperature hears so now, while that can still be mended."""
        self._run = run
        self._obstacle = _obstacle(run)
        is_told = self._obstacle is not None and not why_not_change_head(run.model)
        self._result = Calibration(reason=self._obstacle) if is_told else None

    def finish(self) -> None:
        run = self._run
        if self._obstacle is not None or why_not_change_head(run.model):
            return
        try:
            with run.held_out_pass():
                self._result = calibrate_unless(
                    run.model,
                    run.held_out_batches(),
                    loss_fn=lambda _, batch: run.loss(batch),
                    why_not=lambda temperature: _why_metrics_object(run, temperature),
                )
        except Exception as error:  # batches that only the user's loss can read must not cost them the finished run
            self._result = Calibration(reason=f"the held-out pass failed ({type(error).__name__}: {brief(error, 120)})")

    def result(self) -> Calibration | None:
        return self._result


def _obstacle(run: Run) -> str | None:
    if run.optimizer_swaps_weights:
        return "the optimizer keeps other weights for evaluation, and would mix them into the last layer"
    if run.held_out is None:
        return f"no examples are held out. For one, give {MIN_ROWS} or more rows as eval_dataset or held_out="
    if run.held_out.rows is not None and run.held_out.rows < MIN_ROWS:
        return f"{too_few(run.held_out.rows)}. For one, hold out more"
    return None


def _why_metrics_object(run: Run, temperature: float) -> str | None:
    """The first of the user's own metrics that the temperature would move, as a threshold on probabilities is moved."""
    before, after = run.metrics_with(lambda logits: logits / temperature)
    moved = [name for name, value in before.items() if not _is_harmless(name, value, after.get(name))]
    return processes.of_the_first(f"it would change {moved[0]!r} of compute_metrics" if moved else None)


def _is_harmless(name: str, before: object, after: object) -> bool:
    try:
        old, new = np.asarray(before, dtype=float), np.asarray(after, dtype=float)
    except (TypeError, ValueError):  # a report in words
        return str(before) == str(after)
    if old.shape != new.shape:
        return False
    has_fallen = name.lower().removeprefix("eval_") in _MAY_FALL and bool((new <= old).all())
    return has_fallen or np.allclose(new, old, rtol=1e-4, atol=1e-6, equal_nan=True)

"""`calibrate`: one pass over held-out batches, a fit that all processes share, and the change to the weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...batches import unwrap
from ...heads.finding import UnsuitableHeadError, why_not_change_head
from ...heads.passes import read_in_every_process
from ...heads.sample import Batch
from .evidence import Evidence, read_evidence
from .temperature import LossCurves, fit_temperature

MIN_ROWS = 50


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` did.

    Attributes:
        temperature: What the logits are now divided by. Above 1, the model was too sure of itself.
        rows: How many labelled held-out rows were read. A tagger's row is a whole text.
        log_loss_before: The mean for one prediction on those rows, in nats. None if they were not scored.
        log_loss_after: The same with the temperature.
        reason: Why the temperature stayed 1, as a phrase for a user. None if the weights were changed.
    """

    temperature: float = 1.0
    rows: int = 0
    log_loss_before: float | None = None
    log_loss_after: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is not None:
            return f"The temperature stays 1: {self.reason}."
        return (
            f"A temperature of {self.temperature:.3g} took the log-loss from {self.log_loss_before:.3f} "
            f"to {self.log_loss_after:.3f} on {self.rows:,} held-out rows."
        )


def calibrate(model: nn.Module, held_out: Iterable[Batch] | Batch) -> Calibration:
    """Fit a temperature on held-out data, and divide the model's last linear layer by it. No predicted class changes.

    It is for classifiers, taggers and multi-label models. Where the change would be unsafe, or brings no clear gain,
    the model stays as it is and the result says why. Half-precision weights are divided only by a power of two, since
    any other number would round them, and so change close predictions.

    With several processes, call it in all of them. Each passes its own share of the batches, or all pass the same.

    Args:
        model: Any model whose logits are the output of one `nn.Linear`.
        held_out: Batches that the model was not trained on, such as a `DataLoader`. Each is a mapping of keyword
            arguments with "labels", or `(inputs, labels)`. The model sees at most 4,096 rows in each process, once.
            They are spread over the whole set if it has a length, and are otherwise the first.
    """
    if reason := why_not_change_head(model):
        return Calibration(reason=reason)
    model = unwrap(model)
    try:
        evidence = _pooled(read_in_every_process(model, held_out, read_evidence))
    except UnsuitableHeadError as error:
        return Calibration(reason=str(error))

    head = model.get_submodule(evidence.head)
    is_half = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in head.parameters(recurse=False))
    rows = len(evidence.curves.counts)
    before = evidence.curves.mean_loss()
    if rows < MIN_ROWS:
        reason = f"{rows} held-out rows are too few to fit one, which takes {MIN_ROWS}"
        return Calibration(1.0, rows, before, before, reason)
    fit = fit_temperature(evidence.curves, powers_of_two=is_half)
    if not fit.is_clear_gain:
        candidates = "power of two, as half-precision weights need," if is_half else "value"
        reason = f"no other {candidates} clearly lowers the log-loss on {rows:,} held-out rows"
        return Calibration(1.0, rows, before, before, reason)
    if not _divide(head, fit.temperature):
        return Calibration(1.0, rows, before, before, "the last layer's weights would overflow")
    return Calibration(fit.temperature, rows, before, fit.log_loss)


def _pooled(shares: Sequence[Evidence]) -> Evidence:
    """All the evidence as one. Processes that read the same rows count once."""
    if not shares:
        raise UnsuitableHeadError("there are no labelled held-out rows")
    distinct: list[Evidence] = []
    for share in shares:
        if not any(share.curves.is_close_to(other.curves) for other in distinct):
            distinct.append(share)
    doubts = set.intersection(*(share.doubts for share in distinct))
    if doubts:
        raise UnsuitableHeadError(min(doubts))
    return Evidence(shares[0].head, LossCurves.joined([share.curves for share in distinct]), doubts)


@torch.no_grad()
def _divide(head: nn.Module, temperature: float) -> bool:
    """Divide the layer's weight and bias, unless that overflows. Returns whether it did."""
    parameters = list(head.parameters(recurse=False))
    if not all((torch.stack(parameter.aminmax()) / temperature).isfinite().all() for parameter in parameters):
        return False
    for parameter in parameters:
        parameter.div_(temperature)
    return True

"""`calibrate`: one pass over held-out batches, a fit that all processes share, and the change to the weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from ...batches import LossFunction, unwrap
from ...heads.finding import UnsuitableHeadError, why_not_change_head
from ...heads.reading import read_in_every_process
from ...heads.sample import Batch
from ...layers import named_layers
from .evidence import Evidence, read_evidence
from .loss_check import own_loss
from .temperature import Predictions, fit_temperature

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
        if self.log_loss_before is None:
            return f"A temperature of {self.temperature:.3g} is folded into the last layer."
        return (
            f"A temperature of {self.temperature:.3g}, which divides the logits, took the log-loss from "
            f"{self.log_loss_before:.3f} to {self.log_loss_after:.3f} on {self.rows:,} held-out rows."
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
    return calibrate_unless(model, held_out, own_loss, lambda temperature: None)


def calibrate_unless(
    model: nn.Module, held_out: Iterable[Batch] | Batch, loss_fn: LossFunction, why_not: Callable[[float], str | None]
) -> Calibration:
    """`calibrate` for a model that was trained on `loss_fn`. `why_not` may refuse the temperature that is found."""
    if reason := why_not_change_head(model):
        return Calibration(reason=reason)
    model = unwrap(model)
    read = partial(read_evidence, loss_fn=loss_fn)
    try:
        evidence = _pool(read_in_every_process(model, held_out, read, "Fitting a temperature"))
    except UnsuitableHeadError as error:
        return Calibration(reason=str(error))

    head = model.get_submodule(evidence.head)
    is_half = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in head.parameters(recurse=False))
    rows = evidence.predictions.rows
    before = evidence.predictions.mean_loss()
    if rows < MIN_ROWS:
        return Calibration(1.0, rows, before, before, too_few(rows))
    fit = fit_temperature(evidence.predictions, powers_of_two=is_half)
    if not fit.is_clear_gain:
        candidates = "power of two, as half-precision weights need," if is_half else "value"
        reason = f"no other {candidates} clearly lowers the log-loss on {rows:,} held-out rows"
        return Calibration(1.0, rows, before, before, reason)
    if reason := why_not(fit.temperature):
        return Calibration(1.0, rows, before, before, reason)
    for layer in named_layers(model).values():  # so that the new weights do not outdate a scale vector
        layer.set_scale(layer.scale if layer.scaled else None)
    if not _divide(head, fit.temperature):
        return Calibration(1.0, rows, before, before, "the last layer's weights would overflow")
    return Calibration(fit.temperature, rows, before, fit.log_loss)


def too_few(rows: int) -> str:
    return f"{rows} held-out rows are too few to fit one, which takes {MIN_ROWS}"


def _pool(shares: Sequence[Evidence]) -> Evidence:
    """All the evidence as one. Processes that read the same rows count once."""
    if not shares:
        raise UnsuitableHeadError("there are no labelled held-out rows")
    distinct: list[Evidence] = []
    for share in shares:
        if not any(share.predictions.is_close_to(other.predictions) for other in distinct):
            distinct.append(share)
    doubts = set.intersection(*(share.doubts for share in distinct))
    if doubts:
        raise UnsuitableHeadError(min(doubts))
    return Evidence(shares[0].head, Predictions.joined([share.predictions for share in distinct]), doubts)


@torch.no_grad()
def _divide(head: nn.Module, temperature: float) -> bool:
    """Divide the layer's weight and bias, unless that overflows. Returns whether it did."""
    parameters = list(head.parameters(recurse=False))
    if not all((torch.stack(parameter.aminmax()) / temperature).isfinite().all() for parameter in parameters):
        return False
    for parameter in parameters:
        parameter.div_(temperature)
    return True

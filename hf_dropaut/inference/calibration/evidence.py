"""The held-out pass: which layer gives the logits, and what it predicts for each row."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from ... import processes
from ...batches import LossFunction
from ...heads.finding import UnsuitableHeadError, problem_type
from ...heads.reading import NOT_CLASSES, classes_of, run_to_head
from ...heads.sample import Batch
from .loss_check import require_loss_of_logits
from .temperature import MAX_LOGITS, Predictions

_ENOUGH_ROWS = 256
_ONE_HOT = "the labels are one-hot, which could mean a softmax or sigmoids, so give each row's class as a number"
_NOT_LOGITS = "the model's outputs look like estimates of the labels, as in a regression, and not like logits"


@dataclass(frozen=True)
class Evidence:
    """What a pass found. `doubts` are reasons not to calibrate that count only if they hold of all the rows."""

    head: str
    predictions: Predictions
    doubts: set[str]


def read_evidence(model: nn.Module, batches: Iterable[Batch], loss_fn: LossFunction) -> Evidence | None:
    """Run the model on each batch. None if no row has a label."""
    head = None
    sample = _EvenSample(MAX_LOGITS // processes.count())
    is_declared = problem_type(model) == "multi_label_classification"
    is_one_hot = not is_declared
    raw_error = 0.0  # how much further the outputs are from yes-or-no labels than their sigmoids are
    for batch in batches:
        is_first = head is None
        head, logits, labels = run_to_head(model, batch, head)
        if labels.numel() == logits.numel():
            answers = _answers(logits, labels)
            sample.add(Predictions.of_answers(logits, answers))
            is_one_hot &= logits.shape[-1] > 1 and bool((answers.sum(-1) == 1).all())
            errors = (logits.float() - answers).square() - (logits.float().sigmoid() - answers).square()
            raw_error += float(errors[answers >= 0].sum())
        else:
            sample.add(Predictions.of_classes(logits, classes_of(logits, labels)))
            is_one_hot = False
        if is_first:
            require_loss_of_logits(model, head, batch, loss_fn)

    if head is None or not sample.rows_seen:
        return None
    doubts = {_ONE_HOT} if is_one_hot else set()
    if raw_error < 0 and not is_declared:
        doubts.add(_NOT_LOGITS)
    return Evidence(head, Predictions.joined(sample.parts), doubts)


class _EvenSample:
    """Evenly spaced rows of all that are added, with at most `limit` logits if one row has fewer."""

    def __init__(self, limit: int) -> None:
        self.parts: list[Predictions] = []
        self.rows_seen = 0
        self._limit = limit
        self._stride = 1

    def add(self, part: Predictions) -> None:
        self.parts.append(part.every(self._stride, start=-self.rows_seen % self._stride))
        self.rows_seen += part.rows
        while self._stride < self.rows_seen and self._is_full():
            self.parts = [Predictions.joined(self.parts).every(2)]
            self._stride *= 2

    def _is_full(self) -> bool:
        """An eighth of the limit will do once that holds enough rows."""
        limit = self._limit // 8 if self.rows_seen // self._stride > _ENOUGH_ROWS else self._limit
        return sum(kept.logits.numel() for kept in self.parts) > limit


def _answers(logits: Tensor, labels: Tensor) -> Tensor:
    """A 1 or a 0 for each logit, or -100 for no answer."""
    answers = labels.float()
    is_shaped = labels.squeeze().shape == logits.squeeze().shape
    if not is_shaped or not ((answers == 0) | (answers == 1) | (answers == -100)).all():
        raise UnsuitableHeadError(NOT_CLASSES)
    return answers.reshape(logits.shape)

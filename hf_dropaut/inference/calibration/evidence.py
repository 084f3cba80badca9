"""The held-out pass: which layer gives the logits, and each row's loss at each temperature."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from ...heads.finding import UnsuitableHeadError, problem_type
from ...heads.passes import NOT_CLASSES, classes_of, run_to_head
from ...heads.sample import Batch
from .temperature import LossCurves

_ONE_HOT = "the labels are one-hot, which could mean a softmax or sigmoids, so give each row's class as a number"
_NOT_LOGITS = "the model's outputs look like estimates of the labels, as in a regression, and not like logits"


@dataclass(frozen=True)
class Evidence:
    """What a pass found. `doubts` are reasons not to calibrate that count only if they hold of all the rows."""

    head: str
    curves: LossCurves
    doubts: set[str]


def read_evidence(model: nn.Module, batches: Iterable[Batch]) -> Evidence | None:
    """Run the model on each batch, and keep none of its logits. None if no row has a label."""
    head = None
    parts = []
    is_declared = problem_type(model) == "multi_label_classification"
    is_one_hot = True
    raw_error = 0.0  # how much further the outputs are from yes-or-no labels than their sigmoids are
    for batch in batches:
        head, logits, labels = run_to_head(model, batch, head)
        if labels.numel() == logits.numel():
            answers = _answers(logits, labels)
            parts.append(LossCurves.of_answers(logits, answers))
            if not is_declared:
                is_one_hot &= logits.shape[-1] > 1 and bool((answers.sum(-1) == 1).all())
                errors = (logits.float() - answers).square() - (logits.float().sigmoid() - answers).square()
                raw_error += float(errors[answers >= 0].sum())
                continue
        else:
            parts.append(LossCurves.of_classes(logits, classes_of(logits, labels)))
        is_one_hot = False

    if head is None or not any(len(part.counts) for part in parts):
        return None
    doubts = {doubt for doubt, holds in ((_ONE_HOT, is_one_hot), (_NOT_LOGITS, raw_error < 0)) if holds}
    return Evidence(head, LossCurves.joined(parts), doubts)


def _answers(logits: Tensor, labels: Tensor) -> Tensor:
    """A 1 or a 0 for each logit, or -100 for no answer."""
    answers = labels.float()
    is_shaped = labels.squeeze().shape == logits.squeeze().shape
    if not is_shaped or not ((answers == 0) | (answers == 1) | (answers == -100)).all():
        raise UnsuitableHeadError(NOT_CLASSES)
    return answers.reshape(logits.shape)

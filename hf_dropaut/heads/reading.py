"""Reading what goes through a classifier's head, in a pass that all processes make together."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import Tensor, nn

from .. import processes
from ..batches import held_out_pass, logits_of, run, split_labels
from ..errors import DropAutError, brief
from .finding import UnsuitableHeadError, check_head, linear_layers, trace_head
from .sample import Batch, sample_batches

NOT_CLASSES = "the labels are not classes of the model's logits"

Found = TypeVar("Found")


def read_in_every_process(
    model: nn.Module,
    batches: Iterable[Batch] | Batch,
    read: Callable[[nn.Module, Iterable[Batch]], Found | None],
    stage: str = "Reading rows for the new head",
) -> list[Found]:
    """What `read` found in each process that found anything. What stops one stops all, so none is left waiting."""
    failure: Exception | None = None
    found: Found | Exception | None
    try:
        with held_out_pass(model, batches):
            found = read(model, sample_batches(batches, stage=stage))
    except UnsuitableHeadError as error:
        found = error
    except Exception as error:
        failure = error
        found = DropAutError(f"The pass failed in another process: {brief(error)}")

    everyone = processes.gathered(found)
    if failure is not None:
        raise failure
    for outcome in everyone:
        if isinstance(outcome, Exception):
            raise outcome
    return [outcome for outcome in everyone if outcome is not None and not isinstance(outcome, Exception)]


def run_to_head(model: nn.Module, batch: Batch, head: str | None) -> tuple[str, Tensor, Tensor]:
    """The head's name, the logits and the labels. Without `head`, it is looked for and checked."""
    _, labels = split_labels(batch)
    if not isinstance(labels, Tensor):
        raise UnsuitableHeadError('the batches have no tensor of "labels", and are not (inputs, labels)')
    candidates = linear_layers(model) if head is None else [head]
    name, logits = trace_head(model, candidates, lambda: _logits(model, batch))
    if head is None:
        check_head(model, name, logits)
    return name, logits, labels.to(logits.device)


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    try:
        logits = logits_of(run(model, batch)[0])
    except DropAutError:
        raise UnsuitableHeadError("the model returns no logits") from None
    except TypeError as error:
        raise UnsuitableHeadError(f"the batches do not fit the model's forward ({brief(error)})") from error
    if logits.ndim == 0:
        raise UnsuitableHeadError("the model returns no logits")
    return logits


def classes_of(logits: Tensor, labels: Tensor) -> Tensor:
    """One class for each prediction, shaped as the logits without their last axis."""
    width = logits.shape[-1]
    is_shaped = labels.squeeze().shape == logits[..., 0].squeeze().shape
    if labels.is_floating_point() or width == 1 or not is_shaped or (labels.long() >= width).any():
        raise UnsuitableHeadError(NOT_CLASSES)
    return labels.reshape(logits.shape[:-1]).long()

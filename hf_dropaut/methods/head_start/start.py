"""`start_head`: a new head begins as a probe of the pretrained features, and not as noise.

Under a random head the first steps move the features at random, which a probe avoids (Kumar et al. 2022).
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ... import processes
from ...batches import LossFunction, device_of, held_out_pass, to_device, unwrap
from ...heads.finding import UnsuitableHeadError, stated_classes, why_not_change_head
from ...heads.reading import read_in_every_process
from ...heads.sample import Batch
from ...sites.pretrained import is_pretrained
from ..trial import assign, try_weights
from .features import Features, read_features
from .probe import cross_validated_scores, fit_probe, log_prior, merit_of
from .untrained import untrained_rows

# The root mean square of the weights. A larger head acts on the features as a higher learning rate does.
MAX_WEIGHT = 0.06
MIN_CLASSES = 10  # a head of fewer is learned in a few steps, and a probe then costs accuracy on small sets
MAX_WIDTH = 4096  # the fit's memory grows with its square
MIN_PER_CLASS = 3  # labels, on average
LEAST_EVIDENCE = 2.0  # standard errors of the probe's gain
TRAINED_SHARE = 0.5  # a head that already has this much of the probe's gain is kept
MOST_TRAINED = 0.2  # of a head's rows, as when a few class names are those of pretraining. They keep their weights.
_CHECKED_BATCHES = 4
_TRAINED_ROWS = "some of its rows have been trained"
_FEW_CLASSES = f"a probe helps only with {MIN_CLASSES} classes or more"


@dataclass(frozen=True)
class HeadStart:
    """What `start_head` did.

    Attributes:
        rows: How many training rows were read.
        reason: Why the head stayed as it was, as a phrase for a user. None if its weights were changed.
    """

    rows: int = 0
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is not None:
            return f"The head starts as it came: {self.reason}."
        return f"The head starts from a linear probe of {self.rows:,} training rows."


def why_not_start_head(model: nn.Module) -> str | None:
    """Why `start_head` would leave this model alone whatever the data and the weights. It runs nothing."""
    if reason := why_not_change_head(model):
        return reason
    return _FEW_CLASSES if (stated_classes(unwrap(model)) or MIN_CLASSES) < MIN_CLASSES else None


def start_head(model: nn.Module, train: Iterable[Batch] | Batch, *, loss_fn: LossFunction | None = None) -> HeadStart:
    """Set the new last layer of a pretrained classifier or tagger from training data, before the first step.

    Nothing else changes, so the model stays stock, and a trained row is never replaced. The whole head is kept if it
    has under 10 classes, if more than a few rows are trained, or if its inputs do not clearly tell the classes apart.
    With several processes, call it in all of them, each with its share of the batches.

    Args:
        model: Any model whose logits are the output of one `nn.Linear`.
        train: Training batches, as `calibrate` takes them. The model sees at most 4,096 rows in each process, once.
        loss_fn: `loss_fn(model, batch)`, if training's loss is not plain cross-entropy. The new weights stay only if
            they lower it on the first few batches.
    """
    if reason := why_not_start_head(model):
        return HeadStart(reason=reason)
    if not is_pretrained(model):
        return HeadStart(reason="the model is not pretrained")
    model = unwrap(model)
    first: list[Batch] = []

    def read(model: nn.Module, batches: Iterable[Batch]) -> Features | None:
        remaining = iter(batches)
        first.extend(itertools.islice(remaining, _CHECKED_BATCHES))
        return read_features(model, itertools.chain(first, remaining), lambda head: _require_new_head(model, head))

    try:
        shares = read_in_every_process(model, train, read)
    except UnsuitableHeadError as error:
        return HeadStart(reason=str(error))
    if not shares:
        return HeadStart(reason="there are no training rows")
    rows = sum(share.rows for share in shares)
    head = model.get_submodule(shares[0].head)
    assert isinstance(head, nn.Linear)
    # Replicas must agree to the last bit.
    weights = processes.of_the_first(_fitted(head, ~untrained_rows(model, head), shares))
    if isinstance(weights, str):
        return HeadStart(rows, weights)

    parameters = dict(head.named_parameters(recurse=False))
    if loss_fn is None:
        assign(parameters, weights)
        return HeadStart(rows)

    def loss() -> float:
        total = sum(torch.as_tensor(loss_fn(model, to_device(model, batch))).mean() for batch in first)
        return processes.averaged([total], device_of(model))[0]

    with held_out_pass(model, train):
        *_, is_kept = try_weights(parameters, weights, loss, lambda before, after: after < before)
    return HeadStart(rows, None if is_kept else "a linear probe does not lower the training loss")


def _require_new_head(model: nn.Module, head: nn.Linear) -> None:
    if head.out_features < MIN_CLASSES:
        raise UnsuitableHeadError(_FEW_CLASSES)
    if head.in_features > MAX_WIDTH:
        raise UnsuitableHeadError(f"the last layer has over {MAX_WIDTH:,} inputs")
    if head.bias is None:
        raise UnsuitableHeadError("the last layer has no bias")
    if (~untrained_rows(model, head)).float().mean() > MOST_TRAINED:
        raise UnsuitableHeadError(_TRAINED_ROWS)


def _fitted(head: nn.Linear, is_trained: Tensor, shares: Sequence[Features]) -> dict[str, Tensor] | str:
    """The head's new weight and bias, or else why it should keep its own."""
    features = torch.cat([share.inputs for share in shares])
    labels = torch.cat([share.labels for share in shares])
    classes = head.out_features
    if len(labels) < MIN_PER_CLASS * classes:
        return f"{len(labels)} labels are too few to fit {classes} classes"
    if (labels.bincount(minlength=classes)[is_trained] == 0).any():  # the probe would not know to leave it its inputs
        return _TRAINED_ROWS

    with torch.autocast("cpu", enabled=False):
        merit = merit_of(cross_validated_scores(features, labels, classes), labels)
        if not merit.gain > LEAST_EVIDENCE * merit.error:
            return "the pretrained features do not clearly tell the classes apart"
        own_weight = head.weight.detach().to("cpu", torch.float32)
        own_scores = (features - features.mean(0)) @ own_weight.T
        if merit_of(own_scores, labels).gain > TRAINED_SHARE * merit.gain:
            return "it already tells the classes apart"
        probe = fit_probe(features, labels, classes)
    scale = min(merit.scale, MAX_WEIGHT / float(probe.weight.square().mean().sqrt()))
    weight = scale * probe.weight
    bias = scale * probe.bias + log_prior(labels, classes)
    own_bias = head.bias.detach().to("cpu", torch.float32)
    return {"weight": own_weight.where(is_trained[:, None], weight), "bias": own_bias.where(is_trained, bias)}

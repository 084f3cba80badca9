"""Scale vectors, from "Dropout Inference with Non-Uniform Weight Scaling" (Yang and Jain)."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..batches import class_scores, eval_mode, labelled_rows, logits_of, run, unwrap
from ..errors import DropAutError, check_choice
from ..layers import AutoDropout, named_layers
from ..layers.config import checked_patterns
from ..patching.models import refresh_guards
from .objectives import CachedObjective, Head, ModelObjective, Objective
from .projection import project
from .scale_sites import owner_of, scale_layers

LEARNING_RATES = {"projected": 1e-2, "paper": 1e-3}
PENALTY = 10_000.0


@dataclass(frozen=True)
class Score:
    """Accuracy, from 0 to 1, and mean cross-entropy on the validation data."""

    accuracy: float
    loss: float


@dataclass(frozen=True)
class ScaleReport:
    """`before` is for uniform vectors and `after` for the stored ones. `epoch` is 0 if uniform was best."""

    before: Score
    after: Score
    epoch: int
    vectors: Mapping[str, Tensor]


def fit_scale_vectors(
    model: nn.Module,
    train_loader: Iterable[Any],
    validation_loader: Iterable[Any],
    *,
    sites: str | Sequence[str] | None = None,
    max_scale: float = 2.0,
    method: str = "projected",
    epochs: int = 20,
    learning_rate: float | None = None,
) -> ScaleReport:
    """Fit one vector per site, with all weights frozen, and store them in `model` for use at inference.

    The vectors are fitted on `train_loader`. The epoch that is kept is the most accurate on `validation_loader`
    among those whose loss there is no higher than with uniform vectors. Earlier vectors at these sites are replaced.

    Args:
        model: Any classifier or language model. An unpatched one gains layers that only hold the vectors.
        sites: Names or globs. By default, the classifier's input.
        max_scale: Each vector has mean 1 and entries from 0 to this bound.
        method: "projected" projects onto the constraints after every Adam step. "paper" centres the vector and
            penalises entries out of bounds (eq. 2 and 3); what it stores is projected too.
        learning_rate: Adam's. By default 0.01 for "projected" and 0.001 for "paper".
    """
    check_choice("method", method, tuple(LEARNING_RATES))
    if not 1 <= max_scale < math.inf:
        raise DropAutError(f"max_scale={max_scale}: a vector with mean 1 needs a finite bound of 1 or more.")
    if epochs < 1:
        raise DropAutError(f"epochs={epochs}: use 1 or more.")
    for name, loader in (("train_loader", train_loader), ("validation_loader", validation_loader)):
        if isinstance(loader, Iterator):
            raise DropAutError(f"{name} can be read only once. Pass a DataLoader or a list of batches.")
        if (example := next(iter(loader), None)) is None:
            raise DropAutError(f"{name} is empty. Give it at least one batch.")
    model = unwrap(model)
    with torch.no_grad(), eval_mode(model):  # bad labels must fail before the model is changed
        output, labels = run(model, example)
        labelled_rows(model, class_scores(logits_of(output)), labels)
    layers = scale_layers(model, None if sites is None else checked_patterns(sites), example)
    with eval_mode(model), _frozen(model), _uniform(list(layers.values())), torch.enable_grad():
        train, validation = _objectives(model, list(layers.values()), example, train_loader, validation_loader)
        best = [torch.ones_like(layer.scale) for layer in layers.values()]
        before = after = _score(validation, best)
        best_epoch = 0
        candidates = _descend(train, best, method, max_scale, learning_rate or LEARNING_RATES[method])
        for epoch, vectors in zip(range(1, epochs + 1), candidates, strict=False):
            score = _score(validation, vectors)
            if score.loss <= before.loss and (score.accuracy, -score.loss) > (after.accuracy, -after.loss):
                best, after, best_epoch = vectors, score, epoch
    for layer, vector in zip(layers.values(), best, strict=True):
        layer.set_scale(vector)
    refresh_guards(model)
    return ScaleReport(before, after, best_epoch, {name: v.cpu() for name, v in zip(layers, best, strict=True)})


def _descend(
    train: Objective, start: Sequence[Tensor], method: str, max_scale: float, learning_rate: float
) -> Iterator[list[Tensor]]:
    """Feasible vectors after each epoch of Adam."""
    free = [vector.clone().requires_grad_() for vector in start]
    optimizer = torch.optim.Adam(free, lr=learning_rate)

    def current() -> list[Tensor]:
        return [e - e.mean() + 1 for e in free] if method == "paper" else free  # eq. 2

    while True:
        vectors = current()
        for logits, labels in train.predictions(vectors):
            loss = cross_entropy(logits, labels)
            if method == "paper":
                loss = loss + PENALTY * sum(((s - max_scale).relu() + (-s).relu()).sum() for s in vectors)  # eq. 3
            optimizer.zero_grad()
            loss.backward()
            for vector in free:
                if vector.grad is not None:
                    vector.grad.nan_to_num_(0.0, 0.0, 0.0)
                    vector.grad -= vector.grad.mean()  # Adam would scale up a part that the constraint then removes
            optimizer.step()
            if method == "projected":
                for vector in free:
                    vector.data = project(vector, max_scale)
            vectors[:] = current()
        yield [project(vector, max_scale) for vector in vectors]


@torch.no_grad()
def _score(validation: Objective, vectors: Sequence[Tensor]) -> Score:
    correct = loss = count = 0.0
    for logits, labels in validation.predictions(vectors):
        correct += float((logits.argmax(-1) == labels).sum())
        loss += float(cross_entropy(logits.double() if logits.is_cpu else logits, labels, reduction="sum"))
        count += len(labels)
    if not count:
        raise DropAutError("validation_loader has no labelled examples.")
    return Score(correct / count, loss / count)


def _objectives(
    model: nn.Module, layers: list[AutoDropout], example: Any, *loaders: Iterable[Any]
) -> Sequence[Objective]:
    site = layers[0].site
    if len(layers) == 1 and site.head and site.sink is not None and (owner := owner_of(model, layers[0])):
        classifier = owner.get_submodule(site.sink)
        if type(classifier) is nn.Linear and (head := Head(model, classifier)).read(example)[0]:
            return [CachedObjective(model, head, loader) for loader in loaders]
    return [ModelObjective(model, layers, loader) for loader in loaders]


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def _uniform(layers: Iterable[AutoDropout]) -> Iterator[None]:
    stored = [(layer, layer.scale.clone()) for layer in layers]
    for layer, _ in stored:
        layer.set_scale(None)
    try:
        yield
    finally:
        for layer, vector in stored:
            layer.set_scale(vector)


def uniform_scaling(model: nn.Module) -> AbstractContextManager[None]:
    """A context in which the model predicts without its scale vectors."""
    return _uniform(named_layers(model).values())

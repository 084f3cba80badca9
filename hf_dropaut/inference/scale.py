"""Scale vectors, from "Dropout Inference with Non-Uniform Weight Scaling" (Yang and Jain)."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm.auto import tqdm

from ..batches import class_scores, eval_mode, labelled_rows, logits_of, run, unwrap
from ..errors import DropAutError, check_choice, check_count
from ..heads.sample import sample_batches
from ..layers import AutoDropout
from ..layers.config import checked_patterns
from ..patching.models import refresh_guards
from .objectives import CachedObjective, Head, ModelObjective, Objective
from .scale_judging import ValidationScore, run_trial
from .scale_sites import scale_layers

LEARNING_RATES = {"projected": 1e-2, "paper": 1e-3}
TRAINING_ROWS = 16384  # that the projected method reads; more add little to its gain
STEPS_PER_EPOCH = 16  # of that method, when only the classifier's input is scaled
PENALTY = 10_000.0
TEMPERATURE_LEARNING_RATE = 0.05
MAX_LOG_TEMPERATURE = math.log(16)


@dataclass(frozen=True)
class ScaleReport:
    """What a fit came to, on the validation data.

    Attributes:
        before: With uniform vectors.
        after: With the vectors that were stored.
        epoch: The epoch that those are from, or 0 if they are the uniform ones.
        fitted: With the best vectors of the fit, whether or not they were kept.
        is_clear_gain: Whether those beat uniform scaling by more than chance.
    """

    before: ValidationScore
    after: ValidationScore
    epoch: int
    vectors: Mapping[str, Tensor]
    fitted: ValidationScore
    is_clear_gain: bool

    def __str__(self) -> str:
        verdict = "were kept" if self.epoch else "brought no clear gain, and were not kept"
        if self.epoch and not self.is_clear_gain:
            verdict = "brought no clear gain, and were kept on request"
        before, fitted = self.before, self.fitted
        return (
            f"The fitted scale vectors {verdict}. On validation they took accuracy from {before.accuracy:.2%} to "
            f"{fitted.accuracy:.2%}, and log-loss from {before.loss:.4f} to {fitted.loss:.4f} "
            f"({before.calibrated_loss:.4f} to {fitted.calibrated_loss:.4f} after temperature scaling)."
        )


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
    max_rows: int | None = None,
    before_calibration: bool = False,
    keep_scale_vectors: bool = False,
    progress: bool = False,
) -> ScaleReport:
    """Fit one vector per site, with all weights frozen, and store them in `model` for use at inference.

    The vectors are fitted on `train_loader`. An epoch counts only if it lowers the loss on `validation_loader` by
    more than chance, and more than a temperature would, and costs no accuracy there. The most accurate of those is
    kept, or else the uniform vectors. Earlier vectors at these sites are replaced.

    Args:
        model: Any classifier or language model. An unpatched one gains layers that only hold the vectors.
        sites: Names or globs. By default, the classifier's input.
        max_scale: Each vector has mean 1 and entries from 0 to this bound.
        method: "projected" projects onto the constraints after every Adam step, and fits a temperature alongside,
            so that the vector is not spent on making the model surer of its training data. "paper" centres the vector
            and penalises entries out of bounds (eq. 2 and 3); what it stores is projected too.
        learning_rate: Adam's. By default 0.01 for "projected" and 0.001 for "paper".
        max_rows: The most training rows to read, spread over the loader. By default 16,384 for "projected", and all
            of them for "paper".
        before_calibration: Whether `calibrate` will follow. The loss may then rise until it has.
        keep_scale_vectors: Keep the most accurate epoch's vectors even if they bring no clear gain.
        progress: Show progress bars.
    """
    check_choice("method", method, tuple(LEARNING_RATES))
    if not 1 <= max_scale < math.inf:
        raise DropAutError(f"max_scale={max_scale}: a vector with mean 1 needs a finite bound of 1 or more.")
    if epochs < 1:
        raise DropAutError(f"epochs={epochs}: use 1 or more.")
    check_count("max_rows", max_rows)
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
    bar = partial(tqdm, leave=False, delay=2) if progress else partial(tqdm, disable=True)
    validation_batches = partial(bar, validation_loader, "Reading validation rows")
    max_rows = max_rows or (None if method == "paper" else TRAINING_ROWS)

    def training_batches() -> Iterable[Any]:
        stage = "Reading training rows"
        if max_rows is None:
            return bar(train_loader, stage)
        return sample_batches(train_loader, max_rows, stage if progress else None)

    with eval_mode(model), _frozen(model), uniform_scaling(layers.values()), torch.enable_grad():
        train: Objective = ModelObjective(model, list(layers.values()), training_batches)
        validation: Objective = ModelObjective(model, list(layers.values()), validation_batches)
        if head := Head.after(list(layers.values()), model, example):
            steps = None if method == "paper" else STEPS_PER_EPOCH
            train = CachedObjective(model, head, training_batches(), steps)
            validation = CachedObjective(model, head, validation_batches())
        uniform = [torch.ones_like(layer.scale) for layer in layers.values()]
        descent = _Descent(uniform, method, max_scale, learning_rate or LEARNING_RATES[method])
        trials = []
        for epoch in bar(range(1, epochs + 1), "Fitting scale vectors"):
            for batch in train.batches(for_training=True):
                descent.step(*train.predict(batch, descent.vectors()))
            vectors = [project(vector, max_scale) for vector in descent.vectors()]
            trial = run_trial(validation, vectors)
            is_clear_gain = trial.is_clear_gain(before_calibration=before_calibration)
            stored = {name: vector.cpu() for name, vector in zip(layers, vectors, strict=True)}
            trials.append(ScaleReport(trial.uniform, trial.fitted, epoch, stored, trial.fitted, is_clear_gain))
    report = max(trials, key=lambda fit: (fit.is_clear_gain, fit.fitted.accuracy, -fit.fitted.calibrated_loss))
    if not (report.is_clear_gain or keep_scale_vectors):
        ones = {name: torch.ones_like(vector) for name, vector in report.vectors.items()}
        report = replace(report, after=report.before, epoch=0, vectors=ones)
    for name, layer in layers.items():
        layer.set_scale(report.vectors[name])
    refresh_guards(model)
    return report


class _Descent:
    """Adam on the vectors. The "projected" method also moves a temperature, which serves the training loss alone."""

    def __init__(self, start: Sequence[Tensor], method: str, max_scale: float, learning_rate: float) -> None:
        self._is_paper = method == "paper"
        self._max_scale = max_scale
        self._free = [vector.clone().requires_grad_() for vector in start]
        self._log_temperature = start[0].new_zeros(1, requires_grad=not self._is_paper)
        groups: list[dict[str, Any]] = [
            {"params": self._free},
            {"params": [self._log_temperature], "lr": TEMPERATURE_LEARNING_RATE},
        ]
        self._optimizer = torch.optim.Adam(groups, lr=learning_rate)

    def vectors(self) -> list[Tensor]:
        return [e - e.mean() + 1 for e in self._free] if self._is_paper else self._free  # eq. 2

    def step(self, logits: Tensor, labels: Tensor) -> None:
        if not len(labels):
            return
        loss = cross_entropy(logits / self._log_temperature.exp().to(logits.device), labels)
        if self._is_paper:
            excess = sum(((s - self._max_scale).relu() + (-s).relu()).sum() for s in self.vectors())
            loss = loss + PENALTY * excess  # eq. 3
        self._optimizer.zero_grad()
        loss.backward()
        for tensor in (*self._free, self._log_temperature):
            if tensor.grad is not None:
                tensor.grad.nan_to_num_(0.0, 0.0, 0.0)
        for vector in self._free:
            if vector.grad is not None:
                vector.grad -= vector.grad.mean()  # Adam would scale up a part that the constraint then removes
        self._optimizer.step()
        if not self._is_paper:
            self._log_temperature.data.clamp_(-MAX_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE)
            for vector in self._free:
                vector.data = project(vector, self._max_scale)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    with ExitStack() as restore:
        for parameter in model.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        yield


@contextmanager
def uniform_scaling(layers: Iterable[AutoDropout]) -> Iterator[None]:
    """A context in which these layers have no scale vectors."""
    with ExitStack() as restore:
        for layer in layers:
            restore.callback(layer.set_scale, layer.scale.clone() if layer.scaled else None)
            layer.set_scale(None)
        yield


def project(vector: Tensor, max_scale: float) -> Tensor:
    """The nearest vector that has mean 1 and every entry from 0 to `max_scale`, exactly.

    It is `clamp(vector - shift, 0, max_scale)` for the one shift that gives mean 1. The sum of that is piecewise
    linear in the shift, with a kink wherever an entry leaves `max_scale` or reaches 0, so a sort finds the piece.
    """
    values = vector.detach().to(torch.float32 if vector.is_mps else torch.float64)
    count = len(values)
    kinks, order = torch.cat([values - max_scale, values]).sort(stable=True)
    free = torch.where(order < count, 1, -1).cumsum(0)  # entries strictly inside the bounds after each kink
    sums = count * max_scale - torch.cat([kinks.new_zeros(1), (free[:-1] * kinks.diff()).cumsum(0)])
    piece = (sums >= count).sum(0, keepdim=True) - 1  # an index with no axis would wait for the device
    shift = kinks[piece] + (sums[piece] - count) / free[piece].clamp_min(1)
    return (values - shift).clamp(0, max_scale).to(vector)

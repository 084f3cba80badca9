"""The scores of a finished model. Nothing is chosen from those on the test set."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import set_seed
from torch import Tensor, nn

from hf_dropaut.batches import held_out_pass
from hf_dropaut.inference import drop_rates
from hf_dropaut.inference.conformal import thresholds
from hf_dropaut.inference.objectives import Head
from hf_dropaut.inference.scale import uniform_scaling
from hf_dropaut.layers import named_layers
from hf_dropaut.skipping import all_tokens, scorers_of

from ..data.batching import Batch, load_batches, ordered_batches, spread_batch
from ..data.splits import stratified_order
from ..reporting.plots import RELIABILITY_BINS
from ..tasks import regression
from .finish import PROBE_EXAMPLES, calibrate_on_validation, rows_trained
from .metrics import gather_rows, measure, my_share
from .settings import TrainSettings
from .setup import Data

MC_EXAMPLES = 2000  # Monte Carlo is scored on at most this many test examples
LEAST_MC_EXAMPLES = 500
TRAINED_PER_MC_EXAMPLE = 50  # between those bounds, 8 samples cost a twentieth of training
CONFUSIONS = 5
PROBE_SAMPLES = 8
_TEST = "Scoring the test set"


def final_scores(model: nn.Module, data: Data, in_train: np.ndarray, settings: TrainSettings) -> dict[str, Any]:
    """Score the finished model. `in_train` says of each test row whether the model was trained on a copy of it."""
    task = data.task
    size = settings.eval_batch_size

    def unseen(rows: np.ndarray) -> dict[str, float]:
        return {"examples": int((~in_train).sum()), **({} if in_train.all() else task.summarise(rows[~in_train]))}

    validation_rows = measure(model, data.validation, size, task, stage="Scoring the validation set")
    results: dict[str, Any] = {f"validation_{name}": value for name, value in task.summarise(validation_rows).items()}
    rows, uniform_rows, inference = _ways_of_predicting(model, data, settings)
    results |= {f"test_{name}": value for name, value in task.summarise(rows).items()}
    results["test_uniform"] = task.summarise(uniform_rows)
    if in_train.any():
        results["test_unseen"] = unseen(rows)
    if (scorers := scorers_of(model)) is not None and scorers.skips:
        with all_tokens(model):
            stock_rows = measure(model, data.test, size, task, stage=f"{_TEST} with no token skipped")
        results["test_all_tokens"] = task.summarise(stock_rows)
        if in_train.any():
            results["test_unseen_all_tokens"] = unseen(stock_rows)
    results["drop_rates"] = drop_rates(model, spread_batch(data.validation, min(PROBE_EXAMPLES, size)))
    results["conformal"] = _describe_errors(model, data, validation_rows, size)
    if not task.has_classes:
        return results

    predicted, true, confidences = rows[:, :3].T  # as `Classification.measure` has them
    results["reliability"] = reliability(confidences, predicted == true)
    results["confusions"] = confusions(true.astype(int), predicted.astype(int), data.classes)
    return results | {"inference": inference}


def _ways_of_predicting(
    model: nn.Module, data: Data, settings: TrainSettings
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The test rows' figures with scale vectors and without, and both scores beside Monte Carlo's on the same rows."""
    task = data.task
    size = settings.eval_batch_size
    samples = settings.mc_samples if task.has_classes else 0
    scaled = [layer for layer in named_layers(model).values() if layer.scaled and task.has_classes]
    with held_out_pass(model):
        head = Head.after(scaled, model, spread_batch(data.validation, 2)) if scaled else None
    vector = scaled[0].scale.clone() if head else None
    if head is None:
        rows = uniform_rows = measure(model, data.test, size, task, stage=_TEST)
    compared = np.arange(len(data.test.labels))
    mc_examples = min(max(rows_trained(data, settings) // TRAINED_PER_MC_EXAMPLE, LEAST_MC_EXAMPLES), MC_EXAMPLES)
    if samples and len(compared) > mc_examples:
        compared = stratified_order(data.test.labels, np.random.default_rng(settings.seed))[:mc_examples]
    inference: dict[str, Any] = {"examples": len(compared), "samples": samples}

    with uniform_scaling(scaled), _head_restored(model, len(data.classes)):
        if scaled and settings.calibrates:  # the vectors' temperature would be unfair to the model without them
            calibrate_on_validation(model, data, size, settings.seed)
        if head is not None and vector is not None:
            batches = my_share(ordered_batches(data.test, size))
            both = (_with_and_without(vector, head, data, batch) for batch in load_batches(data.test, batches))
            rows, uniform_rows = gather_rows(model, both, batches, _TEST).swapaxes(0, 1)
        elif scaled:
            uniform_rows = measure(model, data.test, size, task, stage=f"{_TEST} without scale vectors")
        if samples:
            set_seed(settings.seed + PartialState().process_index)
            sampled = measure(model, data.test, size, task, indices=compared, samples=samples, stage="Monte Carlo")
            inference["monte_carlo"] = task.summarise(sampled)
    if task.has_classes:
        inference |= {"uniform": task.summarise(uniform_rows[compared]), "non_uniform": task.summarise(rows[compared])}
    return rows, uniform_rows, inference


def _with_and_without(vector: Tensor, head: Head, data: Data, batch: Batch) -> Tensor:
    """(rows, 2, figures) from one run of the model without its vector. `head` has the weights that go with it."""
    _, features, _ = head.read(batch)
    both = (head.classify(features * vector), head.classifier(features.to(head.classifier.weight.dtype)))
    figures = [data.task.measure(nn.Identity(), {"input": logits, "labels": batch["labels"]}, 0) for logits in both]
    return torch.stack(figures, 1)


@contextmanager
def _head_restored(model: nn.Module, classes: int) -> Iterator[None]:
    """Undo any change to a layer that could give the logits."""
    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features in (1, classes)]
    saved = [(parameter, parameter.detach().clone()) for head in heads for parameter in head.parameters(recurse=False)]
    try:
        yield
    finally:
        for parameter, values in saved:
            parameter.data.copy_(values)


def _describe_errors(model: nn.Module, data: Data, rows: np.ndarray, batch_size: int) -> dict[str, Any] | None:
    """What `predict --coverage` and `--samples` need of the validation `rows`: some scores, and no text."""
    if not data.task.has_coverage:
        return None
    described: dict[str, Any] = {"rows": len(rows), "thresholds": thresholds(data.task.misses(rows))}
    if data.task is regression.TASK:
        count = len(data.validation.labels)
        probe = np.linspace(0, count - 1, min(count, PROBE_EXAMPLES)).astype(int)
        batches = load_batches(data.validation, ordered_batches(data.validation, batch_size, probe))
        variances = [regression.sampled_variances(model, batch, PROBE_SAMPLES) for batch in batches]
        described["sample_variance"] = float(torch.cat(variances).mean())
    return described


def reliability(confidences: np.ndarray, is_correct: np.ndarray) -> list[dict[str, float]]:
    """For each range of confidence that occurs: how many predictions lie in it, and how often they are right."""
    confidences = np.nan_to_num(confidences)
    bins = np.minimum((confidences * RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
    return [
        {
            "confidence": float(confidences[bins == index].mean()),
            "accuracy": float(is_correct[bins == index].mean()),
            "examples": int((bins == index).sum()),
        }
        for index in np.unique(bins)
    ]


def confusions(true: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    """The commonest mistakes, each with its share of the true class's examples."""
    is_wrong = true != predicted
    mistakes = Counter(sorted(zip(true[is_wrong].tolist(), predicted[is_wrong].tolist(), strict=True)))
    sizes = np.bincount(true)
    return [
        {"true": classes[right], "predicted": classes[wrong], "examples": count, "share": count / int(sizes[right])}
        for (right, wrong), count in mistakes.most_common(CONFUSIONS)
    ]

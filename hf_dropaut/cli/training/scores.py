"""The one look at the test set. Nothing is chosen from these figures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from accelerate.utils import set_seed
from torch import nn

from accelerate import PartialState
from hf_dropaut.inference import drop_rates
from hf_dropaut.inference.scale import uniform_scaling
from hf_dropaut.layers import named_layers

from ..data.batching import spread_batch
from ..data.splits import stratified_order
from ..reporting.plots import RELIABILITY_BINS
from .finish import PROBE_EXAMPLES, calibrate_on_validation
from .metrics import measure
from .setup import Data
from .uncertainty import describe_errors

MC_EXAMPLES = 2000  # the comparison of inference methods uses at most this many test examples
CONFUSIONS = 5


def final_scores(
    model: nn.Module,
    data: Data,
    in_train: np.ndarray,
    batch_size: int,
    mc_samples: int,
    seed: int,
    *,
    is_calibrated: bool,
) -> dict[str, Any]:
    """Score the finished model. `in_train` says of each test row whether the model was trained on a copy of it."""
    task = data.task
    validation_rows = measure(model, data.validation, batch_size, task)
    validation = task.summarise(validation_rows)
    rows = measure(model, data.test, batch_size, task)
    test = task.summarise(rows)

    results: dict[str, Any] = {f"validation_{name}": value for name, value in validation.items()}
    results |= {f"test_{name}": value for name, value in test.items()}
    if in_train.any():
        unseen = {} if in_train.all() else task.summarise(rows[~in_train])
        results["test_unseen"] = {"examples": int((~in_train).sum()), **unseen}
    results["drop_rates"] = drop_rates(model, spread_batch(data.validation, min(PROBE_EXAMPLES, batch_size)))
    results["conformal"] = describe_errors(model, data, validation_rows, batch_size)
    if not task.has_classes:
        return results | {"test_uniform": test}

    predicted, true, confidences = rows[:, :3].T  # as `Classification.measure` has them
    results["reliability"] = reliability(confidences, predicted == true)
    results["confusions"] = confusions(true.astype(int), predicted.astype(int), data.classes)
    return results | _ways_of_predicting(model, data, test, batch_size, mc_samples, seed, is_calibrated=is_calibrated)


def _ways_of_predicting(
    model: nn.Module,
    data: Data,
    test: dict[str, float],
    batch_size: int,
    mc_samples: int,
    seed: int,
    *,
    is_calibrated: bool,
) -> dict[str, Any]:
    """The model, whose scores are `test`, beside itself without scale vectors, and by Monte Carlo."""

    def score(indices: np.ndarray | None, samples: int = 0) -> dict[str, float]:
        return data.task.summarise(measure(model, data.test, batch_size, data.task, indices=indices, samples=samples))

    is_scaled = any(layer.scaled for layer in named_layers(model).values())
    count = len(data.test.labels)
    sample = None
    if mc_samples and count > MC_EXAMPLES:
        count = MC_EXAMPLES
        sample = stratified_order(data.test.labels, np.random.default_rng(seed))[:count]
    scaled = test if sample is None else score(sample)
    inference = {"examples": count, "samples": mc_samples, "uniform": scaled, "non_uniform": scaled}
    uniform = test
    with uniform_scaling(model), _head_restored(model, len(data.classes)):
        if is_scaled:
            if is_calibrated:  # the vectors' temperature would be unfair to the model without them
                calibrate_on_validation(model, data, batch_size, seed)
            uniform = score(None)
            inference["uniform"] = uniform if sample is None else score(sample)
        if mc_samples:
            set_seed(seed + PartialState().process_index)
            inference["monte_carlo"] = score(sample, mc_samples)
    return {"test_uniform": uniform, "inference": inference}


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

"""Scoring a model on a split, in one process or several."""

from typing import Any

import datasets
import evaluate
import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from sklearn.metrics import accuracy_score, f1_score
from torch import Tensor, nn

from ..batches import class_scores, eval_mode, logits_of, run
from ..data.batching import Batch, Examples, load_batches, ordered_batches
from ..inference import mc_predict

CALIBRATION_BINS = 15
_COLUMNS = {"predictions": "int32", "references": "int32", "confidences": "float64", "losses": "float64"}


class Classification(evaluate.Metric):
    """Defined here because `evaluate.load` needs the Hub."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Accuracy, macro-F1, log-loss and expected calibration error.",
            citation="",
            features=datasets.Features({name: datasets.Value(dtype) for name, dtype in _COLUMNS.items()}),
        )

    def _compute(self, predictions: Any, references: Any, confidences: Any, losses: Any) -> dict[str, float]:
        confidences, correct = np.asarray(confidences), np.equal(predictions, references)
        bins = np.minimum((np.nan_to_num(confidences) * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        return {
            "accuracy": float(accuracy_score(references, predictions)),
            "f1": float(f1_score(references, predictions, average="macro", zero_division=0)),
            "log_loss": float(np.mean(losses)),
            "calibration_error": float(np.abs(np.bincount(bins, confidences - correct)).sum() / len(correct)),
        }


def score(
    model: nn.Module,
    examples: Examples,
    batch_size: int,
    *,
    indices: np.ndarray | None = None,
    samples: int = 0,
    workers: int = 0,
) -> dict[str, float]:
    """The metrics on `examples`, or on those at `indices`; by Monte Carlo if `samples` is given.

    Processes share out the batches that one process would run, so no example is padded in or counted twice.
    """
    state = PartialState()
    batches = ordered_batches(examples, batch_size, indices)[state.process_index :: state.num_processes]
    rows = []
    with torch.no_grad(), eval_mode(model):
        for batch in load_batches(examples, batches, workers=workers):
            log_p = _log_probabilities(model, batch, samples).cpu().double()
            best, labels = log_p.max(-1), batch["labels"]
            columns = (best.indices, labels, best.values.exp(), -log_p.gather(1, labels[:, None])[:, 0])
            rows += torch.stack(columns, 1).tolist()
    table = np.array(gather_object(rows))
    metric = Classification(keep_in_memory=True, seed=0)
    return metric.compute(**{name: table[:, i].astype(dtype) for i, (name, dtype) in enumerate(_COLUMNS.items())})


def _log_probabilities(model: nn.Module, batch: Batch, samples: int) -> Tensor:
    if samples:
        return mc_predict(model, batch, samples=samples).probabilities.clamp_min(1e-30).log()
    return class_scores(logits_of(run(model, batch)[0])).log_softmax(-1)

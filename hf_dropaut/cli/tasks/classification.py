"""One class for each text, pair of texts or image."""

import math
from collections.abc import Mapping
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
from sklearn.metrics import accuracy_score, f1_score
from torch import Tensor, nn

from hf_dropaut.batches import class_scores, logits_of, run
from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import mc_predict

from ..data.batching import Batch
from ..data.conll import are_entity_tags
from ..data.files import Table
from ..data.labels import is_fraction, plain, read_labels, spellings
from ..data.processors import encode
from ..data.settings import DataSettings
from .base import Inputs, Metric, Predictions, Task, uncertainties

CALIBRATION_BINS = 15
_COLUMNS = {"predictions": "int32", "references": "int32", "confidences": "float64", "losses": "float64"}
_METRICS = {
    "accuracy": Metric("Accuracy", ".2%", higher_is_better=True),
    "f1": Metric("Macro-F1", higher_is_better=True),
    "log_loss": Metric("Log-loss"),
    "calibration_error": Metric("Calibration error"),
}


class ClassificationMetrics(evaluate.Metric):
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


class Classification(Task):
    name, noun, verb = "classification", "classifier", "classify"
    problem_type = "single_label_classification"
    metrics = _METRICS
    has_classes = True
    has_coverage = True

    def check_inferred(self, table: Table, settings: DataSettings) -> None:
        column = self.reader.columns(table, settings).label
        if isinstance(table.rows.features[column], datasets.ClassLabel):
            return
        labels = read_labels(table, column)
        for name in filter(is_fraction, labels.names):
            raise DropAutError(
                f"{labels.first_row(name)}: the label {name[:40]} is not a whole number. "
                "Correct it, or say what the labels are with --task regression or --task classification."
            )
        first_spelled: dict[str, str] = {}
        for name in spellings(labels.names).values():
            if (other := first_spelled.setdefault(plain(name), name)) != name:
                raise DropAutError(
                    f"{labels.first_row(name)}: the labels {name[:40]} and {other[:40]} are one number. "
                    "Write it in one way, or keep them apart with --task classification."
                )
        labels = labels.merged()
        if (marker := labels.marker()) and labels.is_rare(marker):
            raise DropAutError(
                f"{labels.first_row(marker)}: the rare label {marker} may mark rows without a label. "
                "Delete those rows, or keep it as a class with --task classification."
            )
        if "O" in labels.names and are_entity_tags(labels.names):
            raise DropAutError(
                f"{table.origin}: column {column!r} holds tags of words. Save a word and its tag on each line of a "
                "text file, with a blank line after each sentence. Or pass --task classification to class each row."
            )

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        scores = _scores(model, batch)
        return nn.functional.cross_entropy(scores, batch["labels"].to(scores.device), label_smoothing=smoothing)

    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        if samples:
            log_p = mc_predict(model, batch, samples=samples).probabilities.clamp_min(1e-30).log().cpu().double()
        else:
            log_p = _scores(model, batch).log_softmax(-1).cpu().double()
        best, labels = log_p.max(-1), batch["labels"]
        return torch.stack((best.indices, labels, best.values.exp(), -log_p.gather(1, labels[:, None])[:, 0]), 1)

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        columns = {name: rows[:, index].astype(dtype) for index, (name, dtype) in enumerate(_COLUMNS.items())}
        return ClassificationMetrics(keep_in_memory=True, seed=0).compute(**columns)

    def predict(self, model: Any, processor: Any, inputs: Inputs, samples: int | None, mean: str) -> Predictions:
        batch = encode(model.config, processor, inputs)
        probabilities = _scores(model, batch).detach().softmax(-1)
        extra = uncertainties(model, batch, samples, mean)
        for row, values in enumerate(probabilities.tolist()):
            by_label = {model.config.id2label.get(index, str(index)): value for index, value in enumerate(values)}
            label = max(by_label, key=by_label.__getitem__)
            figures = {key: float(value[row]) for key, value in extra.items()}
            yield {"label": label, "score": by_label[label], **figures, "probabilities": by_label}

    def misses(self, rows: np.ndarray) -> np.ndarray:
        """The log-loss, or 0 for a right prediction, so that no set is empty."""
        predicted, true, _, losses = rows.T
        return np.where(predicted == true, 0.0, losses)

    def covering(self, prediction: Mapping[str, Any], threshold: float) -> dict[str, Any]:
        probabilities = prediction["probabilities"]
        best, *others = sorted(probabilities, key=probabilities.get, reverse=True)
        return {"label_set": [best, *(name for name in others if probabilities[name] >= math.exp(-threshold))]}


def _scores(model: nn.Module, batch: Any) -> Tensor:
    return class_scores(logits_of(run(model, batch)[0]))


TASK = Classification()

"""One number for each text, pair of texts or image.

The model trains on standardised targets, so that prices and probabilities need the same learning rate. The mean and
the deviation are folded into its last layer at the end. Until then its config holds them.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from hf_dropaut.batches import logits_of, run, unwrap
from hf_dropaut.errors import DropAutError
from hf_dropaut.inference.conformal import NORMAL_REACH, calibrated_deviation
from hf_dropaut.inference.monte_carlo import NoDropoutError, sampled_logits

from ..data.batching import Batch
from ..data.cells import as_number, is_blank
from ..data.columns import Columns, repeats, sample_of
from ..data.files import Table
from ..data.headers import NUMBER
from ..data.processors import encode
from ..data.settings import DataSettings
from ..data.splits import Reader, Splits
from .base import Inputs, Metric, Predictions, Task


class _Numbers(Reader):
    def classes(self, table: Table, columns: Columns) -> list[str]:
        return []

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        targets = np.empty(len(table.rows), np.float32)
        for row, value in enumerate(table.values(columns.label)):
            with table.blaming(row):
                targets[row] = as_number(value)
        others = targets[:-1].astype(np.float64)
        if len(others) > 2 and abs(targets[-1]) > 2 * np.abs(others).max() and np.isclose(targets[-1], others.sum()):
            raise DropAutError(f"{table.where(len(others))}: this is the sum of the other rows. Delete the total.")
        return targets


class Regression(Task):
    name, noun, verb, reader = "regression", "regression model", "score", _Numbers()
    problem_type = "regression"
    loss_metric = "mse"
    names_outputs = False
    has_coverage = True
    metrics = {
        "rmse": Metric("RMSE", ".4g"),
        "mae": Metric("MAE", ".4g"),
        "pearson": Metric("Pearson", higher_is_better=True),
        "spearman": Metric("Spearman", higher_is_better=True),
        "mse": Metric("MSE", ".4g"),
    }

    def suits(self, table: Table, settings: DataSettings) -> bool:
        """Whole numbers may be classes, and one fraction among them may be a slip. So may a word among numbers."""
        cells = [cell for cell in sample_of(table)[self.reader.columns(table, settings).label] if not is_blank(cell)]
        numbers = []
        for cell in cells:
            with suppress(DropAutError):
                numbers.append(as_number(cell))
        fractions = sum(number % 1 != 0 for number in numbers)
        return len(set(numbers)) > 2 and len(numbers) > len(cells) / 4 and fractions > max(1, len(numbers) / 10)

    def check_inferred(self, table: Table, settings: DataSettings) -> None:
        """A few values, one of them in two spellings, may be the numbers of sections or of versions."""
        column = self.reader.columns(table, settings).label
        if not repeats(sample_of(table)[column]):
            return
        spellings: dict[float, str] = {}
        for row, cell in enumerate(table.values(column)):
            text = str(cell).strip().replace(",", ".")
            if "." not in text or not NUMBER.fullmatch(text):
                continue
            with table.blaming(row):
                other = spellings.setdefault(as_number(cell), text)
            if other != text:
                raise DropAutError(
                    f"{table.where(row)}: the labels {text[:40]} and {other[:40]} are two classes, but one number. "
                    "Say which is meant with --task classification or --task regression."
                )

    def configure(self, config: Any, splits: Splits) -> None:
        if not self.recognises(config):  # a head that has been trained already has its scale
            targets = splits.train.labels.astype(np.float64)
            config.target_scale = [float(targets.mean()), float(targets.std()) or 1.0]
        super().configure(config, replace(splits, classes=["value"]))

    def target_of(self, batch: Batch, classes: Sequence[str], processor: Any) -> str:
        return f"{float(batch['labels'][0]):g}"

    def in_label_units(self, model: nn.Module, outputs: Tensor) -> Tensor:
        return _values(model, outputs)[:, None]

    @torch.no_grad()
    def finish(self, model: Any) -> None:
        head = _head(model)
        mean, deviation = _scale(model)
        head.weight.mul_(deviation)
        if head.bias is not None:
            head.bias.mul_(deviation).add_(mean)
        vars(model.config).pop("target_scale", None)

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        values = _predicted(model, batch)
        return ((values - batch["labels"].to(values.device)) / _scale(model)[1]).square().mean()

    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        return torch.stack([_predicted(model, batch).cpu(), batch["labels"]], 1).double()

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        errors = rows[:, 0] - rows[:, 1]
        with warnings.catch_warnings(action="ignore"):  # a constant has no correlation, which counts as 0
            pearson = np.nan_to_num(np.corrcoef(rows.T)[0, 1])
            spearman = np.nan_to_num(np.corrcoef(stats.rankdata(rows, axis=0).T)[0, 1])
        mse = float(np.mean(errors**2))
        return {
            "rmse": mse**0.5,
            "mae": float(np.abs(errors).mean()),
            "pearson": float(pearson),
            "spearman": float(spearman),
            "mse": mse,
        }

    def predict(self, model: Any, processor: Any, inputs: Inputs, samples: int | None, mean: str) -> Predictions:
        batch = encode(model.config, processor, inputs)
        values = _predicted(model, batch).tolist()
        if samples is None:
            yield from ({"value": value} for value in values)
            return
        for value, variance in zip(values, sampled_variances(model, batch, samples).tolist(), strict=True):
            yield {"value": value, "standard_deviation": math.sqrt(variance)}

    def misses(self, rows: np.ndarray) -> np.ndarray:
        return np.abs(rows[:, 0] - rows[:, 1])

    def covering(self, prediction: Mapping[str, Any], threshold: float) -> dict[str, Any]:
        return {"lower_bound": prediction["value"] - threshold, "upper_bound": prediction["value"] + threshold}

    def usage(self, is_image: bool, pairs: bool, config: Any = None) -> str:
        return super().usage(is_image, pairs) + ', function_to_apply="none"'


@torch.no_grad()
def sampled_variances(model: nn.Module, batch: Any, samples: int) -> Tensor:
    """How much each row's prediction varies under dropout. Without dropout it is 0, and that is no fault here."""
    with warnings.catch_warnings(action="ignore"), _head(model).register_forward_hook(_in_full_precision, prepend=True):
        try:
            sampled = torch.stack([_values(model, logits) for logits in sampled_logits(model, batch, samples)])
        except NoDropoutError:
            sampled = _predicted(model, batch)[None]
    return sampled.var(0, correction=int(len(sampled) > 1))


def deviation_of(spread: float, results: Mapping[str, Any]) -> float:
    """The `spread` of a row's samples as a standard deviation of its error, by the `results` of the model's run."""
    saved = results.get("conformal") or {}
    if "0.95" not in saved.get("thresholds", {}):
        return math.hypot(spread, results["validation_rmse"])
    return calibrated_deviation(spread**2, saved["sample_variance"], saved["thresholds"]["0.95"] / NORMAL_REACH)


def _head(model: nn.Module) -> nn.Linear:
    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == 1]
    if not heads:
        raise DropAutError("This model does not end in a linear layer, which regression needs. Choose another.")
    return heads[-1]


def _scale(model: nn.Module) -> tuple[float, float]:
    """A last layer without a bias, such as GPT-2's, could not take the mean in."""
    inner: Any = unwrap(model)
    if not hasattr(inner.config, "target_scale"):
        return 0.0, 1.0
    mean, deviation = inner.config.target_scale
    return (0.0, math.hypot(mean, deviation)) if _head(inner).bias is None else (mean, deviation)


def _in_full_precision(head: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """In bf16, the numbers near 250,000 are 1,024 apart."""
    with torch.autocast(output.device.type, enabled=False):
        bias = None if head.bias is None else head.bias.float()
        return nn.functional.linear(inputs[0].float(), head.weight.float(), bias)


def _values(model: nn.Module, logits: Tensor) -> Tensor:
    mean, deviation = _scale(model)
    return logits[:, 0].float() * deviation + mean


def _predicted(model: nn.Module, batch: Any) -> Tensor:
    with _head(model).register_forward_hook(_in_full_precision, prepend=True):
        return _values(model, logits_of(run(model, batch)[0]))


TASK = Regression()

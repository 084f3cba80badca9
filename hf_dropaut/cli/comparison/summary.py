"""From runs to one row for each method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from ..tasks import Task, classification
from .methods import members, parse
from .table import Runs

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """A mean of paired differences, and the half-width of its Student interval (None for a single pair)."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, differences: Sequence[float]) -> "Difference":
        count = len(differences)
        if count < 2:
            return cls(fmean(differences), None)
        quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1))
        return cls(fmean(differences), quantile * stdev(differences) / math.sqrt(count))


@dataclass(frozen=True)
class Row:
    """Test figures at the best epoch, as means over the seeds.

    `scores` has each seed's value of the task's headline metric, and `last_scores` the same at the last epoch, where
    that is known. `compute` is `seconds` as a share of the baseline's.
    """

    method: str
    scores: list[float]
    score: float
    deviation: float | None
    difference: Difference
    last_scores: list[float]
    log_loss: float
    calibration_error: float | None
    drop_rate: float
    seconds: float
    cpu_seconds: float
    compute: float

    @property
    def accuracies(self) -> list[float]:
        return self.scores

    @property
    def accuracy(self) -> float:
        return self.score


def outcome(runs: Runs, method: str, seed: int, task: Task = classification.TASK) -> dict[str, Any]:
    """One seed's test figures. A search chooses its member on validation data, and anew for the last epoch."""
    training, inference = parse(method)
    found = [runs[name, seed] | runs[name, seed]["scores"][inference] for name in members(training)]
    best = max(found, key=lambda run: task.merit(run["validation"]))
    figures = best["test"] | {"drop_rate": best["drop_rate"]}
    if all(run.get("last_test") for run in found):
        figures["last"] = max(found, key=lambda run: task.merit(run["last_validation"]))["last_test"][task.headline]
    return figures | {name: sum(run.get(name, 0.0) for run in found) for name in ("seconds", "cpu_seconds")}


def summarise(
    runs: Runs, methods: Sequence[str], seeds: Sequence[int], baseline: str, task: Task = classification.TASK
) -> list[Row]:
    reference, rows = [outcome(runs, baseline, seed, task) for seed in seeds], []
    for method in methods:
        outcomes = [outcome(runs, method, seed, task) for seed in seeds]
        means = {name: fmean(one[name] for one in outcomes) for name in set.intersection(*map(set, outcomes))}
        scores = [one[task.headline] for one in outcomes]
        differences = [ours - theirs[task.headline] for ours, theirs in zip(scores, reference, strict=True)]
        rows.append(
            Row(
                method=method,
                scores=scores,
                score=means[task.headline],
                deviation=stdev(scores) if len(seeds) > 1 else None,
                difference=Difference.of(differences),
                last_scores=[one["last"] for one in outcomes] if "last" in means else [],
                log_loss=means[task.loss_metric],
                calibration_error=means.get("calibration_error"),
                compute=means["seconds"] / fmean(one["seconds"] for one in reference),
                **{name: means[name] for name in ("drop_rate", "seconds", "cpu_seconds")},
            )
        )
    return rows

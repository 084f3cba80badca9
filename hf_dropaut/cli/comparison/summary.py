"""From runs to one row for each method, and to the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from hf_dropaut.comparison import Change, Difference, Estimate, Verdict
from hf_dropaut.comparison.metrics import LOG_LOSS

from ..tasks import Task
from .methods import DEFAULT, members, parse
from .table import Runs


@dataclass(frozen=True)
class MethodSummary:
    """Test figures at the best epoch, as means over the seeds."""

    method: str
    scores: list[float]  # each seed's value of the task's headline metric
    score: float
    deviation: float | None
    difference: Difference
    last_scores: list[float]  # `scores` at the last epoch, where that is known
    log_loss: float
    calibration_error: float | None
    drop_rate: float
    seconds: float
    cpu_seconds: float
    compute: float  # `seconds` as a share of the baseline's


class _MethodRuns:
    """One method's runs. A search chooses its member for each seed on validation data, and pays for them all."""

    def __init__(self, runs: Runs, method: str, seeds: Sequence[int], task: Task) -> None:
        training, inference = parse(method)
        self.task = task
        self.by_seed: list[list[dict[str, Any]]] = [
            [runs[name, seed] | runs[name, seed]["scores"][inference] for name in members(training)] for seed in seeds
        ]
        self.chosen = self._choose("validation")

    def estimates(self, metric: str) -> list[Estimate]:
        return [
            Estimate(run["test"][metric], tuple(run.get("without_group", {}).get(metric, ()))) for run in self.chosen
        ]

    def mean(self, metric: str) -> float:
        return fmean(run["test"][metric] for run in self.chosen)

    def last_scores(self) -> list[float]:
        """Return the headline at the last epoch, for which a search chooses anew. Empty if a run lacks it."""
        if not all(run.get("last_test") for runs in self.by_seed for run in runs):
            return []
        return [run["last_test"][self.task.headline] for run in self._choose("last_validation")]

    def costs(self, name: str = "seconds") -> list[float]:
        return [sum(run.get(name, 0.0) for run in runs) for runs in self.by_seed]

    def _choose(self, split: str) -> list[dict[str, Any]]:
        return [max(runs, key=lambda run: self.task.merit(run[split])) for runs in self.by_seed]


def summarise(
    runs: Runs, methods: Sequence[str], seeds: Sequence[int], baseline: str, task: Task
) -> list[MethodSummary]:
    reference = _MethodRuns(runs, baseline, seeds, task)
    summaries = []
    for method in methods:
        own = _MethodRuns(runs, method, seeds, task)
        scores = [run["test"][task.headline] for run in own.chosen]
        has_calibration_error = all("calibration_error" in run["test"] for run in own.chosen)
        summary = MethodSummary(
            method=method,
            scores=scores,
            score=fmean(scores),
            deviation=stdev(scores) if len(seeds) > 1 else None,
            difference=Difference.between(reference.estimates(task.headline), own.estimates(task.headline)),
            last_scores=own.last_scores(),
            log_loss=own.mean(task.loss_metric),
            calibration_error=own.mean("calibration_error") if has_calibration_error else None,
            drop_rate=fmean(run["drop_rate"] for run in own.chosen),
            seconds=fmean(own.costs()),
            cpu_seconds=fmean(own.costs("cpu_seconds")),
            compute=fmean(own.costs()) / fmean(reference.costs()),
        )
        summaries.append(summary)
    return summaries


def verdict(
    runs: Runs, method: str, seeds: Sequence[int], baseline: str, task: Task, *, weighs_time: bool = False
) -> Verdict:
    """Judge `method` against `baseline`, as `hd.compare` does."""
    before = _MethodRuns(runs, baseline, seeds, task)
    after = _MethodRuns(runs, method, seeds, task)

    def change(metric: str, name: str) -> Change:
        is_greater_better = task.metrics[metric].higher_is_better
        return Change.of(name, before.estimates(metric), after.estimates(metric), greater_is_better=is_greater_better)

    # A perplexity and an RMSE are the loss in other units.
    has_own_loss = task.loss_metric == "log_loss" and task.metrics[task.headline].higher_is_better
    return Verdict(
        metric=change(task.headline, task.headline),
        log_loss=change(task.loss_metric, LOG_LOSS) if has_own_loss else None,
        seeds=tuple(seeds),
        time=Change.of_seconds(before.costs(), after.costs()),
        weighs_time=weighs_time,
        subject="Steering" if method == DEFAULT else method,
    )

"""From runs to one row for each method, and to the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from hf_dropaut.comparison import Change, Difference, Score, Verdict
from hf_dropaut.comparison.verdict import LOG_LOSS

from ..tasks import Task, classification
from .methods import DEFAULT, members, parse
from .table import Runs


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


def _chosen_run(runs: Runs, method: str, seed: int, task: Task) -> dict[str, Any]:
    return max(_member_runs(runs, method, seed), key=lambda run: task.merit(run["validation"]))


def _member_runs(runs: Runs, method: str, seed: int) -> list[dict[str, Any]]:
    training, inference = parse(method)
    return [runs[name, seed] | runs[name, seed]["scores"][inference] for name in members(training)]


def _scores(runs: Runs, method: str, seeds: Sequence[int], task: Task, metric: str) -> list[Score]:
    """A run of an earlier release has no scores by groups of rows."""
    chosen = (_chosen_run(runs, method, seed, task) for seed in seeds)
    return [Score(run["test"][metric], tuple(run.get("without_group", {}).get(metric, ()))) for run in chosen]


def outcome(runs: Runs, method: str, seed: int, task: Task = classification.TASK) -> dict[str, Any]:
    """One seed's test figures. A search chooses its member on validation data, and anew for the last epoch."""
    found = _member_runs(runs, method, seed)
    best = _chosen_run(runs, method, seed, task)
    figures = best["test"] | {"drop_rate": best["drop_rate"]}
    if all(run.get("last_test") for run in found):
        figures["last"] = max(found, key=lambda run: task.merit(run["last_validation"]))["last_test"][task.headline]
    return figures | {name: sum(run.get(name, 0.0) for run in found) for name in ("seconds", "cpu_seconds")}


def summarise(
    runs: Runs, methods: Sequence[str], seeds: Sequence[int], baseline: str, task: Task = classification.TASK
) -> list[Row]:
    reference = [outcome(runs, baseline, seed, task) for seed in seeds]
    before = _scores(runs, baseline, seeds, task, task.headline)
    rows = []
    for method in methods:
        outcomes = [outcome(runs, method, seed, task) for seed in seeds]
        means = {name: fmean(one[name] for one in outcomes) for name in set.intersection(*map(set, outcomes))}
        scores = [one[task.headline] for one in outcomes]
        rows.append(
            Row(
                method=method,
                scores=scores,
                score=means[task.headline],
                deviation=stdev(scores) if len(seeds) > 1 else None,
                difference=Difference.between(before, _scores(runs, method, seeds, task, task.headline)),
                last_scores=[one["last"] for one in outcomes] if "last" in means else [],
                log_loss=means[task.loss_metric],
                calibration_error=means.get("calibration_error"),
                compute=means["seconds"] / fmean(one["seconds"] for one in reference),
                **{name: means[name] for name in ("drop_rate", "seconds", "cpu_seconds")},
            )
        )
    return rows


def verdict(runs: Runs, method: str, seeds: Sequence[int], baseline: str, task: Task) -> Verdict:
    """`method` against `baseline`, as `hd.compare` says it."""

    def change(metric: str, name: str) -> Change:
        before, after = (_scores(runs, one, seeds, task, metric) for one in (baseline, method))
        return Change.of(name, before, after, greater_is_better=task.metrics[metric].higher_is_better)

    def seconds(one: str) -> float:
        return fmean(outcome(runs, one, seed, task)["seconds"] for seed in seeds)

    # A perplexity and an RMSE are the loss in other units.
    has_own_loss = task.loss_metric == "log_loss" and task.metrics[task.headline].higher_is_better
    return Verdict(
        metric=change(task.headline, task.headline),
        log_loss=change(task.loss_metric, LOG_LOSS) if has_own_loss else None,
        seeds=tuple(seeds),
        stock_seconds=seconds(baseline),
        steered_seconds=seconds(method),
        subject="Steering" if method == DEFAULT else method,
    )

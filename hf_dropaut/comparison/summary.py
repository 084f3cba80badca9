"""From runs to one row for each method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from .methods import GRID, GRID_METHODS, parse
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
    """Test figures, as means over the seeds. `compute` is `seconds` as a share of the baseline's."""

    method: str
    accuracies: list[float]
    accuracy: float
    deviation: float | None
    difference: Difference
    log_loss: float
    calibration_error: float
    drop_rate: float
    seconds: float
    compute: float


def outcome(runs: Runs, method: str, seed: int) -> dict[str, float]:
    """One seed's test figures. The grid takes its best member by validation, and pays for all of them."""
    training, inference = parse(method)
    members = [runs[name, seed] for name in (GRID_METHODS if training == GRID else [training])]

    def merit(run: dict[str, Any]) -> tuple[float, float]:
        validation = run["scores"][inference]["validation"]
        return validation["accuracy"], -validation["log_loss"]

    best, seconds = max(members, key=merit), sum(run["scores"][inference]["seconds"] for run in members)
    return best["scores"][inference]["test"] | {"drop_rate": best["drop_rate"], "seconds": seconds}


def summarise(runs: Runs, methods: Sequence[str], seeds: Sequence[int], baseline: str) -> list[Row]:
    reference, rows = [outcome(runs, baseline, seed) for seed in seeds], []
    for method in methods:
        outcomes = [outcome(runs, method, seed) for seed in seeds]
        means = {name: fmean(one[name] for one in outcomes) for name in outcomes[0] if name != "f1"}
        accuracies = [one["accuracy"] for one in outcomes]
        differences = [ours - theirs["accuracy"] for ours, theirs in zip(accuracies, reference, strict=True)]
        rows.append(
            Row(
                method=method,
                accuracies=accuracies,
                deviation=stdev(accuracies) if len(seeds) > 1 else None,
                difference=Difference.of(differences),
                compute=means["seconds"] / fmean(one["seconds"] for one in reference),
                **means,
            )
        )
    return rows

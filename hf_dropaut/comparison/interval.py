"""An interval for a paired difference that covers both the seeds and the test rows.

The test rows are dealt into groups, the same in every run, and each run is scored once without each group. That is the
jackknife, which needs no formula for the metric, and leaves a few dozen numbers to keep for a run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

import numpy as np

CONFIDENCE = 0.95
GROUPS = 32


@dataclass(frozen=True)
class Estimate:
    """One run's metric on the test set, and without each group of its rows, where that is known."""

    value: float
    without_group: tuple[float, ...] = ()

    @classmethod
    def of_ratio(cls, totals: np.ndarray, counts: np.ndarray) -> "Estimate":
        """A mean over predictions, from each row's total and its number of predictions."""
        with np.errstate(invalid="ignore"):
            parts = tuple(float(totals[kept].sum() / counts[kept].sum()) for kept in jackknife_masks(len(totals)))
            return cls(float(totals.sum() / counts.sum()), parts)


def jackknife_masks(rows: int) -> list[np.ndarray]:
    """For each group, which rows are outside it. The deal is random, since a test set may be sorted."""
    if rows < 2:
        return []
    count = min(rows, GROUPS)
    groups = np.random.default_rng(0).permutation(rows) % count
    return [groups != group for group in range(count)]


def jackknife(rows: int, measure: Callable[[np.ndarray], dict[str, float]]) -> dict[str, tuple[float, ...]]:
    """Each metric without each group. `measure` takes a mask of the rows. A metric that is ever missing is left out."""
    results = [measure(kept) for kept in jackknife_masks(rows)]
    names = [name for name in results[0] if all(name in result for result in results)] if results else []
    return {name: tuple(result[name] for result in results) for name in names}


@dataclass(frozen=True)
class Difference:
    """A mean of differences that are paired by seed, and the half-width of its 95% interval.

    `margin` is None for a single pair, or if a score is not finite. `covers_rows` is False if the interval is over the
    seeds alone, and so holds only for these very test rows.
    """

    mean: float
    margin: float | None
    covers_rows: bool = False

    @classmethod
    def of(cls, differences: Sequence[float]) -> "Difference":
        """Student's interval over the seeds."""
        if not all(map(math.isfinite, differences)):
            return cls(math.nan, None)
        seeds = len(differences)
        if seeds < 2:
            return cls(fmean(differences), None)
        return cls(fmean(differences), _quantile(seeds - 1) * math.sqrt(variance(differences) / seeds))

    @classmethod
    def between(cls, before: Sequence[Estimate], after: Sequence[Estimate]) -> "Difference":
        """`after` minus `before`, each with one score for each seed.

        The seeds' spread already holds the luck of one seed on one row. What it lacks is the part of the rows' variance
        that all seeds share. Each of the two gets its own Student quantile (Banerjee 1961): pooling their degrees of
        freedom, as Welch does, claims a false difference in up to 12% of trials with two seeds.
        """
        pairs = list(zip(before, after, strict=True))
        over_seeds = cls.of([second.value - first.value for first, second in pairs])
        sizes = {len(score.without_group) for score in (*before, *after)}
        if over_seeds.margin is None or len(sizes) > 1 or min(sizes) < 2:
            return over_seeds
        table = np.array([np.subtract(second.without_group, first.without_group) for first, second in pairs])
        if not np.isfinite(table).all():
            return over_seeds

        seeds, groups = table.shape
        table = (groups - 1) * (table - table.mean(1, keepdims=True))  # each group's pull on each seed's difference
        by_group = table.mean(0)
        row_variance = by_group.var(ddof=1) / groups
        luck_variance = np.square(table - by_group).sum() / ((seeds - 1) * (groups - 1) * seeds * groups)
        shared_variance = max(row_variance - luck_variance, 0.0)
        if over_seeds.margin <= 1e-6 * math.sqrt(luck_variance):  # counts of rows can tie on every seed by chance
            shared_variance += luck_variance
        margin = math.hypot(over_seeds.margin, _quantile(groups - 1) * math.sqrt(shared_variance))
        return cls(over_seeds.mean, margin, covers_rows=True)


def _quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # importing the package does not load SciPy

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))

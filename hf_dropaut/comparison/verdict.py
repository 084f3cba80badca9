"""The result of a comparison, and the sentence that it ends in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from .interval import CONFIDENCE, Difference, Score

HELPED = "helped"
HURT = "hurt"
UNCLEAR = "no clear difference"
LOG_LOSS = "log-loss"


@dataclass(frozen=True)
class Change:
    """One metric on the test set, without steering and with it.

    Attributes:
        name: The metric's.
        stock: Its value for each seed, without steering.
        steered: The same with steering.
        difference: The mean of steered minus stock, with its margin.
        greater_is_better: Which way is a gain.
    """

    name: str
    stock: tuple[float, ...]
    steered: tuple[float, ...]
    difference: Difference
    greater_is_better: bool

    @classmethod
    def of(cls, name: str, stock: Sequence[Score], steered: Sequence[Score], *, greater_is_better: bool) -> "Change":
        return cls(
            name=name,
            stock=tuple(score.value for score in stock),
            steered=tuple(score.value for score in steered),
            difference=Difference.between(stock, steered),
            greater_is_better=greater_is_better,
        )

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the difference. None with one seed, or if a score is not finite."""
        mean = self.difference.mean
        margin = self.difference.margin
        return None if margin is None else (mean - margin, mean + margin)

    @property
    def outcome(self) -> str:
        """One of "helped", "hurt" and "no clear difference"."""
        if self.interval is None or self._is_tie or self.interval[0] <= 0 <= self.interval[1]:
            return UNCLEAR
        return HELPED if (self.difference.mean > 0) == self.greater_is_better else HURT

    @property
    def _is_tie(self) -> bool:
        """To five digits. Less is rounding, however steady it is."""
        return all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(self.stock, self.steered, strict=True))

    def __str__(self) -> str:
        if not math.isfinite(self.difference.mean):
            return f"{self.name} is not finite in some run, so it cannot be compared"
        is_percent = "accuracy" in self.name and all(0 <= value <= 1 for value in self.stock + self.steered)
        factor = 100 if is_percent else 1
        decimals = self._decimals(factor, 1 if is_percent else 3)
        before, after = (f"{factor * fmean(values):.{decimals}f}" for values in (self.stock, self.steered))
        start = f"{self.name} {before} -> {after}"
        if self._is_tie:
            return f"{start}: the same on every seed" if len(self.stock) > 1 else f"{start}: the same"
        mean = f"{factor * self.difference.mean:+.{decimals}f}"
        if self.interval is None:
            return f"{start}: {mean} (one seed gives no interval)"
        low, high = (f"{factor * bound:+.{decimals}f}" for bound in self.interval)
        scope = "" if self.difference.covers_rows else " over seeds alone"
        return f"{start}: {mean} ({CONFIDENCE:.0%}{scope}: {low} to {high})"

    def _decimals(self, factor: float, usual: int) -> int:
        """Fewer for large values, and more where the usual number would show a bound of the interval as 0."""
        size = factor * max(map(abs, self.stock + self.steered))
        decimals = usual if size < 10 else 1
        bounds = () if self._is_tie else self.interval or (self.difference.mean,)
        while decimals < 8 and any(bound and not round(factor * bound, decimals) for bound in bounds):
            decimals += 1
        return decimals


@dataclass(frozen=True)
class Verdict:
    """Whether steering helped. `str` gives it as one sentence.

    Attributes:
        metric: What the outcome rests on.
        log_loss: For a classifier or a tagger, the quality of its probabilities. A temperature changes only this.
        seeds: The seeds, in the order of each metric's values.
        stock_seconds: The mean time to train without steering.
        steered_seconds: The same with steering, its held-out passes and its temperature included.
        subject: What the sentence says has helped or hurt.
    """

    metric: Change
    log_loss: Change | None
    seeds: tuple[int, ...]
    stock_seconds: float
    steered_seconds: float
    subject: str = "Steering"

    @property
    def outcome(self) -> str:
        """One of "helped", "hurt" and "no clear difference". It is by the metric alone."""
        return self.metric.outcome

    @property
    def time_ratio(self) -> float:
        return self.steered_seconds / self.stock_seconds

    def __str__(self) -> str:
        figures = "; ".join(str(change) for change in (self.metric, self.log_loss) if change is not None)
        return f"{figures}, at {self.time_ratio:.2f} times the time. {self._conclusion()}."

    def _conclusion(self) -> str:
        conclusion = "No clear difference" if self.outcome == UNCLEAR else f"{self.subject} {self.outcome}"
        if self.log_loss is None or self.log_loss.outcome in (UNCLEAR, self.outcome):
            return conclusion
        joint = " in " if self.outcome == UNCLEAR else " the "
        direction = "lower" if self.log_loss.outcome == HELPED else "higher"
        return f"{conclusion}{joint}{self.metric.name}, but the {LOG_LOSS} is clearly {direction}"

"""The result of a comparison, and the sentence that it ends in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from .interval import CONFIDENCE, Difference, Estimate
from .metrics import ACCURACY, LOG_LOSS

HELPED = "helped"
HURT = "hurt"
UNCLEAR = "no clear difference"
TRADE_OFF = "trade-off"
SMALL_LOSS = 0.02  # of the stock score. Saved time is a plain gain only if the interval rules out a larger loss.


def factor_to_show(name: str, values: Sequence[float]) -> int:
    """Return 100 for an accuracy that is a share, which is always shown in percent, and else 1."""
    return 100 if ACCURACY in name and all(0 <= value <= 1 for value in values) else 1


@dataclass(frozen=True)
class Change:
    """One metric on the test set, without steering and with it."""

    name: str
    stock: tuple[float, ...]  # its value for each seed
    steered: tuple[float, ...]
    difference: Difference  # the mean of steered minus stock, with its margin
    greater_is_better: bool

    @classmethod
    def of(cls, name: str, stock: Sequence[Estimate], steered: Sequence[Estimate], *, greater_is_better: bool) -> Self:
        before = tuple(score.value for score in stock)
        after = tuple(score.value for score in steered)
        return cls(name, before, after, Difference.between(stock, steered), greater_is_better)

    @classmethod
    def of_seconds(cls, stock: Sequence[float], steered: Sequence[float]) -> Self:
        return cls.of("seconds", [*map(Estimate, stock)], [*map(Estimate, steered)], greater_is_better=False)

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
    def worst_loss(self) -> float:
        """The most that the interval allows steering to have cost, in the metric's unit."""
        low, high = self.interval or (-math.inf, math.inf)
        return 0.0 if self._is_tie else max(0.0, -low if self.greater_is_better else high)

    @property
    def _is_tie(self) -> bool:
        """To five digits. Less is rounding, however steady it is."""
        return all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(self.stock, self.steered, strict=True))

    def __str__(self) -> str:
        if not math.isfinite(self.difference.mean):
            return f"{self.name} is not finite in some run, so it cannot be compared"
        start = f"{self.name} {self.show(fmean(self.stock))} -> {self.show(fmean(self.steered))}"
        if self._is_tie:
            return f"{start}: the same on every seed" if len(self.stock) > 1 else f"{start}: the same"
        mean = self.show(self.difference.mean, "+")
        if self.interval is None:
            return f"{start}: {mean} (one seed gives no interval)"
        low, high = (self.show(bound, "+") for bound in self.interval)
        scope = "" if self.difference.covers_rows else " over seeds alone"
        return f"{start}: {mean} ({CONFIDENCE:.0%}{scope}: {low} to {high})"

    def show(self, value: float, sign: str = "") -> str:
        """Write a value of this metric, with enough decimals that no bound of the interval looks like 0."""
        values = self.stock + self.steered
        factor = factor_to_show(self.name, values)
        decimals = 3 if factor == 1 and max(map(abs, values)) < 10 else 1
        bounds = () if self._is_tie else self.interval or (self.difference.mean,)
        while decimals < 8 and any(bound and not round(factor * bound, decimals) for bound in bounds):
            decimals += 1
        return f"{factor * value:{sign}.{decimals}f}"


@dataclass(frozen=True)
class Verdict:
    """Whether steering helped. `str` gives it as one sentence.

    Attributes:
        metric: What the outcome rests on.
        log_loss: For a classifier or a tagger, the quality of its probabilities. A temperature changes only this.
        seeds: The seeds, in the order of each metric's values.
        time: The seconds to train. With steering they include its held-out passes and its temperature.
        weighs_time: Whether the outcome rests on the time too, as it does when tokens are skipped.
        subject: What the sentence says has helped or hurt.
    """

    metric: Change
    log_loss: Change | None
    seeds: tuple[int, ...]
    time: Change
    weighs_time: bool = False
    subject: str = "Steering"

    @property
    def outcome(self) -> str:
        """One of "helped", "hurt" and "no clear difference". Where time is weighed, it can also be "trade-off"."""
        by_score = self.metric.outcome
        if not self._has_time_clause or self.time.outcome in (UNCLEAR, by_score):
            return by_score
        if by_score != UNCLEAR:
            return TRADE_OFF
        may_cost_much = self.metric.worst_loss > SMALL_LOSS * abs(fmean(self.metric.stock))
        return TRADE_OFF if self.time.outcome == HELPED and may_cost_much else self.time.outcome

    @property
    def time_ratio(self) -> float:
        return fmean(self.time.steered) / fmean(self.time.stock)

    @property
    def _has_time_clause(self) -> bool:
        return self.weighs_time and self.metric.interval is not None

    def __str__(self) -> str:
        figures = "; ".join(str(change) for change in (self.metric, self.log_loss) if change is not None)
        conclusion = self._conclude_on_score_and_time() if self._has_time_clause else self._conclude_on_score()
        return f"{figures}, at {self.time_ratio:.2f} times the time. {conclusion}."

    def _name_outcome(self) -> str:
        without_subject = {UNCLEAR: "No clear difference", TRADE_OFF: "A trade-off"}
        return without_subject.get(self.outcome, f"{self.subject} {self.outcome}")

    def _conclude_on_score_and_time(self) -> str:
        share = f"{abs(self.time_ratio - 1):.0%}"
        time = {HELPED: f"took {share} less time", HURT: f"took {share} more time", UNCLEAR: "was not clearly faster"}
        loss = self.metric.worst_loss
        unclear = f"may be up to {self.metric.show(loss)} worse" if loss else "is no worse"
        score = {HELPED: "is clearly better", HURT: "is clearly worse", UNCLEAR: unclear}
        return (
            f"{self._name_outcome()}: training {time[self.time.outcome]}, "
            f"and the {self.metric.name} {score[self.metric.outcome]}"
        )

    def _conclude_on_score(self) -> str:
        conclusion = self._name_outcome()
        if self.log_loss is None or self.log_loss.outcome in (UNCLEAR, self.outcome):
            return conclusion
        joint = " in " if self.outcome == UNCLEAR else " the "
        direction = "lower" if self.log_loss.outcome == HELPED else "higher"
        return f"{conclusion}{joint}{self.metric.name}, but the {LOG_LOSS} is clearly {direction}"

"""The one controller behind every way of training: plain numbers in, a strength out."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from ...errors import DropAutError
from . import rule
from .baseline import Baseline, fit_baseline

OPENING_STEPS = 8  # whose losses are kept, for the baseline
CALM_INTERVAL = 16  # steps between updates while nothing points to overfitting
IDLE_INTERVAL = 32  # and while the strength cannot move


@dataclass(frozen=True)
class Reading:
    """One update.

    Attributes:
        step: The optimiser steps so far.
        loss: The mean training loss since the last update.
        drop_rate: The mean rate of element dropout after this one, with the model's own.
        held_out_loss: None if no data are held out.
        strength: After this update.
        progress: The share of the planned run that is done. A replay goes by this.
    """

    step: int
    loss: float
    drop_rate: float
    held_out_loss: float | None = None
    strength: float | None = None
    progress: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


Schedule = Sequence[Reading | Mapping[str, Any]]  # the history of one run, for another to repeat


class Controller:
    """Owns the strength and its history, and says when an update is due.

    Args:
        steps_per_pass: The steps until examples repeat. It can be set later. Until then the strength is held.
        every: Optimiser steps between updates.
        schedule: Readings to repeat in place of steering, with the steps of this run.
        is_allowed: Whether the rule may move the strength of this model.
    """

    def __init__(
        self,
        total_steps: int,
        steps_per_pass: int | None,
        *,
        every: int | None = None,
        schedule: Sequence[Reading] | None = None,
        is_allowed: bool = True,
        strength: float = 0.0,
    ) -> None:
        self.total_steps = total_steps
        self.steps_per_pass = steps_per_pass
        self.every = every
        self.schedule = schedule
        self.is_allowed = is_allowed
        self.history: list[Reading] = []
        self.losses: list[float] = []  # since the last update
        self.opening_held_out: float | None = None
        self._opening: list[float] = []
        self._baseline: Baseline | None = None
        self._state = rule.State().at(strength)
        self._follow_schedule(0)

    @property
    def strength(self) -> float:
        return self._state.strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self._state = self._state.at(strength)

    @property
    def has_one_pass(self) -> bool:
        return self.steps_per_pass is not None and self.steps_per_pass >= self.total_steps

    @property
    def is_steering(self) -> bool:
        """Whether the losses can move the strength, now or later."""
        return self.is_allowed and self.schedule is None and not self.has_one_pass

    def is_due(self, step: int) -> bool:
        usual = self.every or rule.interval(self.total_steps)
        if step == self.total_steps or (self.is_steering and step == self.steps_per_pass):
            return True
        if self.schedule is not None:
            past = self._scheduled(step)
            return step % usual == 0 or (past is not None and past.step == step)
        if self.every:
            return step % usual == 0
        return step - self._last_step >= max(usual, self._pause(step))

    def advance(self, step: int, held_out: float | None, drop_rate: Callable[[float], float]) -> None:
        """Update the strength by `losses` and a held-out loss. `drop_rate` gives the rate at a strength."""
        losses = list(filter(rule.is_usable, self.losses))
        self.losses = []
        if self._baseline is None:
            self._opening = [*self._opening, *losses][:OPENING_STEPS]
        if self.is_steering and held_out is not None and losses and step > (self.steps_per_pass or math.inf):
            baseline = self._baseline or self._end_first_pass()
            adjusted = list(map(baseline, losses))
            believed = baseline.believed(held_out) if rule.is_usable(held_out) else held_out
            self._state = rule.update(self._state, adjusted, believed, step - self._last_step, self.total_steps)
        self._follow_schedule(step)
        loss = fmean(losses) if losses else math.nan
        strength = self.strength
        self.history.append(Reading(step, loss, drop_rate(strength), held_out, strength, step / self.total_steps))

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self.losses),
            "history": [reading.to_dict() for reading in self.history],
            "rule": asdict(self._state),
            "is_allowed": self.is_allowed,
            "steps_per_pass": self.steps_per_pass,
            "opening": list(self._opening),
            "opening_held_out": self.opening_held_out,
            "baseline": self._baseline and asdict(self._baseline),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Format 2 has only the first three entries, and format 1 the first two."""
        self.losses = list(state["losses"])
        self.history = [Reading(**reading) for reading in state["history"]]
        if "rule" in state:
            self._state = rule.State(**state["rule"])
        self.is_allowed = state.get("is_allowed", self.is_allowed or self.strength > 0)
        self.steps_per_pass = self.steps_per_pass or state.get("steps_per_pass")
        self._opening = list(state.get("opening", ()))
        self.opening_held_out = state.get("opening_held_out")
        self._baseline = Baseline(**state["baseline"]) if state.get("baseline") else None
        if self.strength and "baseline" not in state:  # its first losses were not those of an unsteered model
            self._baseline = Baseline()
            self.steps_per_pass = self.steps_per_pass or 1
            self._state = replace(self._state, first=self._state.first or self._first_loss())

    @property
    def _last_step(self) -> int:
        return self.history[-1].step if self.history else 0

    def _pause(self, step: int) -> int:
        """The fewest steps between updates, to save held-out passes while they can change little."""
        if not self.is_steering:
            return IDLE_INTERVAL
        if self.steps_per_pass is None:
            return min(step // 4, CALM_INTERVAL)
        if step <= self.steps_per_pass:
            return CALM_INTERVAL
        return 0 if self._state.evidence else min((step - self.steps_per_pass) // 4, CALM_INTERVAL)

    def _first_loss(self) -> float:
        losses = self._opening[:4] or [reading.loss for reading in self.history[:1]] or self.losses[:4]
        return fmean(losses) if losses else 0.0

    def _end_first_pass(self) -> Baseline:
        end = self.steps_per_pass or 0
        late = [
            (reading.loss, reading.held_out_loss)
            for reading in self.history
            if end / 2 < reading.step <= end and reading.held_out_loss is not None
        ]
        late = [pair for pair in late if all(map(rule.is_usable, pair))]
        self._baseline = fit_baseline(self._opening, self.opening_held_out, late)
        first = self._baseline(self._state.first or self._first_loss())
        self._state = replace(self._state, first=first, updates=0)
        return self._baseline

    def _scheduled(self, step: int) -> Reading | None:
        index = bisect_right(self.schedule or (), step, key=lambda reading: reading.step)
        return self.schedule[index - 1] if self.schedule and index else None

    def _follow_schedule(self, step: int) -> None:
        past = self._scheduled(step)
        if past is not None and past.strength is not None:
            self.strength = past.strength


def read_schedule(schedule: Schedule) -> list[Reading]:
    try:
        readings = [entry if isinstance(entry, Reading) else Reading(**entry) for entry in schedule]
    except TypeError:
        readings = []
    if not readings or any(reading.strength is None or not 0 <= reading.strength <= 1 for reading in readings):
        raise DropAutError("schedule must be the `history` of an earlier steered run, with one update or more.")
    return readings


def stretched(readings: Sequence[Reading], total_steps: int) -> list[Reading]:
    """The readings over a run of this length, even if theirs stopped early. One without `progress` keeps its step."""
    end = readings[-1].progress or 1.0
    return [
        reading if reading.progress is None else replace(reading, step=round(reading.progress / end * total_steps))
        for reading in readings
    ]

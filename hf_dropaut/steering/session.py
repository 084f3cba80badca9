"""`Steering`: what `hf_dropaut.steer` returns."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor

from ..batches import device_of
from ..errors import DropAutError, check_count
from ..layers.config import KindsChoice, checked_kinds
from . import processes, report
from .checks import check_networks_learn
from .controller import Controller, Reading
from .dropout import SiteRate, SteeredDropout
from .repeats import RepeatWatcher
from .rule import is_usable
from .run import Run, measure
from .schedule import Schedule, checked_schedule, stretched

GUESSED_PASS = 0.15  # of the run, if the model's inputs cannot be read
_CHECKED_STEP = 16


class _Active:
    """The parts of a `Steering` that hold on to the model, and are let go when its run ends."""

    def __init__(self, run: Run, dropout: SteeredDropout) -> None:
        self.run = run
        self.dropout = dropout
        self.watcher: RepeatWatcher | None = None
        self.unread: list[Tensor] = []  # this process's losses, still on the device
        self.steps = 0  # since it began or resumed
        self.was_in_training_mode = False

    def averaged(self, values: list[float | Tensor]) -> list[float]:
        return processes.averaged(values, device_of(self.run.model))

    def stop_watching(self) -> None:
        if self.watcher:
            self.watcher.close()
        self.watcher = None


class Steering:
    """One steered run. As a context manager, it takes its hooks out of the model at the end."""

    def __init__(
        self, *, kinds: KindsChoice | None = None, every: int | None = None, schedule: Schedule | None = None
    ) -> None:
        check_count("every", every)
        self._kinds = None if kinds is None else checked_kinds(kinds)
        self._every = every
        self._schedule = None if schedule is None else checked_schedule(schedule)
        self._controller = Controller(1, None)
        self._active: _Active | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._steps = 0
        self._held_out_batches = 0
        self._plan = "The run has not begun."
        self._start: str | None = None
        self._notes: list[str] = []
        self._final_rates: list[SiteRate] = []

    @property
    def strength(self) -> float:
        """From 0, the model's own dropout, to 1. Steering goes on from a value that is set."""
        return self._controller.strength

    @strength.setter
    def strength(self, strength: float) -> None:
        active = self._running()
        if not 0 <= strength <= 1:
            raise DropAutError(f"strength={strength!r}: use a number from 0 to 1.")
        self._controller.strength = strength
        self._controller.is_allowed |= strength > 0
        self._apply(active)

    @property
    def history(self) -> list[Reading]:
        """One `Reading` for each update."""
        return list(self._controller.history)

    @property
    def rates(self) -> dict[str, float]:
        """Each kind's mean rate, with the model's own. After the run, those that the model ended with."""
        return report.rates_by_kind(self._site_rates())

    def begin(self, run: Run, *, is_pretrained: bool) -> None:
        """Start on a run. `steer` and its adapters call this."""
        self.abandon()
        dropout = SteeredDropout(run.model, self._kinds, gradients_only=run.has_reference)
        active = _Active(run, dropout)
        if processes.count() > 1:  # each may hold another shard of the weights
            is_pretrained = active.averaged([float(is_pretrained)])[0] > 0
        self._controller = Controller(
            run.total_steps,
            run.steps_per_pass,
            every=self._every,
            schedule=self._schedule and stretched(self._schedule, run.total_steps),
            is_allowed=dropout.is_chosen or not is_pretrained,
            strength=dropout.present_strength(),
        )
        self._active = active
        self._steps = 0
        self._held_out_batches = 0
        self._start = None
        self._notes = []
        self._apply(active)
        if self._loaded is not None:
            self.load_state_dict(self._loaded)
            self._loaded = None

    def note_start(self, sentence: str | None) -> None:
        """Record what an adapter did to the model before the first step."""
        self._start = sentence

    def announce(self) -> None:
        """Print what steering is going to do."""
        processes.say(self._opening())

    def step(self, loss: float | Tensor | None) -> None:
        """Call this once for each optimiser step, on every process, with the training loss. None passes over a step."""
        active = self._running()
        controller = self._controller
        self._steps += 1
        active.steps += 1
        if loss is not None:
            active.unread.append(torch.as_tensor(loss).detach().clone())
        if active.watcher:
            active.watcher.end_step(self._steps)
        if active.steps == 1:
            active.dropout.follow_the_model(self.strength)
        if not active.was_in_training_mode:
            active.was_in_training_mode = not active.dropout.is_in_eval_mode
        if active.steps == _CHECKED_STEP:
            check_networks_learn(active.dropout.layers)
        if self._steps == 1 and controller.is_steering and not self.strength:
            opening = self._held_out_loss(active)
            controller.opening_held_out = opening if opening is not None and is_usable(opening) else None
        if controller.is_due(self._steps) and (active.unread or controller.losses):
            self._update(active)

    def summary(self) -> str:
        """What was done to the model that you now hold, with a row for each kind of dropout."""
        lines = [self._opening(), *report.table(self._site_rates(), self.strength), *self._notes]
        if self._active and (idle := self._active.dropout.idle()):
            lines.append(report.never_ran(idle))
        if self._start or any(reading.strength for reading in self._controller.history):
            lines.append(report.NOT_PROOF)
        return "\n".join(lines)

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw both losses and the strength into an image file."""
        if not self.history:
            raise DropAutError("There is nothing to plot before the first update. Train first.")
        report.plot(self.history, Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Plain data, for a checkpoint of your own loop. With several processes, call it on each or on one."""
        state = self._controller.state_dict()
        state |= {"step": self._steps, "held_out_batches": self._held_out_batches}
        if self._start:
            state["start"] = self._start
        if self._active:
            state["losses"] += [float(loss.float().mean()) for loss in self._active.unread]
        if self._active and self._active.watcher:
            state["repeats"] = self._active.watcher.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._active is None:
            self._loaded = state
            return
        self._controller.strength = self._active.dropout.present_strength()  # for a state that has no rule in it
        self._controller.load_state_dict(state)
        self._active.unread = []
        self._start = state.get("start")
        self._steps = state.get("step", self._steps)
        self._held_out_batches = state.get("held_out_batches", len(state["history"]))
        self._apply(self._active)
        if self._active.watcher and "repeats" in state:
            self._active.watcher.load_state_dict(state["repeats"])

    def close(self, *, kept_step: int | None = None) -> None:
        """End a run that went well.

        Args:
            kept_step: The step whose weights the model has, if an earlier one's were loaded back.
        """
        if self._active is None:
            return
        run = self._active.run
        is_complete = kept_step is not None or self._steps >= run.total_steps
        if kept_step is not None and kept_step < self._steps:
            earlier = [reading.strength or 0.0 for reading in self.history if reading.step <= kept_step]
            self._controller.strength = earlier[-1] if earlier else 0.0
            self._notes.append(f"The model is the checkpoint of step {kept_step}, at strength {self.strength:.2f}.")
        self.abandon()
        if is_complete and (note := run.finish()):
            self._notes.append(note)
        processes.say(" ".join([report.course(self._controller), *self._notes]))

    def abandon(self) -> None:
        """End a run that failed: take the hooks out, and do nothing else."""
        if self._active is None:
            return
        active = self._active
        self._final_rates = self._site_rates()
        if idle := active.dropout.idle():
            self._notes.append(report.never_ran(idle))
        self._controller.losses = self.state_dict()["losses"]
        self._active = None
        active.stop_watching()
        active.dropout.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abandon()

    def _running(self) -> _Active:
        if self._active is None:
            raise DropAutError(
                "This steering is not running. Use it inside its `with` block, or while its trainer trains."
            )
        return self._active

    def _opening(self) -> str:
        return f"{self._plan} {self._start}" if self._start else self._plan

    def _site_rates(self) -> list[SiteRate]:
        return self._active.dropout.rates(self.strength) if self._active else self._final_rates

    def _apply(self, active: _Active) -> None:
        """Bring the model's rates, the watch for repeats and the stated plan in line with the controller."""
        controller = self._controller
        active.dropout.set_strength(self.strength)
        self._plan = report.plan(controller, self._site_rates(), active.run.source)
        if not (controller.is_steering and controller.steps_per_pass is None and active.run.source):
            active.stop_watching()
        elif active.watcher is None:
            active.watcher = RepeatWatcher(active.run.model)

    def _update(self, active: _Active) -> None:
        controller = self._controller
        controller.losses += active.averaged([*active.unread])
        active.unread = []
        controller.steps_per_pass = controller.steps_per_pass or self._first_pass(active)
        controller.advance(self._steps, self._held_out_loss(active), active.dropout.mean_rate)
        self._apply(active)
        if (self.strength or controller.is_steering) and not active.was_in_training_mode:
            self._warn(report.IN_EVAL_MODE)
        if len(controller.history) >= 4 and controller.is_steering and report.is_mostly_not_finite(controller.history):
            self._warn(report.NOT_FINITE)

    def _first_pass(self, active: _Active) -> int | None:
        """The length of the first pass, once the run or the inputs show it to every process."""
        if active.run.steps_per_pass or active.watcher is None:
            return active.run.steps_per_pass
        steps = active.watcher.steps_per_pass(processes.count())
        has_seen, has_found, mean = active.averaged(
            [float(active.watcher.has_seen_rows), float(bool(steps)), steps or 0]
        )
        if not has_seen:
            self._warn(
                f"The inputs cannot be read, so one pass is taken as {GUESSED_PASS:.0%} of the run. Pass epochs=."
            )
            return max(1, round(GUESSED_PASS * active.run.total_steps))
        return round(mean / has_found) if has_found >= 0.5 else None

    def _held_out_loss(self, active: _Active) -> float | None:
        if active.run.source is None:
            return None
        loss = measure(active.run, self._held_out_batches)
        self._held_out_batches += 1
        return active.averaged([loss])[0]

    def _warn(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)
            warnings.warn(note, stacklevel=4)

"""`Dropout`: the method that feeds a run's losses to the controller, and its strength to the model."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import Tensor

from ... import processes
from ...batches import device_of
from ...errors import DropAutError, check_count
from ...layers.config import checked_kinds
from ..base import Method, Options, Outlook
from ..run import Run
from .checks import check_networks_learn
from .controller import Controller, read_schedule, stretched
from .dial import Dial, FixedDial, has_fixed_dropout
from .repeats import RepeatWatcher
from .result import IN_EVAL_MODE, NOT_FINITE, DropoutResult, KindRates
from .rule import is_usable

HELD_OUT_SHARE = 0.05  # of the training set, if rows have to be set aside
GUESSED_PASS = 0.15  # of the run, if the model's inputs cannot be read
_CHECKED_STEP = 16


class Dropout(Method):
    name = "dropout"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        check_count("every", options.every)
        self._kinds = None if options.kinds is None else checked_kinds(options.kinds)
        self._schedule = None if options.schedule is None else read_schedule(options.schedule)

    def held_out_share(self, outlook: Outlook) -> float:
        is_asked = self._kinds is not None or self.options.every is not None
        can_overfit = not outlook.is_pretrained and outlook.epochs > 1 and not has_fixed_dropout(outlook.model)
        return HELD_OUT_SHARE if is_asked or can_overfit else 0.0

    def begin(self, run: Run) -> None:
        self._run = run
        if self._kinds is None and self._schedule is None and has_fixed_dropout(run.model):
            self.options = replace(self.options, steer_dropout=False)
        self.dial = Dial(run.model, self._kinds, run.has_reference) if self.options.steer_dropout else FixedDial(run)
        self.controller = Controller(
            run.total_steps,
            run.steps_per_pass,
            every=self.options.every,
            schedule=self._schedule and stretched(self._schedule, run.total_steps),
            is_allowed=self.options.steer_dropout and (self.dial.is_chosen or not run.is_pretrained),
            strength=self.dial.present_strength(),
        )
        self._reads_held_out = run.held_out is not None and self._schedule is None and self.options.steer_dropout
        self._networks = [layer for layer in self.dial.layers if getattr(layer, "has_network", False)]
        self._watcher: RepeatWatcher | None = None
        self._unread: list[Tensor] = []  # this process's losses, still on the device
        self._has_stepped = False  # since it began or resumed
        self._steps_with_networks = 0
        self._held_out_batches = 0
        self._was_in_training_mode = False
        self._kept_step: int | None = None
        self._warnings: list[str] = []
        self._apply()

    def set_strength(self, strength: float) -> None:
        if not 0 <= strength <= 1:
            raise DropAutError(f"strength={strength!r}: use a number from 0 to 1.")
        self.controller.strength = strength
        self.controller.is_allowed |= strength > 0
        self._apply()

    def step(self, step: int, loss: Tensor | None) -> None:
        controller = self.controller
        if loss is not None:
            self._unread.append(loss)
        if self._watcher:
            self._watcher.end_step(step)
        if not self._has_stepped:
            self._has_stepped = True
            self.dial.follow_the_model(controller.strength)
        if not self._was_in_training_mode:
            self._was_in_training_mode = not self.dial.is_in_eval_mode
        if self._busy_networks:
            self._steps_with_networks += 1
            if self._steps_with_networks == _CHECKED_STEP:
                check_networks_learn(self._busy_networks)
        if step == 1 and controller.is_steering and not controller.strength:
            opening = self._held_out_loss()
            controller.opening_held_out = opening if opening is not None and is_usable(opening) else None
        if controller.is_due(step) and (self._unread or controller.losses):
            self._update(step)

    def end(self, kept_step: int) -> None:
        history = self.controller.history
        if history and kept_step < history[-1].step:
            earlier = [reading.strength or 0.0 for reading in history if reading.step <= kept_step]
            self.controller.strength = earlier[-1] if earlier else 0.0
            self._kept_step = kept_step

    def detach(self) -> None:
        self._stop_watching()
        self.dial.close()

    def state_dict(self) -> dict[str, Any]:
        state = self.controller.state_dict()
        state["held_out_batches"] = self._held_out_batches
        state["losses"] += [float(loss.float().mean()) for loss in self._unread]
        if self.dial.rate_if_zero:
            state["rate_if_zero"] = self.dial.rate_if_zero
        if self._watcher:
            state["repeats"] = self._watcher.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dial.rate_if_zero = state.get("rate_if_zero", 0.0)
        self.controller.strength = self.dial.present_strength()  # for a state that has no rule in it
        self.controller.load_state_dict(state)
        self.controller.is_allowed &= self.options.steer_dropout
        self._unread = []
        self._held_out_batches = state.get("held_out_batches", len(state["history"]))
        self._apply()
        if self._watcher and "repeats" in state:
            self._watcher.load_state_dict(state["repeats"])

    def result(self) -> DropoutResult:
        history = self.controller.history
        strength = self.controller.strength
        sites = self.dial.rates(strength)
        kinds = dict.fromkeys(site.kind for site in sites)
        raised_at = next((reading.step for reading in history if reading.strength), None)
        return DropoutResult(
            plan=self._plan(),
            strength=strength,
            rates={kind: fmean(site.rate for site in sites if site.kind == kind) for kind in kinds},
            kinds=KindRates.of(sites),
            last=history[-1] if history else None,
            peak=max((reading.strength or 0.0 for reading in history), default=strength),
            raised_at=raised_at,
            kept_step=self._kept_step,
            never_ran=tuple(site.name for site in self.dial.idle()),
            warnings=tuple(self._warnings),
            reason=None if raised_at is not None or strength else self._why_not_raised(),
            rate_if_zero=self.dial.rate_if_zero,
            has_idle_networks=bool(self._networks) and not self._busy_networks,
        )

    def _plan(self) -> str:
        if not self.options.steer_dropout:
            return "fixed"
        if self._schedule is not None:
            return "scheduled"
        if not self.controller.is_allowed:
            return "pretrained"
        if self.controller.has_one_pass:
            return "one pass"
        return "steered" if self._reads_held_out else "nothing held out"

    def _why_not_raised(self) -> str:
        if self._plan() != "steered":
            return "the losses do not steer this run"
        if self._is_mostly_not_finite():
            return "the held-out loss could not be read"
        if self.controller.steps_per_pass is None:
            return "no input came twice. If the inputs are augmented or masked, pass epochs="
        return "no overfitting was seen"

    def _is_mostly_not_finite(self) -> bool:
        losses = [reading.held_out_loss for reading in self.controller.history if reading.held_out_loss is not None]
        return 2 * sum(map(is_usable, losses)) < len(losses)

    def _apply(self) -> None:
        """Bring the model's rates and the watch for repeats in line with the controller."""
        controller = self.controller
        self.dial.set_strength(controller.strength)
        self._busy_networks = [layer for layer in self._networks if layer.rate > 0]  # at rate 0 a network is idle
        if not (controller.is_steering and controller.steps_per_pass is None and self._reads_held_out):
            self._stop_watching()
        elif self._watcher is None:
            self._watcher = RepeatWatcher(self._run.model)

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()
        self._watcher = None

    def _update(self, step: int) -> None:
        controller = self.controller
        controller.losses += self._averaged(*self._unread)
        self._unread = []
        controller.steps_per_pass = controller.steps_per_pass or self._first_pass()
        controller.advance(step, self._held_out_loss(), self.dial.mean_rate)
        self._apply()
        if (controller.strength or controller.is_steering) and not self._was_in_training_mode:
            self._warn(IN_EVAL_MODE)
        if len(controller.history) >= 4 and controller.is_steering and self._is_mostly_not_finite():
            self._warn(NOT_FINITE)

    def _first_pass(self) -> int | None:
        """The length of the first pass, once the run or the inputs show it to every process."""
        run = self._run
        if run.steps_per_pass or self._watcher is None:
            return run.steps_per_pass
        steps = self._watcher.steps_per_pass(processes.count())
        has_seen, has_found, mean = self._averaged(self._watcher.has_seen_rows, bool(steps), steps or 0)
        if not has_seen:
            self._warn(
                f"The inputs cannot be read, so one pass is taken as {GUESSED_PASS:.0%} of the run. Pass epochs=."
            )
            return max(1, round(GUESSED_PASS * run.total_steps))
        return round(mean / has_found) if has_found >= 0.5 else None

    def _held_out_loss(self) -> float | None:
        if not self._reads_held_out:
            return None
        with self._run.held_out_pass():
            loss = self._run.held_out_loss(self._held_out_batches)
        self._held_out_batches += 1
        return self._averaged(loss)[0]

    def _averaged(self, *values: float | Tensor) -> list[float]:
        return processes.averaged(values, device_of(self._run.model))

    def _warn(self, note: str) -> None:
        if note not in self._warnings:
            self._warnings.append(note)
            warnings.warn(note, stacklevel=5)

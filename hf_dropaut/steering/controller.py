"""The one controller behind every way of training."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..errors import DropAutError, check_count
from ..layers import AutoDropout, LevelDropout, all_layers
from ..layers.config import STEERED_RANGE
from ..layers.kinds import ELEMENT
from ..layers.level import logit
from . import level_rule, rule
from .checks import check_networks_learn

_CHECKED_UPDATE = 4
_FIRST_PASS_INTERVAL = 16


@dataclass(frozen=True)
class Reading:
    """One update.

    Attributes:
        step: The optimiser steps so far.
        loss: The mean training loss since the last update.
        drop_rate: The mean rate of element dropout after this one.
        held_out_loss: None in a replay.
        strength: After this update. None under the rule that `gain` selects.
        progress: The share of the run that is done, if its length is known. A replay goes by this.
    """

    step: int
    loss: float
    drop_rate: float
    held_out_loss: float | None = None
    strength: float | None = None
    progress: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class Controller:
    """Owns the losses, the strength and their history. With several processes, each must make the same calls.

    Args:
        layers: A model's layers. Fixed and paper-mode ones are left alone.
        total_steps: The length of the run in optimiser steps, if it is known.
        steps_per_epoch: If it is known. Nothing is seen twice before then, so held-out batches are rarer.
        gain: Selects the rule of version 0.1, with this gain.
        every: Optimiser steps between updates.
        schedule: The history of an earlier run, to repeat in place of steering. It needs no held-out data.
    """

    def __init__(
        self,
        layers: Iterable[LevelDropout],
        *,
        total_steps: int | None = None,
        steps_per_epoch: int = 0,
        gain: float | None = None,
        every: int | None = None,
        schedule: Sequence[Reading] | None = None,
    ) -> None:
        if gain is not None and not gain > 0:
            raise DropAutError(f"gain={gain!r}: use a positive number, such as {level_rule.GAIN}.")
        check_count("total_steps", total_steps)
        check_count("every", every)
        self.gain, self.total_steps, self.steps_per_epoch, self.schedule = gain, total_steps, steps_per_epoch, schedule
        usual = rule.interval(total_steps) if total_steps and not gain else level_rule.STEERING_INTERVAL
        self.every = every or usual
        self._all = list(layers)
        self.layers = [layer for layer in self._all if layer.steered and not (gain and layer.kind != ELEMENT)]
        self.left_out = self._too_slow() if total_steps and total_steps < rule.SHORT_RUN else []
        for layer in self.left_out:
            self.layers.remove(layer)
            layer.set_rate(0.0)  # an earlier run may have raised it
        self._first_pass = 0 if every or not self.needs_held_out or gain else steps_per_epoch
        self.history: list[Reading] = []
        self._losses: list[float] = []  # since the last update, averaged over the processes
        self._unread: list[Tensor] = []  # this process's, still on the device
        for layer in self.layers:  # with gradient accumulation, the first update may be many passes away
            layer.patience = layer.patience and 50 * layer.patience
        self._state = rule.State.at(self._present_strength())
        if schedule is not None:
            self._repeat(0)
        elif not gain:
            self._apply()

    @property
    def strength(self) -> float:
        return self._state.strength

    @strength.setter
    def strength(self, strength: float) -> None:
        if not 0 <= strength <= 1:
            raise DropAutError(f"strength={strength!r}: use a number from 0 to 1.")
        self._state = replace(self._state, strength=strength, integral=strength)
        self._apply()

    @property
    def needs_held_out(self) -> bool:
        return bool(self.layers) and self.schedule is None

    def held_out_size(self, batch_size: int) -> int:
        return level_rule.held_out_size(batch_size) if self.gain else batch_size

    def is_due(self, step: int) -> bool:
        if self.schedule is not None and (past := self._past(step)) and past.step == step:
            return True
        if step == self.total_steps and not self.gain:
            return True
        is_calm = step < self._first_pass and not (self.strength or self._state.evidence)
        return step % (self.every * (max(1, _FIRST_PASS_INTERVAL // self.every) if is_calm else 1)) == 0

    def record(self, loss: float | Tensor) -> None:
        """Note a training loss, without waiting for the device."""
        self._unread.append(torch.as_tensor(loss).detach())

    @property
    def has_losses(self) -> bool:
        return bool(self._losses or self._unread)

    def read_losses(self) -> list[float]:
        """The losses recorded since this was last called, averaged over the processes."""
        losses, self._unread = self._averaged(self._unread), []
        self._losses += losses
        return losses

    @torch.no_grad()
    def advance(self, step: int, held_out_loss: float | Tensor | None = None) -> Reading:
        """Set the rates, by the recorded losses and this process's loss on one held-out batch."""
        self.read_losses()
        losses, self._losses = self._losses, []
        train = sum(losses) / len(losses)
        held_out = None if held_out_loss is None else self._averaged([torch.as_tensor(held_out_loss)])[0]
        if self.schedule is not None:
            self._repeat(step)
        elif held_out is not None and self.gain:
            self._shift(level_rule.level_shift(train, held_out, self.gain))
        elif held_out is not None:
            steps = step - self.history[-1].step if self.history else min(step, max(self.every, self._first_pass))
            total = self.total_steps or max(step, rule.SHORT_RUN)
            repeats = 0 < self.steps_per_epoch < step
            self._state = rule.update(self._state, losses, held_out, steps, total, repeats=repeats)
            self._apply()
        for layer in self.layers:
            layer.patience = None
        strength = self.strength if self.layers and not self.gain else None
        progress = step / self.total_steps if self.total_steps and not self.gain else None
        self.history.append(Reading(step, train, self.drop_rate, held_out, strength, progress))
        if len(self.history) == _CHECKED_UPDATE:
            check_networks_learn(self.layers)
        return self.history[-1]

    @property
    def drop_rate(self) -> float:
        """The mean rate of element dropout, or of the other kinds where there is none."""
        layers = self.layers or self._all
        return fmean(layer.rate for layer in [layer for layer in layers if layer.kind == ELEMENT] or layers)

    def state_dict(self) -> dict[str, Any]:
        """Plain data for JSON. It involves no other process, so losses that were not yet averaged are this one's."""
        losses = self._losses + [float(loss.float().mean()) for loss in self._unread]
        history = [reading.to_dict() for reading in self.history]
        return {"losses": losses, "history": history, "rule": asdict(self._state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Under the rule that `gain` selects, the rates themselves are saved with the model."""
        self._losses, self._unread = list(state["losses"]), []
        self.history = [Reading(**reading) for reading in state["history"]]
        self._state = rule.State(**state["rule"]) if "rule" in state else self._state
        if not self.gain:
            self._apply()

    def _too_slow(self) -> list[LevelDropout]:
        """The layers that need a long run, unless they are all that there is to steer."""
        slow = [layer for layer in self.layers if layer.needs_long_run]
        return slow if len(slow) < len(self.layers) else []

    def _averaged(self, losses: Sequence[Tensor]) -> list[float]:
        if not losses:
            return []
        is_shared = distributed.is_available() and distributed.is_initialized()
        device = self._all[0].level.device if is_shared and losses[-1].is_cpu else losses[-1].device
        values = torch.stack([loss.to(device, torch.float32).mean() for loss in losses])
        if is_shared:
            distributed.all_reduce(values.div_(distributed.get_world_size()))
        return values.tolist()

    def _present_strength(self) -> float:
        """0, unless the user chose a starting rate or the layers have been steered before."""
        layers = [layer for layer in self.layers if layer.max_rate]
        moved = [layer for layer in layers if abs(layer.rate - layer.starting_rate) > 1e-6]
        known = moved or [layer for layer in layers if layer.is_rate_given]
        shares = [layer.rate / layer.max_rate if layer.rate > layer.clamped(0) + 1e-6 else 0.0 for layer in known]
        return min(max(shares, default=0.0), 1.0)

    def _apply(self) -> None:
        for layer in self.layers:
            layer.set_rate(self.strength * layer.max_rate)

    def _shift(self, shift: float) -> None:
        for layer in self.layers:
            is_free = not isinstance(layer, AutoDropout) or layer.settings.constraint is None
            high = max(level_rule.ceiling(len(self.layers)), layer.starting_rate) if is_free else 1.0
            low = layer.clamped(0.0) or STEERED_RANGE[0]
            level = (layer.level.float() + shift).clamp(logit(low), logit(layer.clamped(high)))
            layer.set_rate(float(level.double().sigmoid()))

    def _past(self, step: int) -> Reading | None:
        index = bisect_right(self.schedule or (), step, key=lambda reading: reading.step)
        return self.schedule[index - 1] if self.schedule and index else None

    def _repeat(self, step: int) -> None:
        if (past := self._past(step)) and past.strength is None:
            for layer in self.layers:
                layer.set_rate(past.drop_rate if layer.kind == ELEMENT else 0.0)
        elif not self.gain:
            self.strength = past.strength if past and past.strength is not None else self.strength


class RateSteering(Controller):
    """Steers a patched model in your own loop. `hf_dropaut.steer` does the same, and runs the held-out batches too.

    Args:
        total_steps: The length of the run, which sets the rule's speed. Without it, the steps so far stand in.
        gain: Selects the rule of version 0.1, whose default was 1.6. It steers element dropout alone.
    """

    def __init__(self, model: nn.Module, *, total_steps: int | None = None, gain: float | None = None) -> None:
        layers = all_layers(model, required=True).values()
        super().__init__(layers, total_steps=total_steps, gain=gain, every=level_rule.STEERING_INTERVAL)

    def update(self, train_loss: float | Tensor, held_out_loss: float | Tensor) -> None:
        """Steer once. Call this every 5 optimiser steps, on every process.

        Both values must come from the same loss function. If either is not finite, nothing moves.

        Args:
            train_loss: The mean loss of the recent training steps, with dropout on.
            held_out_loss: The loss in eval mode on one batch that is never trained on.
        """
        self.record(train_loss)
        self.advance(self.every * (len(self.history) + 1), held_out_loss)

"""The one controller behind every way of training."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..errors import DropAutError
from ..layers import AutoDropout, LevelDropout, all_layers
from ..layers.level import PATIENCE, logit
from . import rule
from .checks import check_networks_learn

_CHECKED_UPDATE = 4


@dataclass(frozen=True)
class Reading:
    """One update: the mean training loss since the last, the mean rate after it, and any held-out loss."""

    step: int
    loss: float
    drop_rate: float
    held_out_loss: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class Controller:
    """Owns the losses, the rates and their history. With several processes, each must make the same calls.

    Args:
        layers: A model's layers. Fixed and paper-mode ones are left alone.
        every: Optimiser steps between updates.
        schedule: The history of an earlier run, to repeat in place of steering. It needs no held-out data.
    """

    def __init__(
        self,
        layers: Iterable[LevelDropout],
        *,
        gain: float = rule.GAIN,
        every: int = rule.STEERING_INTERVAL,
        schedule: Sequence[Reading] | None = None,
    ) -> None:
        if not gain > 0:
            raise DropAutError(f"gain={gain!r}: use a positive number, such as {rule.GAIN}.")
        self.gain, self.every, self.schedule = gain, every, schedule
        self._all = list(layers)
        self.layers = [layer for layer in self._all if layer.steered]
        self.history: list[Reading] = []
        self._losses: list[float] = []  # since the last update, averaged over the processes
        self._unread: list[Tensor] = []  # this process's, still on the device
        for layer in self.layers:  # with gradient accumulation, the first update may be many passes away
            layer.patience = layer.patience and 10 * PATIENCE

    @property
    def needs_held_out(self) -> bool:
        return bool(self.layers) and self.schedule is None

    def is_due(self, step: int) -> bool:
        return step % self.every == 0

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
        train, self._losses = sum(self._losses) / len(self._losses), []
        held_out = None if held_out_loss is None else self._averaged([torch.as_tensor(held_out_loss)])[0]
        if self.schedule is not None:
            self._repeat([reading for reading in self.schedule if reading.step <= step])
        elif held_out is not None:
            self._shift(rule.level_shift(train, held_out, self.gain))
        for layer in self.layers:
            layer.patience = None
        self.history.append(Reading(step, train, fmean(layer.rate for layer in self.layers or self._all), held_out))
        if len(self.history) == _CHECKED_UPDATE:
            check_networks_learn(self.layers)
        return self.history[-1]

    def state_dict(self) -> dict[str, Any]:
        """Plain data for JSON. The rates themselves are saved with the model."""
        self.read_losses()
        return {"losses": list(self._losses), "history": [reading.to_dict() for reading in self.history]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses, self._unread = list(state["losses"]), []
        self.history = [Reading(**reading) for reading in state["history"]]

    def _averaged(self, losses: Sequence[Tensor]) -> list[float]:
        if not losses:
            return []
        values = torch.stack([loss.to(self._all[0].level.device, torch.float32).mean() for loss in losses])
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(values.div_(distributed.get_world_size()))
        return values.tolist()

    def _shift(self, shift: float) -> None:
        for layer in self.layers:
            is_free = isinstance(layer, AutoDropout) and layer.settings.constraint is None
            high = max(rule.ceiling(len(self.layers)), layer.starting_rate) if is_free else 1.0
            layer.level.add_(shift).clamp_(logit(layer.clamped(0.0)), logit(layer.clamped(high)))

    def _repeat(self, past: Sequence[Reading]) -> None:
        for layer in self.layers if past else ():
            layer.set_rate(past[-1].drop_rate)


class RateSteering(Controller):
    """Raises the dropout levels while a model overfits, and lowers them while it does not.

    Each update adds `gain * ((held_out - train) / (held_out + train) - 0.07)` to every level, within its bounds.
    Without a `constraint`, n sites stop at a rate of 8 / (8 + n), or at their starting rate if that is higher.
    """

    def __init__(self, model: nn.Module, *, gain: float = rule.GAIN) -> None:
        super().__init__(all_layers(model, required=True).values(), gain=gain)

    def update(self, train_loss: float | Tensor, held_out_loss: float | Tensor) -> None:
        """Steer once. Call this about every 5 optimiser steps, on every process.

        Both values must come from the same loss function. If either is not finite, nothing moves.

        Args:
            train_loss: The mean loss of the recent training steps, with dropout on.
            held_out_loss: The loss in eval mode on one batch that is never trained on.
        """
        self.record(train_loss)
        self.advance(self.every * (len(self.history) + 1), held_out_loss)

"""`Steering`: what `hf_dropaut.steer` returns."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn

from ..batches import eval_mode
from ..errors import DropAutError, check_count
from ..layers import LevelDropout, all_layers
from ..layers.config import KindsChoice, checked_kinds
from ..layers.kinds import ELEMENT
from ..sites.conventions import warn_if_partly_covered
from ..sites.families import family_of
from ..sites.finding import all_sites
from ..sites.modules import lookup
from ..sites.site import SCALE_ONLY, Site, check_kinds, long_run_kinds, max_rates_of
from ..sites.temporary import TemporarySites
from . import report
from .controller import Controller, Reading

HeldOutLoss = Callable[[int], float | Tensor]  # from the number of updates so far


class Steering:
    """One steered run. As a context manager, it leaves the model as it found it."""

    def __init__(
        self, *, kinds: KindsChoice | None, every: int | None, schedule: Sequence[Reading | Mapping[str, Any]] | None
    ) -> None:
        check_count("every", every)
        self._kinds, self._every = None if kinds is None else checked_kinds(kinds), every
        self._schedule = None if schedule is None else _checked_schedule(schedule)
        self._controller: Controller | None = None
        self._temporary: TemporarySites | None = None
        self._model: Any = None
        self._held_out: HeldOutLoss | None = None
        self._has_stepped = False
        self._loaded: Mapping[str, Any] | None = None
        self._undo, self._is_open, self._steps, self._source = ExitStack(), False, 0, "nothing yet"

    @property
    def strength(self) -> float:
        """From 0 to 1. Each kind's rate is this times its top. Steering goes on from a value that is set."""
        return self._controller.strength if self._controller else 0.0

    @strength.setter
    def strength(self, strength: float) -> None:
        self._running().strength = strength

    @property
    def history(self) -> list[Reading]:
        """One `Reading` for each update."""
        return list(self._controller.history) if self._controller else []

    @property
    def rates(self) -> dict[str, float]:
        """Each kind's present rate."""
        return report.rates_by_kind(self._live())

    def step(self, loss: float | Tensor | None) -> None:
        """Call this once for each optimiser step, on every process, with the training loss. None passes over a step."""
        controller = self._running()
        if not self._has_stepped:
            self._has_stepped, controller = True, self._follow_the_model()
        self._steps += 1
        if loss is not None:
            controller.record(loss)
        if controller.is_due(self._steps) and controller.has_losses:
            controller.advance(self._steps, self._held_out_loss(controller) if controller.needs_held_out else None)

    def summary(self) -> str:
        """A short table, with a row for each kind of dropout."""
        return report.table(self._live(), self._idle(), self.strength, self._source)

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw both losses and the strength into an image file."""
        if not self.history:
            raise DropAutError("There is nothing to plot before the first update. Train first.")
        report.plot(self.history, Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Plain data, for a checkpoint of your own loop. With several processes, call it on each or on one."""
        return (self._controller.state_dict() if self._controller else {"losses": [], "history": []}) | {
            "step": self._steps
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._is_open:
            self._loaded = state
            return
        self._running().load_state_dict(state)
        self._steps = state.get("step", self._steps)

    def close(self) -> None:
        """End the run: take the hooks out, and give the model its own dropout back."""
        if not self._is_open:
            return
        self._is_open, idle = False, self._idle()
        self._undo.close()
        if self._temporary:
            self._temporary.close()
        _say(report.closing(self.history, idle))
        self._model = self._held_out = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(
        self,
        model: nn.Module,
        held_out: HeldOutLoss | None,
        source: str,
        *,
        total_steps: int,
        steps_per_epoch: int = 0,
        gradients_only: bool = False,
    ) -> None:
        """Called by `steer`, or by a trainer's callback at the start of each run."""
        self._model, self._held_out = model, held_out
        self._gradients_only, self._has_stepped, self._steps = gradients_only, False, 0
        schedule = self._schedule and [
            replace(past, step=past.step if past.progress is None else round(past.progress * total_steps))
            for past in self._schedule
        ]
        self._options: dict[str, Any] = {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch}
        self._options |= {"every": self._every, "schedule": schedule}
        self._source = (
            "the schedule of an earlier run"
            if schedule
            else f"{source}. Scores on those data are validation figures, not a test"
        )
        self._temporary = None
        self._controller = Controller(self._patched_layers() or self._hook(self._sites(warn=True)), **self._options)
        self._is_open = True
        if self._loaded is not None:
            self.load_state_dict(self._loaded)
            self._loaded = None
        _say(report.opening(self._controller, self._source))

    def _running(self) -> Controller:
        if self._controller is None or not self._is_open:
            raise DropAutError(
                "This steering is not running. Use it inside its `with` block, or while its trainer trains."
            )
        return self._controller

    def _idle(self) -> list[LevelDropout]:
        return self._temporary.idle() if self._temporary else []

    def _live(self) -> list[LevelDropout]:
        idle = set(self._idle())
        return [layer for layer in (self._controller.layers if self._controller else ()) if layer not in idle]

    def _patched_layers(self) -> list[LevelDropout]:
        present = [
            layer for layer in all_layers(self._model).values() if not (layer.site and layer.site.role == SCALE_ONLY)
        ]
        layers = [layer for layer in present if layer.steered]
        if present and not layers:
            raise DropAutError("This model was patched with fixed or paper-mode dropout. Steer export_plain(model).")
        if not layers or self._kinds is None:
            return layers
        check_kinds(self._kinds, [layer for layer in layers if layer.kind in self._kinds])
        for layer in layers:
            self._undo.callback(setattr, layer, "max_rate", layer.max_rate)
            self._undo.callback(setattr, layer, "needs_long_run", layer.needs_long_run)
            top = self._kinds.get(layer.kind, 0.0)
            layer.max_rate, layer.needs_long_run = layer.max_rate if top is None else top, False
        return layers

    def _sites(self, *, warn: bool) -> list[Site]:
        family = family_of(self._model)
        self._tops, self._long_run_kinds = max_rates_of(self._kinds, family), long_run_kinds(self._kinds, family)
        found = [site for site in all_sites(self._model) if site.default]
        sites = [site for site in found if site.kind in self._tops]
        if warn and self._kinds is not None:
            check_kinds(self._kinds, sites)
        if not sites:
            raise DropAutError(
                f"{type(self._model).__name__} has no place for dropout. Add nn.Dropout where you want it."
            )
        if warn:
            warn_if_partly_covered(self._model, [site for site in found if site.kind == ELEMENT])
        return sites

    def _hook(self, sites: Sequence[Site]) -> list[LevelDropout]:
        tops = {site.name: self._tops[site.kind] for site in sites}
        self._hosts = [id(lookup(self._model, site.path)) for site in sites]
        self._temporary = TemporarySites(self._model, sites, tops, gradients_only=self._gradients_only)
        for layer in self._temporary.layers:
            layer.needs_long_run = layer.kind in self._long_run_kinds
        return self._temporary.layers

    def _follow_the_model(self) -> Controller:
        """Adapters, or a new head, may have come since `steer` was called."""
        sites = self._sites(warn=False) if self._temporary else []
        if self._temporary and self._hosts != [id(lookup(self._model, site.path)) for site in sites]:
            state = self._running().state_dict()
            self._temporary.close()
            self._controller = Controller(self._hook(sites), **self._options)
            self._controller.load_state_dict(state)
            _say(report.opening(self._controller, self._source))
        return self._running()

    def _held_out_loss(self, controller: Controller) -> float | Tensor:
        assert self._held_out is not None
        with torch.no_grad(), eval_mode(self._model), torch.random.fork_rng(devices=[]):
            loss = self._held_out(len(controller.history))
        for module in self._model.modules():  # FSDP2 would keep the gathered weights through the next optimiser step
            if callable(reshard := getattr(type(module), "reshard", None)):
                reshard(module)
        if not controller.history and len(idle := self._idle()) > len(controller.layers) / 2:
            warnings.warn(f"{len(idle)} of the {len(controller.layers)} dropout sites have not run.", stacklevel=3)
        return loss


def _checked_schedule(schedule: Any) -> list[Reading]:
    try:
        readings = [entry if isinstance(entry, Reading) else Reading(**entry) for entry in schedule]
    except TypeError:
        readings = []
    if not readings or any(reading.strength is None for reading in readings):
        raise DropAutError("schedule must be the `history` of an earlier steered run, with one update or more.")
    return readings


def _say(line: str) -> None:
    if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0:
        print(line, flush=True)

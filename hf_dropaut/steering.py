"""`Steering`: what `hf_dropaut.steer` returns. It drives the list of methods through one run."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from . import processes
from .errors import DropAutError
from .methods import METHODS, HeldOut, Method, Options, Outlook, Result, Run, methods_for, states
from .methods.dropout import Dropout, Reading
from .methods.dropout.controller import Controller
from .methods.dropout.plot import plot_history
from .methods.migrations import upgrade_state


class Steering:
    """One steered run. As a context manager, it takes its hooks out of the model at the end."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._unbegun = [kind(options) for kind in METHODS]
        self._methods: list[Method] = []  # they hold on to the model, so they are let go when the run is over
        self._is_training = False
        self._steps = 0
        self._total_steps = 0
        self._held_out: HeldOut | None = None
        self._announced: dict[str, Result] = {}
        self._final_results: dict[str, Result] = {}
        self._final_states: dict[str, dict[str, Any]] = {}
        self._early_state: Mapping[str, Any] | None = None
        self._controller = Controller(1, None)

    @property
    def results(self) -> dict[str, Result]:
        """What each method has done so far, or why it did nothing, by the method's name."""
        if not self._methods:
            return dict(self._final_results)
        return {method.name: result for method in self._methods if (result := method.result()) is not None}

    @property
    def strength(self) -> float:
        """From 0, the model's own dropout, to 1. Steering goes on from a value that is set."""
        return self._controller.strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self._require_training()
        self._dropout().set_strength(strength)

    @property
    def history(self) -> list[Reading]:
        """One `Reading` for each update."""
        return list(self._controller.history)

    @property
    def rates(self) -> dict[str, float]:
        """Each kind's mean rate, with the model's own. After the run, those that the model ended with."""
        return dict(getattr(self.results.get(Dropout.name), "rates", {}))

    def held_out_share(self, outlook: Outlook) -> float:
        """The share of the training rows to set aside. They cost accuracy, so none go unless a method needs them."""
        return max(method.held_out_share(outlook) for method in self._unbegun)

    def begin(self, run: Run) -> None:
        """Start on a run. `steer` and the command line call this."""
        self.abandon()
        self._final_results = {}
        self._final_states = {}
        self._steps = 0
        self._total_steps = run.total_steps
        self._held_out = run.held_out
        self._is_training = True
        try:
            for method in methods_for(run, self._options):
                method.begin(run)
                self._methods.append(method)
        except BaseException:
            self.abandon()
            raise
        self._controller = self._dropout().controller
        if self._early_state is not None:
            self.load_state_dict(self._early_state)
            self._early_state = None

    def announce(self) -> None:
        """Print what has been done before the first step, and what is planned."""
        self._announced = self.results
        processes.say(" ".join(str(part) for part in (*self._announced.values(), self._held_out) if part))

    def step(self, loss: float | Tensor | None) -> None:
        """Call this once for each optimiser step, on every process, with the training loss. None passes over a step."""
        self._require_training()
        self._steps += 1
        loss = None if loss is None else torch.as_tensor(loss).detach().clone()
        for method in self._methods:
            method.step(self._steps, loss)

    def end_training(self, kept_step: int) -> None:
        """The first half of `close`. A loop that goes on to merge adapters or to fit more calls this before it does."""
        for method in self._methods:
            method.end(kept_step)
        self._detach()

    def finish(self) -> None:
        """The second half of `close`."""
        for method in self._methods:
            method.finish()
        self.abandon()

    def close(self, *, kept_step: int | None = None) -> None:
        """End a run that went well, and print what is new.

        Args:
            kept_step: The step whose weights the model has, if the run stopped early or loaded an earlier one's back.
        """
        if not self._is_training:
            return
        try:
            if kept_step is not None or self._steps >= self._total_steps:
                self.end_training(self._steps if kept_step is None else kept_step)
                self.finish()
        finally:
            self.abandon()
        news = [str(result).removeprefix(str(self._announced.get(name, ""))) for name, result in self.results.items()]
        processes.say(" ".join(" ".join(news).split()) or f"The run ended after {self._steps} steps.")

    def abandon(self) -> None:
        """End a run that failed: take the hooks out, and do nothing else."""
        self._detach()
        self._final_results = self.results
        self._final_states = self._states()
        self._methods = []

    def summary(self) -> str:
        """What was done to the model that you now hold, with a row for each kind of dropout."""
        results = self.results.values()
        lines = [line for result in results for line in (str(result), *getattr(result, "table", ()))]
        if self._held_out is not None:
            lines.append(str(self._held_out))
        if any(result.reason is None for result in results):
            lines.append("One run cannot show whether steering helped. hf_dropaut.compare can.")
        return "\n".join(lines) or "The run has not begun."

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw both losses and the strength into an image file."""
        if not self.history:
            raise DropAutError("There is nothing to plot before the first update. Train first.")
        plot_history(self.history, Path(path))

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON data, for a checkpoint of your own loop. With several processes, call it on each or on one."""
        state, tensors = self.data_and_tensors()
        return state | {"tensors": {name: states.to_text(part) for name, part in tensors.items()}}

    def data_and_tensors(self) -> tuple[dict[str, Any], dict[str, states.Tensors]]:
        """The state as JSON data, and apart from that each method's tensors, for files of their own."""
        data: dict[str, Any] = {"step": self._steps}
        tensors: dict[str, states.Tensors] = {}
        for name, state in self._states().items():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    tensors.setdefault(name, {})[key] = value.detach().cpu().contiguous()
                else:
                    data[key] = value
        return data, tensors

    def load_state_dict(self, state: Mapping[str, Any], checkpoint: Path | None = None) -> None:
        """Go on from a state. `checkpoint` is the folder of its tensors, if they were saved apart from it."""
        if not self._is_training:
            self._early_state = state
            return
        state = upgrade_state(state)
        self._steps = state.get("step", self._steps)
        for method in self._methods:
            tensors = states.load_tensors(checkpoint, method.name) if checkpoint else {}
            if text := state.get("tensors", {}).get(method.name):
                tensors = states.from_text(text)
            method.load_state_dict(state | tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abandon()

    def _states(self) -> dict[str, dict[str, Any]]:
        return {method.name: method.state_dict() for method in self._methods} or self._final_states

    def _detach(self) -> None:
        if self._is_training:
            self._is_training = False
            for method in reversed(self._methods):
                method.detach()

    def _dropout(self) -> Dropout:
        """`strength` and `history` are this one method's, which applies to every run."""
        return next(method for method in self._methods if isinstance(method, Dropout))

    def _require_training(self) -> None:
        if not self._is_training:
            raise DropAutError(
                "This steering is not running. Use it inside its `with` block, or while its trainer trains."
            )
